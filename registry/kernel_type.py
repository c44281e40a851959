"""The name of every built-in variant."""

from enum import StrEnum


class KernelType(StrEnum):
    """A member's value is its variant's name, and its own name is that of the PTX entry."""

    # Dense GEMM
    GEMM = "Gemm"
    GEMM_NAIVE = "GemmNaive"
    GEMM_TILED = "GemmTiled"
    GEMM_OPTIMIZED = "GemmOptimized"
    GEMM_TENSOR_CORE = "GemmTensorCore"
    GEMM_FP16_TENSOR_CORE = "GemmFp16TensorCore"
    GEMM_BIAS_ACTIVATION = "GemmBiasActivation"

    # Quantised GEMM
    QUANTIZED_GEMM = "QuantizedGemm"
    QUANTIZED_GEMM_GGML = "QuantizedGemmGgml"
    QUANTIZED_GEMM_GGML_TILED = "QuantizedGemmGgmlTiled"
    Q5K_QUANTIZED_GEMM = "Q5KQuantizedGemm"
    Q6K_QUANTIZED_GEMM = "Q6KQuantizedGemm"
    TENSOR_CORE_Q4K_GEMM = "TensorCoreQ4KGemm"
    MULTI_WARP_TENSOR_CORE_Q4K_GEMM = "MultiWarpTensorCoreQ4KGemm"
    INTERLEAVED_WMMA_Q4K_GEMM = "InterleavedWmmaQ4KGemm"
    W4A16_WMMA_Q4K_GEMM = "W4a16WmmaQ4KGemm"
    DP4A_Q4K_GEMM = "Dp4aQ4KGemm"
    MIXED_GEMM = "MixedGemm"

    # Mixture of experts
    EXPERT_GEMM = "ExpertGemm"
    EXPERT_GEMV = "ExpertGemv"
    TOP_K_ROUTING = "TopKRouting"
    EXPERT_SORT = "ExpertSort"
    EXPERT_COMBINE = "ExpertCombine"

    # Dequantise
    DEQUANT = "Dequant"
    Q4K_DEQUANT = "Q4KDequant"
    Q4K_DEQUANT_FP16 = "Q4KDequantFp16"
    Q6K_DEQUANT = "Q6KDequant"
    EMBEDDING = "Embedding"

    # GEMV and fused projections
    GEMV = "Gemv"
    COALESCED_GEMV = "CoalescedGemv"
    QUANTIZED_GEMV = "QuantizedGemv"
    QUANTIZED_QKV = "QuantizedQkv"
    Q4_0_GEMV = "Q4_0Gemv"
    Q4_1_GEMV = "Q4_1Gemv"
    Q5_0_GEMV = "Q5_0Gemv"
    Q8_0_GEMV = "Q8_0Gemv"
    Q4K_GEMV = "Q4KGemv"
    Q5K_GEMV = "Q5KGemv"
    Q6K_GEMV = "Q6KGemv"
    COALESCED_Q4K_GEMV = "CoalescedQ4KGemv"
    VECTORIZED_Q4K_GEMV = "VectorizedQ4KGemv"
    COALESCED_Q6K_GEMV = "CoalescedQ6KGemv"
    WIDE_Q4K_GEMV = "WideQ4KGemv"
    MWV_Q4K_GEMV = "MwvQ4KGemv"
    MWV_Q6K_GEMV = "MwvQ6KGemv"
    TILED_Q4K_GEMV = "TiledQ4KGemv"
    CHUNKED_TILED_Q4K_GEMV = "ChunkedTiledQ4KGemv"
    FP16_Q4K_GEMV = "Fp16Q4KGemv"
    BATCHED_Q4K_GEMV = "BatchedQ4KGemv"
    BATCHED_Q6K_GEMV = "BatchedQ6KGemv"
    MULTI_WARP_BATCHED_Q4K_GEMV = "MultiWarpBatchedQ4KGemv"
    FUSED_FP32_Q4K_GEMV = "FusedFp32Q4KGemv"
    DP4A_Q4K_GEMV = "Dp4aQ4KGemv"
    DP4A_SIMD_Q4K_GEMV = "Dp4aSIMDQ4KGemv"
    TRUE_DP4A_Q4K_GEMV = "TrueDp4aQ4KGemv"
    INLINE_Q8_DP4A_Q4K_GEMV = "InlineQ8Dp4aQ4KGemv"
    Q4K_Q8_DOT = "Q4KQ8Dot"
    PACKED_DP4A_Q4K_Q8 = "PackedDp4aQ4KQ8"
    MWV_DP4A_Q4K_GEMV = "MwvDp4aQ4KGemv"
    DP4A_Q6K_GEMV = "Dp4aQ6KGemv"
    HW_DP4A_Q4K_GEMV = "HwDp4aQ4KGemv"
    HW_DP4A_Q6K_GEMV = "HwDp4aQ6KGemv"
    BATCHED_HW_DP4A_Q4K_GEMV = "BatchedHwDp4aQ4KGemv"
    FUSED_Q4_Q8_DOT = "FusedQ4Q8Dot"
    FUSED_RMS_NORM_Q4K_GEMV = "FusedRmsNormQ4KGemv"
    FUSED_RMS_NORM_GATE_UP_SWIGLU_Q4K = "FusedRmsNormGateUpSwigluQ4K"
    FUSED_GATE_UP_Q4K_GEMV = "FusedGateUpQ4KGemv"
    FUSED_GATE_UP_SWIGLU_HW_DP4A_Q4K_GEMV = "FusedGateUpSwigluHwDp4aQ4KGemv"
    FUSED_QKV = "FusedQKV"
    FUSED_GATE_UP = "FusedGateUp"

    # Attention
    ATTENTION = "Attention"
    MULTI_HEAD_ATTENTION = "MultiHeadAttention"
    ATTENTION_TENSOR_CORE = "AttentionTensorCore"
    FLASH_ATTENTION = "FlashAttention"
    INCREMENTAL_ATTENTION = "IncrementalAttention"
    MULTI_WARP_ATTENTION = "MultiWarpAttention"
    DECODE_ATTENTION = "DecodeAttention"
    CACHE_WRITE = "CacheWrite"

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
