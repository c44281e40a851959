# A small, awkwardly sized case of each variant. `ptxgen verify --all`, the registry-wide tests and the
# golden snapshots run these; a variant without a row runs at its defaults.
version: 1
targets: [sm_80, sm_90a]
kernels:
  # Dense GEMM
  - {kernel: Gemm, m: 70, n: 72, k: 104}
  - {kernel: GemmNaive, m: 70, n: 72, k: 104}
  - {kernel: GemmTiled, m: 70, n: 72, k: 104, tile_size: 32}
  - {kernel: GemmOptimized, m: 70, n: 72, k: 104, tile_size: 32, reg_block: 4}
  - {kernel: GemmTensorCore, m: 70, n: 72, k: 104}
  - {kernel: GemmFp16TensorCore, m: 70, n: 72, k: 104}
  - {kernel: Gemm, id: gemm_fused, m: 70, n: 80, k: 104, epilogue: "h = swiglu(acc + bias) + residual; dict(y=h, total=sum(h))"}
  - {kernel: GemmBiasActivation, m: 70, n: 72, k: 104, activation: gelu}

  # Quantised GEMM
  - {kernel: QuantizedGemm, m: 19, n: 37, k: 768}
  - {kernel: QuantizedGemmGgml, m: 19, n: 37, k: 768}
  - {kernel: QuantizedGemmGgmlTiled, m: 19, n: 37, k: 768, tile_m: 4}
  - {kernel: Q5KQuantizedGemm, m: 19, n: 37, k: 768}
  - {kernel: Q6KQuantizedGemm, m: 19, n: 37, k: 768}
  - {kernel: FusedQ4Q8Dot, n: 768}
  - {kernel: TensorCoreQ4KGemm, m: 19, k: 768, n: 37}
  - {kernel: MultiWarpTensorCoreQ4KGemm, m: 19, k: 768, n: 37}
  - {kernel: InterleavedWmmaQ4KGemm, m: 19, k: 768, n: 37}
  - {kernel: W4a16WmmaQ4KGemm, m: 19, k: 768, n: 37}
  - {kernel: Dp4aQ4KGemm, m: 19, n: 37, k: 768}
  - {kernel: MixedGemm, m: 19, layer: "n=37,k=416,group=128,zeros=int8"}
  - {kernel: MixedGemm, id: mixed_gemm_few_rows, m: 5, layer: "n=37,k=2304,group=128,zeros=int8"}

  # Mixture of experts
  - {kernel: ExpertGemm, m: 19, n: 37, k: 512, experts: 3, routing: indexed, epilogue: swiglu}
  - {kernel: ExpertMatmul, m: 3, n: 37, k: 512, experts: 3, epilogue: swiglu}
  - {kernel: ExpertGemv, m: 2, n: 37, k: 512, experts: 3, epilogue: swiglu}
  - {kernel: TopKRouting, experts: 40, top_k: 3}
  - {kernel: LinearRouting, m: 2, k: 72, experts: 12, top_k: 3, norm: true, scoring: sigmoid, bias: true}
  - {kernel: ExpertSort, experts: 5, top_k: 3}
  - {kernel: ExpertCombine, n: 70, top_k: 3}

  # Dequantise
  - {kernel: Dequant, k: 608, n: 37, format: q5_0, dtype: bf16}
  - {kernel: Embedding, k: 768, n: 37, format: q6_k}
  - {kernel: Q4KDequant, k: 768, n: 37}
  - {kernel: Q4KDequantFp16, k: 768, n: 37}
  - {kernel: Q6KDequant, k: 768, n: 37}

  # GEMV
  - {kernel: QuantizedGemv, k: 608, n: 37, m: 3, format: iq4_nl, dtype: bf16, epilogue: bias_residual}
  - {kernel: QuantizedQkv, k: 768, n: 37, kv_dim: 20, v_format: q6_k, norm: true, constant_weights: true}
  - {kernel: Gemv, k: 768, n: 37}
  - {kernel: CoalescedGemv, k: 768, n: 37}
  - {kernel: Q5KGemv, k: 768, n: 37}
  - {kernel: Q6KGemv, k: 768, n: 37}
  - {kernel: CoalescedQ6KGemv, k: 768, n: 37}
  - {kernel: BatchedQ6KGemv, k: 768, n: 37, m: 5}
  - {kernel: MwvQ6KGemv, k: 768, n: 37, num_warps: 4}
  - {kernel: Dp4aQ6KGemv, k: 768, n: 37, num_warps: 4}
  - {kernel: HwDp4aQ6KGemv, k: 768, n: 37, num_warps: 4}
  - {kernel: Fp16Q4KGemv, k: 768, n: 37}
  - {kernel: Q8_0Gemv, k: 608, n: 37}
  - {kernel: Q5_0Gemv, k: 608, n: 37}
  - {kernel: Q4_0Gemv, k: 608, n: 37}
  - {kernel: Q4_1Gemv, k: 608, n: 37}
  - {kernel: Q4KGemv, k: 768, n: 37}
  - {kernel: TiledQ4KGemv, k: 768, n: 37, outputs_per_block: 4}
  - {kernel: ChunkedTiledQ4KGemv, k: 768, n: 37, outputs_per_block: 4}
  - {kernel: CoalescedQ4KGemv, k: 768, n: 37}
  - {kernel: WideQ4KGemv, k: 768, n: 37}
  - {kernel: VectorizedQ4KGemv, k: 768, n: 37}
  - {kernel: MwvQ4KGemv, k: 768, n: 37, num_warps: 4}
  - {kernel: MwvDp4aQ4KGemv, k: 768, n: 37, num_warps: 4}
  - {kernel: HwDp4aQ4KGemv, k: 768, n: 37, num_warps: 4}
  - {kernel: Dp4aQ4KGemv, k: 768, n: 37}
  - {kernel: Dp4aSIMDQ4KGemv, k: 768, n: 37}
  - {kernel: TrueDp4aQ4KGemv, k: 768, n: 37}
  - {kernel: BatchedQ4KGemv, m: 5, k: 768, n: 37}
  - {kernel: MultiWarpBatchedQ4KGemv, k: 768, n: 37, warps: 2}
  - {kernel: BatchedHwDp4aQ4KGemv, k: 768, n: 37, m: 5, num_warps: 4}
  - {kernel: FusedFp32Q4KGemv, k: 768, n: 37, m: 5, num_warps: 4}
  - {kernel: InlineQ8Dp4aQ4KGemv, k: 768, n: 37, m: 5, num_warps: 4}

  # Softmax and LayerNorm
  - {kernel: LogSoftmax, dim: 200, batch_size: 3}
  - {kernel: Softmax, dim: 1000}
  - {kernel: Softmax, id: softmax-long, dim: 5000, dtype: bf16, threads: 32}  # a cluster, or else a loop
  - {kernel: LayerNorm, hidden_size: 896, epsilon: 1e-5, affine: true}

  # Attention
  - {kernel: Attention, seq_len: 70, head_dim: 64, causal: true}
  - {kernel: MultiHeadAttention, seq_len: 70, head_dim: 64, n_heads: 6, causal: true}
  - {kernel: AttentionTensorCore, seq_len: 70, head_dim: 64, n_heads: 6, causal: true}
  - {kernel: IncrementalAttention, max_seq_len: 200, head_dim: 64, n_heads: 6, n_kv_heads: 2, indirect: true}
  - {kernel: MultiWarpAttention, max_seq_len: 200, head_dim: 64, n_heads: 6, n_kv_heads: 2, num_warps_per_head: 4, indirect: true}
  - {kernel: FlashAttention, seq_len: 150, head_dim: 64, n_heads: 2, n_kv_heads: 1, causal: true}
  - {kernel: FlashAttention, id: flash_attention_paged, seq_len: 70, head_dim: 40, n_heads: 2, n_kv_heads: 1, batch_size: 3, causal: true, layout: cache, page_size: 16, lse: true}
  - {kernel: DecodeAttention, max_seq_len: 400, head_dim: 64, n_heads: 6, n_kv_heads: 2, batch_size: 2}
  - {kernel: DecodeAttention, id: decode_attention_append, max_seq_len: 400, head_dim: 64, n_heads: 6, n_kv_heads: 2, batch_size: 2, page_size: 16, append: true, rope: neox, qk_norm: true}
  - {kernel: BatchAttention, seq_len: 70, head_dim: 64, n_heads: 6, n_kv_heads: 2, batch_size: 3, causal: true, page_size: 16}
  - {kernel: CacheWrite, tokens: 5, head_dim: 72, n_heads: 6, n_kv_heads: 2, queries: true, rope: plain, qk_norm: true}

  # Linear attention
  - {kernel: CausalConv1d, channels: 100, tokens: 40, batch_size: 5, offsets_dtype: s32, slots_dtype: s32, bias_dtype: bf16}
  - {kernel: GatedDeltaRule, tokens: 2, k_heads: 1, v_heads: 2, k_dim: 24, v_dim: 40, conv_width: 4, a_log_dtype: f32, dt_bias_dtype: f32, gate_activation: silu, norm_weight_dtype: f32}
  - {kernel: ChunkedGatedDeltaRule, tokens: 40, k_heads: 1, v_heads: 1, k_dim: 16, v_dim: 32}

  # RMSNorm
  - {kernel: RmsNorm, hidden_size: 896, epsilon: 1e-5}
  - {kernel: VectorizedRmsNorm, hidden_size: 896, epsilon: 1e-5}
  - {kernel: BatchedVectorizedRmsNorm, hidden_size: 896, batch_size: 3, epsilon: 1e-5}
  - {kernel: PreciseRmsNorm, hidden_size: 896, epsilon: 1e-5}
  - {kernel: PerHeadRmsNorm, head_dim: 64, num_heads: 6, epsilon: 1e-5}
  - {kernel: GatedRmsNorm, hidden_size: 96, batch_size: 3, dtype: bf16}
  - {kernel: BatchedFusedResidualRmsNorm, hidden_size: 896, batch_size: 3, epsilon: 1e-5}
  - {kernel: FusedResidualRmsNorm, hidden_size: 896, epsilon: 1e-5}

  # RMSNorm before a projection
  - {kernel: FusedRmsNormQ4KGemv, k: 768, n: 37, epsilon: 1e-5}
  - {kernel: FusedRmsNormGateUpSwigluQ4K, k: 768, n: 37, epsilon: 1e-5}

  # RoPE
  - {kernel: Rope, num_heads: 6, head_dim: 64, theta: 10000.0}
  - {kernel: RopeIndirect, num_heads: 6, head_dim: 64, theta: 10000.0}
  - {kernel: RopeNeox, num_heads: 6, head_dim: 64, theta: 10000.0}
  - {kernel: RopeNeoxIndirect, num_heads: 6, head_dim: 64, theta: 10000.0}
  - {kernel: PreciseRopeNeoxIndirect, num_heads: 6, head_dim: 64, theta: 10000.0}
  - {kernel: BatchedRope, num_heads: 6, head_dim: 64, batch_size: 3, theta: 10000.0}

  # Elementwise
  - {kernel: BatchedResidualAdd, n: 1001, batch_size: 3}
  - {kernel: BatchedSwiglu, n: 1001, batch_size: 3}
  - {kernel: ResidualAdd, n: 1001}
  - {kernel: BiasActivation, n: 1000, bias_size: 40, activation: gelu}
  - {kernel: Silu, n: 1001}
  - {kernel: Gelu, n: 1001}
  - {kernel: ElementwiseMul, n: 1001}
  - {kernel: FusedSwiglu, n: 1001}
  - {kernel: Elementwise, n: 1002, dtype: bf16, epilogue: "h = geglu(acc + bias); dict(y=h, total=sum(h))"}

  # Fused projections
  - {kernel: FusedQKV, hidden_size: 896, kv_dim: 128}
  - {kernel: FusedGateUp, hidden_size: 896, intermediate_size: 200}
  - {kernel: FusedGateUpQ4KGemv, k: 768, n: 37}
  - {kernel: FusedGateUpSwigluHwDp4aQ4KGemv, k: 768, n: 37}

  # Cache, int8 activations and argmax
  - {kernel: KvCacheScatter, num_kv_heads: 2, head_dim: 64, max_len: 50}
  - {kernel: KvCacheScatterIndirect, num_kv_heads: 2, head_dim: 64, max_len: 50}
  - {kernel: Q8Quantize, n: 992}
  - {kernel: Q4KQ8Dot, k: 768, n: 37}
  - {kernel: PackedDp4aQ4KQ8, k: 768, n: 37}
  - {kernel: ArgMax, length: 5000}
  - {kernel: ArgMaxFinal, num_blocks: 300}
  - {kernel: BatchedArgMax, length: 5000, batch_size: 3}
  - {kernel: Sample, vocab_size: 1000, batch_size: 5}
  - {kernel: TopK, length: 500, k: 7, batch_size: 2, dtype: bf16}
  - {kernel: Q8Dequant, n: 992}
  - {kernel: Quantize, k: 416, group: 128, dtype: f16}
  - {kernel: RmsNormQuantize, k: 416, group: 128, dtype: f16, residual: true}
  - {kernel: GatedQuantize, k: 1000, dtype: bf16}
  - {kernel: Gather, k: 1100, x_columns: 900, dtype: f16, indexed: true, experts: 3}
