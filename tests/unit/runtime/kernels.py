"""Small kernels in plain PTX with their manifests, so that the runtime is tested apart from the builder."""

from ptxgen.runtime import Program

ROWS = {"arg": "rows"}
WIDTH = 32


def module(*entries, target="sm_75", version="7.0"):
    return f".version {version}\n.target {target}\n.address_size 64\n" + "".join(entries)


def entry(name, parameters, body):
    declarations = ", ".join(f".param {parameter}" for parameter in parameters)
    registers = ".reg .pred %p<4>; .reg .b16 %h<2>; .reg .b32 %r<12>; .reg .f32 %f<6>; .reg .b64 %d<12>;"
    return f".visible .entry {name}({declarations})\n{{\n    {registers}{body}    ret;\n}}\n"


def buffer(name, offset, shape, strides, direction="in", dtype="f32", alignment=4, **more):
    layout = {"shape": shape, "strides": strides, "direction": direction, "alignment": alignment}
    return {"name": name, "kind": "buffer", "type": dtype, "offset": offset, **layout, **more}


def size(name, offset, max_value=2**31 - 1, **more):
    return {"name": name, "kind": "size", "type": "u32", "offset": offset, "max": max_value, **more}


def manifest(kernel, arguments, parameter_bytes, *launches, target="sm_75"):
    plain = {"block": [WIDTH, 1, 1], "cluster": None, "shared_bytes": 0, "dependent": False}
    return {
        "version": 1,
        "kernel": kernel,
        "target": target,
        "arguments": arguments,
        "parameter_bytes": parameter_bytes,
        "launches": [plain | launch for launch in launches],
    }


def affine_text(dependent=False):
    """y = scale * x + bias, a block for each row."""
    wait = "griddepcontrol.launch_dependents; griddepcontrol.wait;" if dependent else ""
    body = f"""
    mov.u32 %r0, %tid.x;
    mov.u32 %r1, %ctaid.x;
    ld.param.u32 %r2, [x_stride];
    ld.param.u64 %d0, [x];
    ld.param.u64 %d1, [bias];
    ld.param.u64 %d2, [y];
    ld.param.f32 %f0, [scale];
    mad.wide.u32 %d1, %r0, 4, %d1;
    ld.global.f32 %f1, [%d1];
    {wait}
    mad.lo.u32 %r3, %r1, %r2, %r0;
    mad.wide.u32 %d0, %r3, 4, %d0;
    ld.global.f32 %f2, [%d0];
    fma.rn.f32 %f3, %f0, %f2, %f1;
    mad.lo.u32 %r4, %r1, {WIDTH}, %r0;
    mad.wide.u32 %d2, %r4, 4, %d2;
    st.global.f32 [%d2], %f3;
"""
    parameters = [".u32 rows", ".u32 x_stride", ".u64 x", ".u64 bias", ".u64 y", ".f32 scale"]
    newer = {"target": "sm_90", "version": "7.8"} if dependent else {}
    return module(entry("affine", parameters, body), **newer)


def affine_manifest(dependent=False):
    arguments = [
        size("rows", 0, max_value=70000),
        size("x_stride", 4, multiple_of=4),
        buffer("x", 8, [ROWS, WIDTH], [{"arg": "x_stride"}, 1], alignment=16),
        buffer("bias", 16, [WIDTH], [1], read_early=dependent),
        buffer("y", 24, [ROWS, WIDTH], [WIDTH, 1], "out", may_alias=["x"]),
        {"name": "scale", "kind": "scalar", "type": "f32", "offset": 32, "default": 2.0, "min": -100},
    ]
    launch = {"entry": "affine", "grid": [ROWS, 1, 1], "dependent": dependent}
    return manifest("Affine", arguments, 36, launch, target="sm_90" if dependent else "sm_75")


def affine(dependent=False):
    return Program(affine_text(dependent), affine_manifest(dependent))


def widen():
    """y = x, from bf16 to f32, and `same` = x as it is."""
    body = """
    mov.u32 %r0, %tid.x;
    ld.param.u64 %d0, [x];
    ld.param.u64 %d1, [y];
    ld.param.u64 %d2, [same];
    mad.wide.u32 %d0, %r0, 2, %d0;
    mad.wide.u32 %d1, %r0, 4, %d1;
    mad.wide.u32 %d2, %r0, 2, %d2;
    ld.global.u16 %h0, [%d0];
    st.global.u16 [%d2], %h0;
    cvt.u32.u16 %r1, %h0;
    shl.b32 %r1, %r1, 16;
    st.global.b32 [%d1], %r1;
"""
    arguments = [
        buffer("x", 0, [WIDTH], [1], dtype="bf16", alignment=2),
        buffer("y", 8, [WIDTH], [1], "out"),
        buffer("same", 16, [WIDTH], [1], "out", dtype="bf16", alignment=2),
    ]
    text = module(entry("widen", [".u64 x", ".u64 y", ".u64 same"], body))
    return Program(text, manifest("Widen", arguments, 24, {"entry": "widen", "grid": [1, 1, 1]}))


def total(resets=True):
    """y[0] = the sum of x, in two launches: one counts and copies to scratch, the other adds up."""
    parameters = [".u32 rows", ".u64 x", ".u64 y", ".u64 counter", ".u64 scratch"]
    spread = """
    mov.u32 %r0, %ctaid.x;
    ld.param.u64 %d0, [x];
    ld.param.u64 %d1, [scratch];
    ld.param.u64 %d2, [counter];
    mad.wide.u32 %d0, %r0, 4, %d0;
    mad.wide.u32 %d1, %r0, 4, %d1;
    ld.global.u32 %r1, [%d0];
    st.global.u32 [%d1], %r1;
    red.global.add.u32 [%d2], 1;
"""
    gather = f"""
    ld.param.u64 %d0, [y];
    ld.param.u64 %d1, [scratch];
    ld.param.u64 %d2, [counter];
    ld.param.u32 %r4, [rows];
    ld.global.u32 %r0, [%d2];
    sub.u32 %r1, %r0, %r4;  // zero, if nobody else has touched the counter
more:
    ld.global.u32 %r2, [%d1];
    add.u32 %r1, %r1, %r2;
    add.u64 %d1, %d1, 4;
    sub.u32 %r4, %r4, 1;
    setp.ne.u32 %p0, %r4, 0;
    @%p0 bra more;
    st.global.u32 [%d0], %r1;
    {"st.global.u32 [%d2], %r4;" if resets else ""}
"""
    scratch_bytes = {"op": "mul", "args": [ROWS, 4]}
    arguments = [
        size("rows", 0),
        buffer("x", 8, [ROWS], [1], dtype="s32"),
        buffer("y", 16, [1], [1], "out", dtype="s32"),
        {"name": "counter", "kind": "workspace", "offset": 24, "bytes": 4, "alignment": 4, "zeroed": True},
        {"name": "scratch", "kind": "workspace", "offset": 32, "bytes": scratch_bytes, "alignment": 4},
    ]
    launches = [
        {"entry": "spread", "grid": [ROWS, 1, 1], "block": [1, 1, 1]},
        {"entry": "gather", "grid": [{"op": "min", "args": [ROWS, 1]}, 1, 1], "block": [1, 1, 1]},
    ]
    text = module(entry("spread", parameters, spread), entry("gather", parameters, gather))
    return Program(text, manifest("Total", arguments, 40, *launches))


TILE = module(
    entry(
        "tile",
        [".u64 y", ".align 64 .b8 map[128]"],
        """
    .shared .align 128 .b8 box[128];
    .shared .align 8 .b64 full;
    mov.u32 %r0, %tid.x;
    mov.u32 %r1, box;
    mov.u32 %r2, full;
    setp.eq.u32 %p0, %r0, 0;
    @%p0 mbarrier.init.shared::cta.b64 [%r2], 1;
    fence.proxy.async;
    bar.sync 0;
    mov.u64 %d0, map;
    cvta.param.u64 %d0, %d0;
    mov.u32 %r3, 4;
    mov.u32 %r4, 1;
    @%p0 mbarrier.arrive.expect_tx.shared::cta.b64 _, [%r2], 128;
    @%p0 cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes
        [%r1], [%d0, {%r3, %r4}], [%r2];
wait:
    mbarrier.try_wait.parity.shared::cta.b64 %p1, [%r2], 0;
    @!%p1 bra wait;
    mad.lo.u32 %r1, %r0, 4, %r1;
    ld.shared.f32 %f0, [%r1];
    ld.param.u64 %d1, [y];
    mad.wide.u32 %d1, %r0, 4, %d1;
    st.global.f32 [%d1], %f0;
""",
    ),
    target="sm_90",
    version="8.0",
)
"""y = the 4 × 8 box of a matrix that starts at row 1 and column 4."""


def tile():
    text = TILE.replace("[128])", "[128], .param .u64 x, .param .u32 rows)")
    tiling = {"buffer": "x", "type": "f32", "dims": [WIDTH, ROWS], "strides": [4 * WIDTH], "box": [8, 4]}
    arguments = [
        buffer("y", 0, [4, 8], [8, 1], "out"),
        {"name": "map", "kind": "tensor_map", "offset": 64, "swizzle": 0, **tiling},
        buffer("x", 192, [ROWS, WIDTH], [WIDTH, 1]),
        size("rows", 200),
    ]
    return Program(
        text, manifest("Tile", arguments, 204, {"entry": "tile", "grid": [1, 1, 1]}, target="sm_90")
    )


def store(value, parameters=(), before="", **options):
    """Each block's one thread stores a 32-bit value in its element of y."""
    body = f"""
    {before}
    mov.u32 %r10, %ctaid.x;
    mov.b32 %r11, {value};
    ld.param.u64 %d10, [y];
    mad.wide.u32 %d10, %r10, 4, %d10;
    st.global.b32 [%d10], %r11;
"""
    return module(entry("store", [".u64 y", *parameters], body), **options)
