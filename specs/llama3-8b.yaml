# Each variant at the sizes of Llama-3-8B, for a GPU: `ptxgen verify --spec llama3-8b --target native`.
version: 1
targets: [sm_80, sm_90a]
kernels:
  # Dense GEMM
  - {kernel: Gemm, m: 512, n: 4096, k: 4096, dtype: bf16, transpose_b: true}
  - {kernel: GemmNaive, m: 128, n: 4096, k: 4096}
  - {kernel: GemmTiled, m: 128, n: 4096, k: 4096, tile_size: 32}
  - {kernel: GemmOptimized, m: 128, n: 4096, k: 4096, tile_size: 32, reg_block: 4}
  - {kernel: GemmTensorCore, m: 128, n: 4096, k: 4096}
  - {kernel: GemmFp16TensorCore, m: 128, n: 4096, k: 4096}
  - {kernel: GemmBiasActivation, m: 128, n: 4096, k: 4096, activation: gelu}

  # Quantised GEMM
  - {kernel: QuantizedGemm, m: 128, n: 4096, k: 4096}
  - {kernel: QuantizedGemmGgml, m: 128, n: 4096, k: 4096}
  - {kernel: QuantizedGemmGgmlTiled, m: 128, n: 4096, k: 4096, tile_m: 4}
  - {kernel: Q5KQuantizedGemm, m: 128, n: 4096, k: 4096}
  - {kernel: Q6KQuantizedGemm, m: 128, n: 4096, k: 14336}
  - {kernel: FusedQ4Q8Dot, n: 4096}
  - {kernel: TensorCoreQ4KGemm, m: 128, k: 4096, n: 4096}
  - {kernel: MultiWarpTensorCoreQ4KGemm, m: 128, k: 4096, n: 4096}
  - {kernel: InterleavedWmmaQ4KGemm, m: 128, k: 4096, n: 4096}
  - {kernel: W4a16WmmaQ4KGemm, m: 128, k: 4096, n: 4096}
  - {kernel: Dp4aQ4KGemm, m: 128, n: 4096, k: 4096}
  - {kernel: MixedGemm, m: 128, layer: "n=4096,k=4096,group=128"}
  - {kernel: MixedGemm, m: [1, 16], layer: "n=14336,k=4096,group=128", constant_weights: true}

  # Mixture of experts
  - {kernel: ExpertGemm, m: 256, n: 1024, k: 4096, experts: 8, routing: indexed, epilogue: swiglu}
  - {kernel: ExpertGemv, n: 1024, k: 4096, experts: 8, epilogue: swiglu}
  - {kernel: TopKRouting, experts: 128, top_k: 8}
  - {kernel: ExpertSort, experts: 128, top_k: 8}
  - {kernel: ExpertCombine, n: 4096, top_k: 8}

  # Dequantise
  - {kernel: Dequant, k: 14336, n: 1024, format: q8_0, dtype: bf16}
  - {kernel: Embedding, k: 4096, n: 128256, format: q4_k}
  - {kernel: Q4KDequant, k: 4096, n: 4096}
  - {kernel: Q4KDequantFp16, k: 4096, n: 4096}
  - {kernel: Q6KDequant, k: 4096, n: 4096}

  # GEMV
  - {kernel: QuantizedGemv, k: 14336, n: 4096, format: q6_k, epilogue: residual}
  - {kernel: QuantizedQkv, k: 4096, n: 4096, kv_dim: 1024, v_format: q6_k, norm: true}
  - {kernel: Gemv, k: 4096, n: 4096}
  - {kernel: CoalescedGemv, k: 4096, n: 4096}
  - {kernel: Q5KGemv, k: 4096, n: 4096}
  - {kernel: Q6KGemv, k: 14336, n: 4096}
  - {kernel: CoalescedQ6KGemv, k: 4096, n: 4096}
  - {kernel: BatchedQ6KGemv, k: 4096, n: 4096, m: 8}
  - {kernel: MwvQ6KGemv, k: 4096, n: 4096, num_warps: 4}
  - {kernel: Dp4aQ6KGemv, k: 4096, n: 4096, num_warps: 4}
  - {kernel: HwDp4aQ6KGemv, k: 4096, n: 4096, num_warps: 4}
  - {kernel: Fp16Q4KGemv, k: 4096, n: 4096}
  - {kernel: Q8_0Gemv, k: 4096, n: 4096}
  - {kernel: Q5_0Gemv, k: 4096, n: 4096}
  - {kernel: Q4_0Gemv, k: 4096, n: 4096}
  - {kernel: Q4_1Gemv, k: 4096, n: 4096}
  - {kernel: Q4KGemv, k: 4096, n: 14336}
  - {kernel: TiledQ4KGemv, k: 4096, n: 4096, outputs_per_block: 4}
  - {kernel: ChunkedTiledQ4KGemv, k: 4096, n: 4096, outputs_per_block: 4}
  - {kernel: CoalescedQ4KGemv, k: 4096, n: 4096}
  - {kernel: WideQ4KGemv, k: 4096, n: 4096}
  - {kernel: VectorizedQ4KGemv, k: 4096, n: 4096}
  - {kernel: MwvQ4KGemv, k: 4096, n: 4096, num_warps: 4}
  - {kernel: MwvDp4aQ4KGemv, k: 4096, n: 4096, num_warps: 4}
  - {kernel: HwDp4aQ4KGemv, k: 4096, n: 4096, num_warps: 4}
  - {kernel: Dp4aQ4KGemv, k: 4096, n: 4096}
  - {kernel: Dp4aSIMDQ4KGemv, k: 4096, n: 4096}
  - {kernel: TrueDp4aQ4KGemv, k: 4096, n: 4096}
  - {kernel: BatchedQ4KGemv, m: 8, k: 4096, n: 4096}
  - {kernel: MultiWarpBatchedQ4KGemv, k: 4096, n: 4096, warps: 2}
  - {kernel: BatchedHwDp4aQ4KGemv, k: 4096, n: 4096, m: 8, num_warps: 4}
  - {kernel: FusedFp32Q4KGemv, k: 4096, n: 4096, m: 8, num_warps: 4}
  - {kernel: InlineQ8Dp4aQ4KGemv, k: 4096, n: 4096, m: 8, num_warps: 4}

  # Softmax and LayerNorm
  - {kernel: Softmax, dim: 128256}
  - {kernel: LayerNorm, hidden_size: 4096, epsilon: 1e-5, affine: true}

  # Attention
  - {kernel: Attention, seq_len: 512, head_dim: 128, causal: true}
  - {kernel: MultiHeadAttention, seq_len: 512, head_dim: 128, n_heads: 32, causal: true}
  - {kernel: AttentionTensorCore, seq_len: 512, head_dim: 128, n_heads: 32, causal: true}
  - {kernel: IncrementalAttention, max_seq_len: 8192, head_dim: 128, n_heads: 32, n_kv_heads: 8, indirect: true}
  - {kernel: MultiWarpAttention, max_seq_len: 8192, head_dim: 128, n_heads: 32, n_kv_heads: 8, num_warps_per_head: 4, indirect: true}
  - {kernel: FlashAttention, seq_len: 512, head_dim: 128, n_heads: 32, n_kv_heads: 8, causal: true}
  - {kernel: DecodeAttention, max_seq_len: 8192, head_dim: 128, n_heads: 32, n_kv_heads: 8, append: true, rope: plain, theta: 500000}
  - {kernel: CacheWrite, tokens: 512, head_dim: 128, n_heads: 32, n_kv_heads: 8, queries: true, rope: plain, theta: 500000}

  # RMSNorm
  - {kernel: RmsNorm, hidden_size: 4096, epsilon: 1e-5}
  - {kernel: VectorizedRmsNorm, hidden_size: 4096, epsilon: 1e-5}
  - {kernel: BatchedVectorizedRmsNorm, hidden_size: 4096, batch_size: 16, epsilon: 1e-5}
  - {kernel: PreciseRmsNorm, hidden_size: 4096, epsilon: 1e-5}
  - {kernel: PerHeadRmsNorm, head_dim: 128, num_heads: 32, epsilon: 1e-5}
  - {kernel: BatchedFusedResidualRmsNorm, hidden_size: 4096, batch_size: 16, epsilon: 1e-5}
  - {kernel: FusedResidualRmsNorm, hidden_size: 4096, epsilon: 1e-5}

  # RMSNorm before a projection
  - {kernel: FusedRmsNormQ4KGemv, k: 4096, n: 4096, epsilon: 1e-5}
  - {kernel: FusedRmsNormGateUpSwigluQ4K, k: 4096, n: 14336, epsilon: 1e-5}

  # RoPE
  - {kernel: Rope, num_heads: 32, head_dim: 128, theta: 500000.0}
  - {kernel: RopeIndirect, num_heads: 32, head_dim: 128, theta: 500000.0}
  - {kernel: RopeNeox, num_heads: 32, head_dim: 128, theta: 500000.0}
  - {kernel: RopeNeoxIndirect, num_heads: 32, head_dim: 128, theta: 500000.0}
  - {kernel: PreciseRopeNeoxIndirect, num_heads: 32, head_dim: 128, theta: 500000.0}
  - {kernel: BatchedRope, num_heads: 32, head_dim: 128, batch_size: 16, theta: 500000.0}

  # Elementwise
  - {kernel: BatchedResidualAdd, n: 4096, batch_size: 16}
  - {kernel: BatchedSwiglu, n: 14336, batch_size: 16}
  - {kernel: ResidualAdd, n: 4096}
  - {kernel: BiasActivation, n: 65536, bias_size: 4096, activation: gelu}
  - {kernel: Silu, n: 14336}
  - {kernel: Gelu, n: 14336}
  - {kernel: ElementwiseMul, n: 14336}
  - {kernel: FusedSwiglu, n: 14336}
  - {kernel: Elementwise, n: 28672, dtype: bf16, epilogue: swiglu}

  # Fused projections
  - {kernel: FusedQKV, hidden_size: 4096, kv_dim: 1024}
  - {kernel: FusedGateUp, hidden_size: 4096, intermediate_size: 14336}
  - {kernel: FusedGateUpQ4KGemv, k: 4096, n: 14336}
  - {kernel: FusedGateUpSwigluHwDp4aQ4KGemv, k: 4096, n: 14336}

  # Cache, int8 activations and argmax
  - {kernel: KvCacheScatter, num_kv_heads: 8, head_dim: 128, max_len: 8192}
  - {kernel: KvCacheScatterIndirect, num_kv_heads: 8, head_dim: 128, max_len: 8192}
  - {kernel: Q8Quantize, n: 4096}
  - {kernel: Q4KQ8Dot, k: 4096, n: 4096}
  - {kernel: PackedDp4aQ4KQ8, k: 4096, n: 4096}
  - {kernel: ArgMax, length: 128256}
  - {kernel: ArgMaxFinal, num_blocks: 126}
  - {kernel: BatchedArgMax, length: 128256}
  - {kernel: Sample, vocab_size: 128256, batch_size: 5}
  - {kernel: Q8Dequant, n: 4096}
