"""Where each kernel stands in `ptxgen list`: its family, and the general kernel that it is a preset of."""

from collections.abc import Hashable
from typing import NamedTuple

import ptxgen
from ptxgen import KernelType, Variant


class General(NamedTuple):
    """A kernel to start from, and the names of those that are folded under it."""

    name: str
    presets: str = ""
    baselines: str = ""
    """Simple kernels for the same job, which are much slower."""


FAMILIES: dict[str, list[General]] = {
    "GEMV: matmul at small M (up to 16 rows), for decode": [
        General(
            "QuantizedGemv",
            """Q4_0Gemv Q4_1Gemv Q5_0Gemv Q8_0Gemv Q4KGemv Q5KGemv Q6KGemv CoalescedQ4KGemv VectorizedQ4KGemv
            CoalescedQ6KGemv WideQ4KGemv MwvQ4KGemv MwvQ6KGemv TiledQ4KGemv ChunkedTiledQ4KGemv Fp16Q4KGemv
            BatchedQ4KGemv BatchedQ6KGemv MultiWarpBatchedQ4KGemv FusedFp32Q4KGemv Dp4aQ4KGemv Dp4aSIMDQ4KGemv
            TrueDp4aQ4KGemv InlineQ8Dp4aQ4KGemv Q4KQ8Dot PackedDp4aQ4KQ8 MwvDp4aQ4KGemv Dp4aQ6KGemv
            HwDp4aQ4KGemv HwDp4aQ6KGemv BatchedHwDp4aQ4KGemv FusedQ4Q8Dot FusedRmsNormQ4KGemv
            FusedRmsNormGateUpSwigluQ4K FusedGateUpQ4KGemv FusedGateUpSwigluHwDp4aQ4KGemv FusedGateUp""",
            "Gemv CoalescedGemv",
        ),
        General("QuantizedQkv", "FusedQKV"),
    ],
    "GEMM: matmul at large M, for prefill": [
        General(
            "Gemm",
            "GemmOptimized GemmTensorCore GemmFp16TensorCore GemmBiasActivation",
            "GemmNaive GemmTiled",
        ),
        General(
            "QuantizedGemm",
            """Q5KQuantizedGemm Q6KQuantizedGemm TensorCoreQ4KGemm MultiWarpTensorCoreQ4KGemm
            InterleavedWmmaQ4KGemm W4a16WmmaQ4KGemm Dp4aQ4KGemm""",
            "QuantizedGemmGgml QuantizedGemmGgmlTiled",
        ),
        General("MixedGemm"),
    ],
    "Mixture of experts (MoE)": [
        *(General(name) for name in ("TopKRouting", "LinearRouting", "ExpertSort", "ExpertMatmul")),
        *(General(name) for name in ("ExpertGemm", "ExpertGemv", "ExpertCombine")),
    ],
    "Attention": [
        General("FlashAttention", "AttentionTensorCore", "Attention MultiHeadAttention"),
        General("BatchAttention"),
        General("DecodeAttention", "IncrementalAttention MultiWarpAttention"),
        General("CacheWrite"),
        General("KvCacheScatter", "KvCacheScatterIndirect"),
    ],
    "Linear attention": [
        General("GatedDeltaRule"),
        General("ChunkedGatedDeltaRule"),
        General("CausalConv1d"),
    ],
    "Normalisation": [
        General("RmsNorm", "VectorizedRmsNorm BatchedVectorizedRmsNorm PreciseRmsNorm PerHeadRmsNorm"),
        General("FusedResidualRmsNorm", "BatchedFusedResidualRmsNorm"),
        General("GatedRmsNorm"),
        General("LayerNorm"),
        General("Softmax"),
        General("LogSoftmax"),
    ],
    "RoPE": [General("BatchedRope", "Rope RopeIndirect RopeNeox RopeNeoxIndirect PreciseRopeNeoxIndirect")],
    "Elementwise": [
        General(
            "Elementwise",
            """Silu Gelu ResidualAdd ElementwiseMul FusedSwiglu BiasActivation BatchedResidualAdd
            BatchedSwiglu""",
        )
    ],
    "Quantising and dequantising": [
        General("Dequant", "Q4KDequant Q4KDequantFp16 Q6KDequant"),
        General("Embedding"),
        General("Quantize"),
        General("RmsNormQuantize"),
        General("GatedQuantize"),
        General("Gather"),
        General("Q8Quantize"),
        General("Q8Dequant"),
    ],
    "Sampling": [
        General("Sample"),
        General("TopK"),
        General("BatchedArgMax"),
        General("ArgMax"),
        General("ArgMaxFinal"),
    ],
}
OTHERS, PLUGINS = "Other kernels", "From plugins"


class Listing(NamedTuple):
    variant: Variant
    family: str
    general: str
    """The general kernel that it is listed under. A general kernel has its own name here."""
    role: str
    """One of "general", "preset" and "baseline"."""
    alias_of: str | None


def listings() -> list[Listing]:
    """Every variant, family by family, each general kernel before those that are folded under it."""
    unlisted = {variant.name: variant for variant in ptxgen.variants()}
    found: list[Listing] = []

    def add(variant: Variant, family: str, general: str, role: str) -> None:
        first = next((other.variant.name for other in found if _is_alias(variant, other.variant)), None)
        found.append(Listing(variant, family, general, role, first))

    for family, generals in FAMILIES.items():
        for general in generals:
            for role, names in zip(("general", "preset", "baseline"), general, strict=True):
                for name in filter(unlisted.__contains__, names.split()):
                    add(unlisted.pop(name), family, general.name, role)
    # Variants that the table omits are grouped by `Family`, with the first as the group's general kernel.
    groups: dict[tuple[str, int], list[Variant]] = {}
    for name, variant in unlisted.items():
        family = OTHERS if name in list(KernelType) else PLUGINS
        groups.setdefault((family, id(variant.family)), []).append(variant)
    for (family, _), (first, *presets) in groups.items():
        add(first, family, first.name, "general")
        for variant in presets:
            add(variant, family, first.name, "preset")
    return found


def advice(variant: Variant) -> str:
    """For a baseline, a sentence that names the fast kernel."""
    for generals in FAMILIES.values():
        for general in generals:
            if variant.name in general.baselines.split():
                return f"This is a slow baseline. For speed, use {general.name}."
    return ""


def same_schedule(variant: Variant, among: list[Variant] | None = None) -> list[str]:
    """The other variants that run the same schedule."""
    return [
        other.name
        for other in among or ptxgen.variants()
        if other is not variant and other.family is variant.family and other.schedule == variant.schedule
    ]


def _is_alias(a: Variant, b: Variant) -> bool:
    """Whether both take the same parameters and, whatever their values, emit the same instructions."""

    def same(x: object, y: object) -> bool:
        return x is y or (type(x) is type(y) and isinstance(x, Hashable) and x == y)

    return (
        a.family is b.family
        and list(a.takes) == list(b.takes)
        and a.preset.keys() == b.preset.keys()
        and all(same(value, b.preset[name]) for name, value in a.preset.items())
    )
