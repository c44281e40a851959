# The kernels whose whole text is kept in this folder: one for each builder and main loop, at a small size.
version: 1
targets: [sm_90a]
kernels:
  # Dense GEMM
  - {id: gemm_simt, kernel: Gemm, target: sm_80, m: 70, n: 72, k: 104, dtype: f32, config: "fma,tile=32x32x8,part=2x2"}
  - {id: gemm_mma_split_k, kernel: Gemm, target: sm_80, m: 70, n: 72, k: 256, config: "mma,tile=32x32x32,stages=3,part=16x16,split_k=2"}
  - {id: gemm_wgmma_multicast, kernel: Gemm, m: 130, n: 72, k: 256, epilogue: bias_gelu, config: "wgmma,tile=64x32x64,stages=3,cluster=2x1"}
  - {id: gemm_wgmma_pingpong_dynamic, kernel: Gemm, m: 130, n: 72, k: 256, config: "wgmma,tile=64x32x64,stages=3,pingpong,dynamic"}
  - {id: gemm_wgmma_stream_k, kernel: Gemm, m: 130, n: 72, k: 256, config: "wgmma,tile=64x32x64,stages=3,stream_k"}
  - {id: gemm_wgmma_fp8_grouped, kernel: Gemm, m: 130, n: 80, k: 256, dtype: e4m3, transpose_b: true, groups: 3, config: "wgmma,tile=64x32x128,stages=3"}

  # GGUF weights
  - {id: qgemm_simt, kernel: QuantizedGemmGgmlTiled, target: sm_80, m: 19, n: 37, k: 768, tile_m: 2}
  - {id: qgemm_mma, kernel: QuantizedGemm, target: sm_80, m: 19, n: 37, k: 768, format: q4_0, dtype: f16, config: "mma,tile=16x64x256,part=16x16"}
  - {id: qgemm_wgmma, kernel: QuantizedGemm, m: 19, n: 37, k: 768, format: q4_k, config: "wgmma,tile=8x64x256,swap"}
  - {id: gemv_int16, kernel: QuantizedGemv, k: 768, n: 37, format: q4_k, norm: true}
  - {id: gemv_f16, kernel: QuantizedGemv, target: sm_80, k: 608, n: 37, m: 3, format: q8_0}
  - {id: gemv_dp4a, kernel: HwDp4aQ4KGemv, target: sm_80, k: 768, n: 37, num_warps: 4}
  - {id: expert_gemv, kernel: ExpertGemv, m: 2, n: 37, k: 512, experts: 3}
  - {id: embedding, kernel: Embedding, k: 608, n: 37, format: q4_0}

  # Weights with separate scales
  - {id: mixed_mma, kernel: MixedGemm, target: sm_80, m: 19, layer: "n=37,k=416,group=128,zeros=int8", config: "mma,tile=32x32x128,stages=3,part=16x16"}
  - {id: mixed_wgmma_fp8, kernel: MixedGemm, m: 19, layer: "n=37,k=512,weights=e4m3,activations=e4m3,scales=f32,group=128,block=128,x_group=128", config: "wgmma,tile=16x64x128,swap"}
  - {id: mixed_small_m, kernel: MixedGemm, m: 5, layer: "n=37,k=2304,group=128"}

  # Attention
  - {id: prefill_simt, kernel: Attention, target: sm_80, seq_len: 70, head_dim: 16, causal: true}
  - {id: prefill_mma, kernel: FlashAttention, target: sm_80, seq_len: 70, head_dim: 16, n_heads: 2, n_kv_heads: 1, causal: true, tile_q: 64, tile_k: 32}
  - {id: prefill_wgmma, kernel: FlashAttention, seq_len: 150, head_dim: 16, n_heads: 2, n_kv_heads: 1, causal: true, tile_k: 32}
  - {id: decode_split_kv, kernel: DecodeAttention, max_seq_len: 400, head_dim: 32, n_heads: 6, n_kv_heads: 2, page_size: 16}
  - {id: cache_write, kernel: CacheWrite, tokens: 5, head_dim: 64, n_heads: 6, n_kv_heads: 2, queries: true}

  # Rows
  - {id: rms_norm, kernel: FusedResidualRmsNorm, hidden_size: 896}
  - {id: softmax_cluster, kernel: Softmax, dim: 5000, dtype: bf16, threads: 32}
  - {id: rope, kernel: BatchedRope, num_heads: 6, head_dim: 64, batch_size: 3}
  - {id: swiglu, kernel: BatchedSwiglu, n: 1001, batch_size: 3}
  - {id: top_k_routing, kernel: TopKRouting, experts: 40, top_k: 3}
  - {id: sample, kernel: Sample, vocab_size: 1000, batch_size: 5}
