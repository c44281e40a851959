"""Mixed-precision GEMM: `x[m, k]` · `w`ᵀ → `y[m, n]`. `docs/mixed.md` is the guide to these files."""

from ptxgen.options import options_of
from ptxgen.registry.mixed.build import mixed_gemm
from ptxgen.registry.mixed.cost import ranked
from ptxgen.registry.mixed.problem import MixedGemm
from ptxgen.registry.mixed.reference import limit, reference, sample
from ptxgen.variant import Family, Variant

VARIANTS = (
    Variant(
        "MixedGemm",
        Family(MixedGemm, mixed_gemm, reference, sample, limit, lambda p: p.flops, ranked),
        tuple(options_of(MixedGemm)),
        "y = epilogue(x @ w.T), with scaled int4, int8, FP4 or FP8 weights and x of 4 to 16 bits",
        "weights widened in registers for wgmma or mma; scales applied to the sums of each group",
    ),
)
