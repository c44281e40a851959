"""The name of every built-in variant."""

from enum import StrEnum


class KernelType(StrEnum):
    """A member's value is its variant's name, and its own name is that of the PTX entry."""

    # Dense GEMM

    # Dequantise

    # GEMV

    # Attention

    # Norms and softmax
    SOFTMAX = "Softmax"
    LAYER_NORM = "LayerNorm"
    RMS_NORM = "RmsNorm"
    VECTORIZED_RMS_NORM = "VectorizedRmsNorm"
    BATCHED_VECTORIZED_RMS_NORM = "BatchedVectorizedRmsNorm"
    PRECISE_RMS_NORM = "PreciseRmsNorm"
    PER_HEAD_RMS_NORM = "PerHeadRmsNorm"
    FUSED_RESIDUAL_RMS_NORM = "FusedResidualRmsNorm"
    BATCHED_FUSED_RESIDUAL_RMS_NORM = "BatchedFusedResidualRmsNorm"

    # RoPE
    ROPE = "Rope"
    ROPE_INDIRECT = "RopeIndirect"
    ROPE_NEOX = "RopeNeox"
    ROPE_NEOX_INDIRECT = "RopeNeoxIndirect"
    PRECISE_ROPE_NEOX_INDIRECT = "PreciseRopeNeoxIndirect"
    BATCHED_ROPE = "BatchedRope"

    # Elementwise
    SILU = "Silu"
    GELU = "Gelu"
    RESIDUAL_ADD = "ResidualAdd"
    ELEMENTWISE_MUL = "ElementwiseMul"
    FUSED_SWIGLU = "FusedSwiglu"
    BIAS_ACTIVATION = "BiasActivation"
    BATCHED_RESIDUAL_ADD = "BatchedResidualAdd"
    BATCHED_SWIGLU = "BatchedSwiglu"
    ELEMENTWISE = "Elementwise"

    # Cache and quantise
    KV_CACHE_SCATTER = "KvCacheScatter"
    KV_CACHE_SCATTER_INDIRECT = "KvCacheScatterIndirect"
    Q8_QUANTIZE = "Q8Quantize"
    Q8_DEQUANT = "Q8Dequant"

    # Argmax and sampling
    ARG_MAX = "ArgMax"
    ARG_MAX_FINAL = "ArgMaxFinal"
    BATCHED_ARG_MAX = "BatchedArgMax"
    SAMPLE = "Sample"
