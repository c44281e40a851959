"""Which targets and PTX versions have which instructions."""

import re
from dataclasses import dataclass
from functools import cache

from ptxgen.targets import Target

_MNEMONICS = """
    abs activemask add addc alloca and applypriority atom bar barrier bfe bfi bfind bmsk bra brev brkpt brx
    call clusterlaunchcontrol clz cnot copysign cos cp createpolicy cvt cvta discard div dp2a dp4a elect ex2
    exit fence fma fns getctarank griddepcontrol isspacep istypep ld ldmatrix ldu lg2 lop3 mad mad24 madc
    mapa match max mbarrier membar min mma mov movmatrix mul mul24 multimem nanosleep neg not or pmevent popc
    prefetch prefetchu prmt rcp red redux rem ret rsqrt sad selp set setmaxnreg setp shf shfl shl shr sin
    slct sqrt st stackrestore stacksave stmatrix sub subc suld suq sured sust szext tanh tcgen05 tensormap
    testp tex tld4 trap txq vabsdiff vabsdiff2 vabsdiff4 vadd vadd2 vadd4 vavrg2 vavrg4 vmad vmax vmax2 vmax4
    vmin vmin2 vmin4 vote vset vset2 vset4 vshl vshr vsub vsub2 vsub4 wgmma wmma xor
"""
MNEMONICS = frozenset(_MNEMONICS.split())

# (what an opcode contains, the first target that has it, the first PTX version that has it).
# A target that ends in "a" is the only one that has it, unless others are named with it.
_FEATURES = (
    (r"^ldmatrix|^cvt\.pack|^mma.*(m16n8k8|m8n8k16|m8n8k32)|^abs.*f16", "sm_75", (6, 5)),
    (r"^tanh|^ex2.*f16", "sm_75", (7, 0)),
    (r"\.L1::|\.L2::(64|128)B", "sm_75", (7, 4)),
    (r"^bmsk|^szext", "sm_75", (7, 6)),
    (r"^cvta\.param", "sm_75", (7, 7)),
    (r"^movmatrix|::cta|^(bar|barrier)\.cta", "sm_75", (7, 8)),
    (r"^cp\.async|^mbarrier|^redux|\.bf16|\.tf32|\.NaN|\.relu|^(min|max).*f16", "sm_80", (7, 0)),
    (r"^mma.*(m16n8k(16|32|64)|\.f64)|^cvt.*\.f16x2\.f32", "sm_80", (7, 0)),
    (r"^mbarrier.*\.parity|^cvt.*\.f32\.bf16", "sm_80", (7, 1)),
    (r"^createpolicy|^applypriority|^discard|\.L2::(256B|cache_hint|evict)", "sm_80", (7, 4)),
    (r"^cvt.*\.satfinite.*\.(b?f16|b?f16x2|tf32)\.", "sm_80", (8, 1)),
    (r"\.xorsign", "sm_86", (7, 2)),
    (r"^cvt.*\.(e4m3|e5m2)", "sm_89", (8, 1)),
    (r"^mma.*\.(e4m3|e5m2)", "sm_89", (8, 4)),
    (r"^mma.*(m16n8k16.*\.(e4m3|e5m2)|\.f16\.(e4m3|e5m2))", "sm_89", (8, 7)),
    (r"^(add|sub|mul|set|setp|tanh|ex2|atom|red)\..*\.?bf16|^cvt.*\.r[nz]\.tf32", "sm_90", (7, 8)),
    (r"^cvt.*\.bf16\.(?!f32)|^cvt.*(?<!\.f32)\.bf16$", "sm_90", (7, 8)),
    (r"^griddepcontrol|^stmatrix|^mapa|^getctarank|^mbarrier\.try_wait|cluster", "sm_90", (7, 8)),
    (
        r"^cp(\.reduce)?\.async\.bulk|^elect|^fence\.(proxy\.async|mbarrier_init)|_tx|\.tensormap",
        "sm_90",
        (8, 0),
    ),
    (r"^mbarrier.*\.(acquire|release|relaxed|cluster|shared::cluster)", "sm_90", (8, 0)),
    (r"^barrier\.cluster.*\.(acquire|release|relaxed)|\.[su]16x2", "sm_90", (8, 0)),
    (r"^(st|red)\.async|^(atom|red).*\.v[248]\.|^multimem", "sm_90", (8, 1)),
    (r"^fence\.proxy\.tensormap|^tensormap\.cp_fenceproxy", "sm_90", (8, 3)),
    (r"^cp\.async\.bulk.*\.shared::cta\.global|^fence\.(acquire|release)", "sm_90", (8, 6)),
    (r"^wgmma", "sm_90a", (8, 0)),
    (r"^setmaxnreg", "sm_90a or sm_100a or sm_120a", (8, 0)),
    (r"^tensormap\.replace", "sm_90a or sm_100a or sm_120a", (8, 3)),
    (r"^wgmma.*\.(s8\.u8|u8\.s8)", "sm_90a", (8, 4)),
    (r"\.f32x2|^st\.bulk|^clusterlaunchcontrol", "sm_100", (8, 6)),
    (r"\.(e2m1|e2m3|e3m2|ue8m0)", "sm_100a or sm_120a", (8, 6)),
    (r"^tcgen05|\.cta_group::", "sm_100a", (8, 6)),
    (r"^tcgen05.*\.kind::mxf4nvf4", "sm_100a", (8, 7)),
    (r"^tcgen05.*\.block(16|32)", "sm_100a", (8, 8)),
    (r"^mma.*\.kind::", "sm_120a", (8, 7)),
)


@dataclass(frozen=True)
class Needs:
    targets: tuple[str, ...]
    ptx_version: tuple[int, int]

    def unmet_by(self, target: Target) -> str | None:
        """The target that the instruction needs, in words, if `target` will not do."""
        for name in reversed(self.targets):
            if name.endswith("a"):
                if target.name not in name.split(" or "):
                    return name
            elif target.sm < int(name.removeprefix("sm_")):
                return f"{name} or later"
        return None


@cache
def is_opcode(word: str) -> bool:
    return re.fullmatch(r"[\w.:]+", word, re.ASCII) is not None and word.split(".")[0] in MNEMONICS


@cache
def needs(opcode: str) -> Needs:
    rows = [(target, version) for pattern, target, version in _FEATURES if re.search(pattern, opcode)]
    return Needs(tuple(target for target, _ in rows), max((version for _, version in rows), default=(0, 0)))
