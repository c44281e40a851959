"""Every form of the instructions that touch only registers. `instruction.py` explains the notation."""

from tests.differential.instruction import Instruction, case, expand

INTEGER = "{u,s}{16,32,64}"
ANY_INTEGER = "{u,s}{8,16,32,64}"
ROUND = "{rn,rz,rm,rp}"
FLOAT_TEST = "{eq,ne,lt,le,gt,ge,equ,neu,ltu,leu,gtu,geu,num,nan}"
EVERYONE = "0xffffffff"
MMA = "mma.sync.aligned"

FLOAT_MMA = [
    f"{MMA}.m16n8k{{8,16}}.row.col.f32.{{f16.f16,bf16.bf16}}.f32",
    f"{MMA}.m16n8k{{4,8}}.row.col.f32.tf32.tf32.f32",
    f"{MMA}.m16n8k32.row.col.f32.{{e4m3,e5m2}}.{{e4m3,e5m2}}.f32",
]
HALF_MMA = f"{MMA}.m16n8k{{8,16}}.row.col.f16.f16.f16.f16"
BYTE_MMA = f"{MMA}.{{m8n8k16,m16n8k16,m16n8k32}}.row.col{{,.satfinite}}.s32.{{s,u}}8.{{s,u}}8.s32"
DOUBLE_MMA = f"{MMA}.{{m8n8k4,m16n8k4,m16n8k8,m16n8k16}}.row.col.f64.f64.f64.f64"

EXACT = {
    "integer": [
        f"{{add,sub,min,max,sad,div,rem}}.{INTEGER}",
        "{add,sub}.sat.s32",
        "{add,min,max}.{u,s}16x2",
        "{min,max}.relu.{s32,s16x2}",
        f"{{mul,mad}}.{{lo,hi}}.{INTEGER}",
        "{mul,mad}.wide.{u,s}{16,32}",
        "{mul,mad}24.{lo,hi}.{u,s}32",
        "mad{,24}.hi.sat.s32",
        "{abs,neg}.s{16,32,64}",
        "{dp4a,dp2a.lo,dp2a.hi}.{u,s}32.{u,s}32",
        "vabsdiff4.{u32.u32.u32,s32.s32.s32,s32.u32.s32}{,.add}",
        "dp4a.s32.s32 _ 0x01010101",
    ],
    "bitwise": [
        "{and,or,xor,not}.{pred,b16,b32,b64}",
        "cnot.b{16,32,64}",
        "lop3.b32 _ _ _ {0x00,0x01,0x1e,0x6a,0x80,0x96,0xaa,0xb8,0xca,0xe8,0xea,0xf0,0xf8,0xfe,0xff}",
        "{shl.b,shr.b,shr.u,shr.s}{16,32,64} _ {_,count,5}",
        "shf.{l,r}.{clamp,wrap}.b32 _ _ {_,count}",
        "bfe.{u,s}{32,64} _ count count",
        "bfe.{u,s}32",
        "bfi.b{32,64} _ _ count count",
        "bfi.b32",
        "szext.{clamp,wrap}.{u,s}32 _ count",
        "bmsk.{clamp,wrap}.b32 count count",
        "{popc,clz,brev}.b{32,64}",
        "fns.b32 _ lane offset",
        "bfind{,.shiftamt}.{u,s}{32,64}",
        "prmt.b32{,.f4e,.b4e,.rc8,.ecl,.ecr,.rc16} bits bits bits",
        "prmt.b32 bits bits {0x3210,0x0123,0x5410,0x7632,0x4140,0x7531,0x0000,0xba98,0x9180,0x12345}",
    ],
    "f32": [
        f"{{add,sub,mul,fma}}.{ROUND}{{,.ftz}}{{,.sat}}.f32",
        "{add,sub,mul,mad.rn}.f32",
        f"{{div,rcp,sqrt}}.{ROUND}{{,.ftz}}.f32",
        "{abs,neg}{,.ftz}.f32",
        "{min,max}{,.ftz}{,.NaN}{,.xorsign.abs}.f32",
        "copysign.f32",
    ],
    "f64": [
        f"{{add,sub,mul,fma,div,rcp,sqrt}}.{ROUND}.f64",
        "{add,sub,mul,mad.rn,abs,neg,min,max,copysign}.f64",
    ],
    "half": [
        "{add,sub,mul,fma}.rn{,.ftz}{,.sat}.f16{,x2}",
        "{add,sub,mul,fma.rn}.{f16,bf16}{,x2}",
        "fma.rn.{relu.f16,ftz.relu.f16,relu.bf16}{,x2}",
        "{abs,neg}.{f16,ftz.f16,bf16}{,x2}",
        "{min,max}{,.ftz}{,.NaN}{,.xorsign.abs}.f16{,x2}",
        "{min,max}{,.NaN}{,.xorsign.abs}.bf16{,x2}",
    ],
    "compare": [
        f"setp.{{eq,ne,lt,le,gt,ge}}.{INTEGER}",
        "setp.{eq,ne}.b{16,32,64}",
        "setp.{lo,ls,hi,hs}.u32",
        f"setp.{FLOAT_TEST}.{{f32,ftz.f32,f64,f16,bf16x2}}",
        "setp.{lt,neu}.{ftz.f16,f16x2,ftz.f16x2,bf16}",
        "setp.lt.{and,or,xor}.{s32,f32,f16x2}",
    ],
    "select": [
        "set.{lt,eq.xor}.{u32,s32,f32,f16,bf16}.{s32,u64,f32,f64}",
        "set.geu.{u16,s32,f16}.f16",
        "set.geu.{u16,s32}.bf16",
        "set.{gt,ltu.or}.{f16x2.f16x2,u32.f16x2,ftz.f16x2.f16x2,bf16x2.bf16x2,s32.bf16x2}",
        "selp.{b16,u32,s64,f32,f64}",
        "slct.{b16,u32,f32,f64}.{s32,f32}",
        "slct.ftz.u32.f32",
        "testp.{finite,infinite,number,notanumber,normal,subnormal}.f{32,64}",
    ],
    "integer to integer": [
        f"cvt.{ANY_INTEGER}.{ANY_INTEGER}",
        "cvt.sat.{u,s}8.{u,s}{16,32,64}",
        "cvt.sat.{u,s}16.{u,s}{32,64}",
        "cvt.sat.{u,s}32.{u,s}64",
        "cvt.sat.{u8.s8,s8.u8,u16.s16,s16.u16,u32.s32,s32.u32,u64.s64,s64.u64,u32.s8,u64.s32}",
        "cvt.pack.sat.{u,s}16.s32",
        "cvt.pack.sat.{u,s}{8,4,2}.s32.b32",
    ],
    "integer to float": [
        f"cvt.{ROUND}.{{f16,bf16,f32,f64}}.{INTEGER}",
        "cvt.rn.{f16,f32,f64}.{u,s}8",
        "cvt.rn.{sat.f16,sat.f32,ftz.f32,sat.f64}.s32",
    ],
    "float to integer": [
        f"cvt.{ROUND}i.{INTEGER}.{{f16,bf16,f32,f64}}",
        "cvt.{rni,rzi}.{u,s}8.{f16,f32,f64}",
        f"cvt.{ROUND}i.{{ftz,sat}}.{{s8,s32,u64}}.f32",
    ],
    "float to float": [
        f"cvt.{ROUND}i.{{f16.f16,bf16.bf16,f32.f32,ftz.f32.f32,sat.f32.f32,f64.f64}}",
        "cvt{,.ftz}{,.sat}.{f32.f32,f32.f16,f64.f32}",
        "cvt{,.sat}.{f16.f16,f64.f16,f64.f64}",
        "cvt.{f32,ftz.f32,f64}.bf16",
        f"cvt.{ROUND}{{,.ftz}}{{,.sat}}.{{f16.f32,f32.f64}}",
        f"cvt.{ROUND}.{{f16.f64,bf16.f64,bf16.f32,ftz.bf16.f32,bf16.f16,f16.bf16}}",
        "cvt.{rn,rz}{,.relu}{,.satfinite}.{f16,bf16}{,x2}.f32",
        "cvt.{rna,rna.satfinite,rn,rz,rn.relu,rz.relu}.tf32.f32",
        "cvt.rn.satfinite{,.relu}.{e4m3,e5m2}x2.{f32,f16x2}",
        "cvt.rn{,.relu}.f16x2.{e4m3,e5m2}x2",
    ],
    "warp": [
        f"shfl.sync.{{up,down,bfly,idx}}.b32 bits {{bits bits,count 0x181f,3 31,16 0,5 0x1000}} {EVERYONE}",
        f"vote.sync.{{all.pred,any.pred,uni.pred,ballot.b32}} votes {{{EVERYONE},members}}",
        f"redux.sync.{{add,min,max}}.{{u,s}}32 _ {{{EVERYONE},members}}",
        f"redux.sync.{{and,or,xor}}.b32 votes {{{EVERYONE},members}}",
        f"match.{{any,all}}.sync.b{{32,64}} votes {{{EVERYONE},members}}",
        f"elect.sync {EVERYONE}",
        "movmatrix.sync.aligned.m8n8.trans.b16 bits",
    ],
    "matrix": [
        *(
            f"{form} {{whole whole whole,special special special}}"
            for form in [*FLOAT_MMA, HALF_MMA, DOUBLE_MMA]
        ),
        f"{MMA}.m16n8k{{8,16}}.row.col.f32.f16.f16.f32 {{subnormal whole,whole subnormal}} zero",
        f"{BYTE_MMA} bits bits extreme",
        f"{MMA}.{{m8n8k32,m16n8k32,m16n8k64}}.row.col.s32.{{s,u}}4.{{s,u}}4.s32 bits bits bits",
    ],
}

# The relative and absolute errors that the ISA allows; the larger holds. It gives none for f64, where the
# flushing forms keep only 20 bits of fraction. It gives none for `mma` either. Ours is 2 ulp of an
# accumulator near 8, which is about the largest that these cases produce.
BOUNDED = {
    "approximate": {
        "div.{approx,full}{,.ftz}.f32": (2**-22, 0),
        "{rcp,sqrt}.approx{,.ftz}.f32": (2**-23, 0),
        "rsqrt.approx{,.ftz}.f32": (2**-22.9, 0),
        "ex2.approx{,.ftz}.f32": (2**-22, 0),
        "lg2.approx{,.ftz}.f32": (2**-22, 2**-22),
        "{sin,cos}.approx{,.ftz}.f32 angle": (0, 2**-20.5),
        "tanh.approx.f32": (2**-11, 0),
        "ex2.approx.f16{,x2}": (2**-9.9, 0),
        "ex2.approx.ftz.bf16{,x2}": (2**-7, 0),
        "tanh.approx.f16{,x2}": (0, 2**-10.987),
        "tanh.approx.bf16{,x2}": (0, 2**-8),
        "{rcp,rsqrt}.approx.ftz.f64": (2**-19, 0),
        "rsqrt.approx.f64": (2**-51, 0),
    },
    "inexact matrix": {
        **{f"{form} small small small": (0, 2**-19) for form in FLOAT_MMA},
        f"{HALF_MMA} small small small": (2**-10, 2**-19),
        f"{DOUBLE_MMA} small small small": (0, 2**-48),
    },
}

INSTRUCTIONS = {
    **{
        name: [Instruction(line) for pattern in patterns for line in expand(pattern)]
        for name, patterns in EXACT.items()
    },
    **{
        name: [Instruction(line, bound) for pattern, bound in bounds.items() for line in expand(pattern)]
        for name, bounds in BOUNDED.items()
    },
}

CASES = [case(name, instructions) for name, instructions in INSTRUCTIONS.items()]
