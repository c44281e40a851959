# Configurations × formats × targets, each pinned by a digest in digests.txt. The rows of specs/variants.yaml
# and specs/llama3-8b.yaml, and the shipped tunings, join them. A row that a target refuses is pinned as such.
version: 1
targets: [sm_80, sm_90a]
kernels:
  # Dense GEMM: each schedule, then each kind of problem and the cost model's picks
  - kernel: Gemm
    target: sm_90a
    m: 300
    n: 264
    k: 400
    dtype: [f16, e4m3]
    transpose_b: true
    config:
      - wgmma,tile=128x128x128,stages=2,dynamic
      - wgmma,tile=128x144x128,stages=2,cluster=2x1,band=1
      - wgmma,tile=64x128x128,stages=4,cluster=2x2
      - wgmma,tile=64x64x128,stages=3,cluster=4x1
      - wgmma,tile=64x128x128,stages=3,pingpong,band=2
      - wgmma,tile=64x160x128,stages=3,pingpong,cluster=2x1,dynamic
      - wgmma,tile=64x128x128,stages=2,pingpong,stream_k
      - wgmma,tile=128x128x128,stages=2,cluster=2x1,stream_k
      - wgmma,tile=128x128x128,stages=2,split_k=3
      - wgmma,tile=96x128x128,stages=3,swap,cluster=1x2
  - kernel: Gemm
    targets: [sm_75, sm_80, sm_120]
    m: 300
    n: 264
    k: 400
    transpose_b: [false, true]
    config:
      - mma,tile=128x128x32,stages=2,part=64x64
      - mma,tile=128x64x64,stages=2,part=32x32,stream_k
      - mma,tile=64x128x32,stages=3,part=64x16,split_k=2
      - fma,tile=128x128x8,part=8x8,split_k=2
      - fma,tile=96x72x8,part=6x3
      - fma,tile=64x128x16,part=4x8,stream_k
  - {kernel: Gemm, targets: [sm_75, sm_89, sm_90a, sm_100], m: 70, n: 80, k: 208, dtype: [f32, f16, bf16, s8, e4m3, e5m2], transpose_b: [false, true]}
  - {kernel: Gemm, m: 70, n: [37, 72], k: 104, dtype: [bf16, s8], transpose_a: true}
  - {kernel: Gemm, m: 70, n: 72, k: 104, dtype: f32, tf32: true, transpose_b: [false, true]}
  - {kernel: Gemm, m: 70, n: 72, k: 104, batch: 3, strided: [false, true], out_dtype: f32}
  - {kernel: Gemm, m: 70, n: 72, k: 104, groups: 5, gather: [false, true], index_dtype: [s32, s64]}
  - {kernel: Gemm, m: 70, n: 72, k: 104, gather: true}
  - {kernel: Gemm, m: 70, n: 72, k: 4400, batch_invariant: [false, true], align: [2, 16]}
  - {kernel: Gemm, m: 70, n: 80, k: 104, epilogue: [bias_residual, swiglu, linear_clamp, linear_bias_gelu, layer_norm_statistics, gelu_erf_backward, "cast(acc, e4m3)"]}
  - {kernel: Gemm, m: [1, 16, 64, 512, 4096], n: [1024, 14336], k: 4096, dtype: bf16, transpose_b: true}
  - {kernel: Gemm, target: sm_90a, m: 20, n: 200, k: 1024, transpose_b: true, config: ["wgmma,tile=32x128x64,swap,split_k=3,in_cluster,blocks=2", "wgmma,tile=64x64x64,split_k=8,in_cluster"]}
  - {kernel: Gemm, target: sm_90a, m: 170, n: 200, k: 304, dtype: e4m3, transpose_b: true, fast_accumulation: true, config: "wgmma,tile=256x176x128"}

  # GGUF weights
  - {kernel: QuantizedGemm, targets: [sm_75, sm_80, sm_90a], m: 19, n: 37, k: 768, format: &formats [f32, f16, bf16, q2_k, q3_k, q4_k, q5_k, q6_k, q4_0, q4_1, q5_0, q5_1, q8_0, iq4_nl, iq4_xs, mxfp4]}
  - kernel: QuantizedGemm
    target: sm_90a
    m: 50
    n: 136
    k: 2048
    format: [q4_k, q6_k, q8_0]
    config:
      - wgmma,tile=8x128x256,swap
      - wgmma,tile=48x64x256,swap,split_k=2
      - wgmma,tile=32x128x256,stages=3,swap,stream_k
      - wgmma,tile=16x128x256,swap,dynamic
      - wgmma,tile=256x128x256,swap
      - mma,tile=64x128x256,part=64x32,stages=2
      - mma,tile=32x64x256,part=16x16,stages=4,stream_k
      - mma,tile=16x128x256,part=16x16,split_k=2
  - {kernel: QuantizedGemm, m: 20, n: 72, k: 512, format: q4_k, dtype: [f16, bf16], epilogue: [none, swiglu, bias_residual]}
  - {kernel: QuantizedGemm, m: [8, 24, 64, 512], n: [4096, 14336], k: 4096, format: q4_k, dtype: f16}
  - {kernel: QuantizedGemv, k: 2304, n: 37, m: [1, 5], format: *formats}
  - {kernel: QuantizedGemv, target: sm_90a, k: 2304, n: 37, format: [iq1_s, iq1_m, iq2_xxs, iq2_xs, iq2_s, iq3_xxs, iq3_s, tq1_0, tq2_0, nvfp4]}
  - {kernel: [QuantizedGemm, Dequant], targets: [sm_80, sm_90a], n: 37, k: 768, format: iq2_xs}
  - {kernel: QuantizedGemv, targets: [sm_75, sm_100, sm_120], k: 2304, n: 37, m: [1, 2, 16], format: [q4_k, q8_0, f16], dtype: f16}
  - {kernel: QuantizedGemv, k: 2304, n: 37, m: [1, 8], norm: true, epilogue: [swiglu, residual], constant_weights: true}
  - {kernel: QuantizedGemv, k: 14336, n: 4096, m: [1, 2, 4, 16], format: [q4_k, q6_k], dtype: bf16}
  - {kernel: QuantizedGemm, target: sm_90a, m: 20, n: 150, k: 1024, format: q4_k, config: "wgmma,tile=32x64x256,swap,split_k=4,in_cluster,blocks=3"}
  - {kernel: QuantizedGemv, target: sm_90a, k: [3328, 6400], n: 37, m: [1, 6], format: q6_k}
  - {kernel: QuantizedQkv, k: 2304, n: 70, kv_dim: 20, m: [1, 5], v_format: [q4_k, q6_k], epilogue: bias}
  - {kernel: [Dequant, Embedding], target: sm_80, k: 768, n: 37, format: *formats, dtype: f16}

  # Mixture of experts
  - {kernel: ExpertGemm, m: 19, n: 37, k: 512, experts: 3, routing: [contiguous, indexed, masked], format: [q4_k, mxfp4, q6_k]}
  - {kernel: QuantizedGemm, m: 128, n: [256, 200], k: 768, format: [q6_k, mxfp4], config: "wgmma,tile=128x128x256,swap", targets: [sm_90a]}
  - {kernel: ExpertGemm, m: [16, 512], n: 1536, k: 2048, experts: 128, routing: [contiguous, indexed], dtype: bf16}
  - {kernel: ExpertMatmul, m: [1, 8], n: 768, k: 2048, experts: 128, top_k: 8, scheme: [q4_k, bf16, "weights=int4,group=128", "activations=int8,group=128"], gate_up: halves, epilogue: swiglu}
  - {kernel: ExpertMatmul, m: [1, 8], n: 2048, k: 768, experts: 128, top_k: 8, scheme: [q4_k, bf16, "weights=int4,group=128", "activations=int8,group=128"], routing: summed, settled: true}
  - {kernel: ExpertMatmul, m: [512, 65536], n: 768, k: 2048, experts: 128, scheme: [q4_k, bf16, "weights=int4,group=128"], routing: indexed, epilogue: swiglu}
  - {kernel: ExpertMatmul, m: [512, 2048, 16384], n: 2048, k: 768, experts: 128, scheme: q6_k, routing: contiguous, targets: [sm_90a]}
  - {kernel: ExpertGemv, m: 2, n: 37, k: 512, experts: 3, format: [q4_k, q8_0, mxfp4, f16], index_dtype: [s32, s64]}
  - {kernel: TopKRouting, experts: [8, 256], top_k: 8, normalize: [false, true], dtype: bf16}
  - {kernel: TopKRouting, experts: 256, top_k: 8, scoring: [softmax, sigmoid], bias: true, groups: 8, top_groups: 4, scale: 2.5}
  - {kernel: LinearRouting, m: [1, 4], k: 2880, experts: 128, top_k: 4, dtype: bf16, w_dtype: bf16, w_bias: true, norm: [false, true]}
  - {kernel: ExpertCombine, n: 70, top_k: 3, sorted: [false, true], dtype: [f32, bf16]}

  # Weights with separate scales: W4A16, AWQ, W8A16, W4A8, W8A8 in int8 and FP8, MXFP4, NVFP4 and W4A4
  - kernel: MixedGemm
    targets: [sm_89, sm_90a]
    m: [1, 16, 64, 512]
    layer: &layers
      - group=128
      - group=128,zeros=int8,bias
      - weights=int8,activations=bf16,scales=bf16
      - activations=int8,group=128
      - weights=int8,activations=int8,scales=f32
      - weights=e4m3,activations=e4m3,scales=f32,group=128,block=128,x_group=128
      - weights=e2m1,activations=bf16,scales=e8m0,group=32
      - weights=e2m1,scales=e4m3,group=16,tensor_scale
      - activations=int4,group=128,x_group=64
  - {kernel: MixedGemm, targets: [sm_75, sm_80, sm_120], m: 19, layer: *layers, config: "mma,tile=32x32x128,stages=3,part=16x16"}
  - kernel: MixedGemm
    target: sm_90a
    m: 40
    layer: ["n=70,k=1024,group=128,zeros=int8", "n=70,k=1024,weights=e5m2,activations=e4m3,scales=f32"]
    config:
      - wgmma,tile=16x64x128,swap,split_k=2
      - wgmma,tile=16x128x128,stages=3,swap,stream_k
      - wgmma,tile=32x64x128,swap,dynamic
      - mma,tile=32x32x128,stages=3,part=16x16,split_k=2
      - mma,tile=32x32x128,stages=3,part=16x16,stream_k
  - {kernel: MixedGemm, m: [5, 40], layer: ["n=70,k=2304,group=128,zeros=f16", "n=70,k=512,activations=e4m3,group=128"]}
  - {kernel: MixedGemm, m: 21, layer: "n=70,k=256,group=128,experts=3", computation: [form=indexed, form=contiguous, form=masked]}
  - {kernel: MixedGemm, m: 21, layer: "n=70,k=256,group=128", computation: [form=indexed, f16_sums, batch_invariant]}
  - {kernel: MixedGemm, m: [5, 40], layer: "n=64,k=2304,group=128,bias", epilogue: bias_residual, constant_weights: true}
  - {kernel: MixedGemm, m: 40, layer: ["n=70,k=384,group=32,zeros=int8", "n=70,k=384,group=64,zeros=f16", "n=70,k=384,weights=e2m1,activations=bf16,scales=e4m3,group=16"], scale_first: true}
  - kernel: MixedGemm
    target: sm_90a
    m: 70
    layer: ["n=300,k=512,weights=e4m3,activations=e4m3,scales=f32", "n=300,k=512,weights=e4m3,activations=e4m3,scales=f32,group=128,block=128,x_group=128"]
    config: wgmma,tile=128x256x128,cluster=2x1
  # TMA cannot take these rows of x_scales, so the producers copy them.
  - {kernel: MixedGemm, target: sm_90a, m: 18, layer: "n=40,k=256,weights=e4m3,activations=e4m3,scales=f32,group=128,block=128,x_group=128", config: "wgmma,tile=32x64x256,stages=4,blocks=2,swap"}

  # Attention
  - {kernel: FlashAttention, targets: [sm_75, sm_80, sm_90a], seq_len: 150, head_dim: [64, 128], n_heads: 4, n_kv_heads: 2, causal: [false, true]}
  - {kernel: FlashAttention, seq_len: 150, head_dim: 64, n_heads: 4, n_kv_heads: 2, batch_size: 2, dtype: bf16, causal: true, layout: [dense, packed, cache], window: 100, soft_cap: 30, lse: true}
  - {kernel: FlashAttention, targets: [sm_89, sm_90a], seq_len: 150, head_dim: 64, causal: true, layout: cache, page_size: [0, 16], cache_dtype: e4m3}
  - {kernel: DecodeAttention, targets: [sm_75, sm_90a], max_seq_len: [100, 8192], head_dim: [64, 256], page_size: [0, 16]}
  - {kernel: DecodeAttention, targets: [sm_89, sm_90a], head_dim: 64, batch_size: 4, append: true, rope: [plain, neox], cache_dtype: [same, e4m3], window: 100, soft_cap: 30, lse: true}
  - {kernel: BatchAttention, targets: [sm_80, sm_90a], seq_len: 70, head_dim: 64, n_heads: 6, n_kv_heads: 2, batch_size: 3, causal: true, chunk: 48, key_start: true, mask: true, sinks: f32}
  - {kernel: BatchAttention, targets: [sm_80, sm_90a], layout: decode, seq_len: 70, head_dim: 576, value_dim: 512, latent: true, n_heads: 16, n_kv_heads: 1, batch_size: 2, causal: true, page_size: 64}
  - {kernel: CacheWrite, tokens: 5, rope: neox, rotary_size: 32, magnitude: 1.25, sections: "6,5,5"}
  - {kernel: CacheWrite, target: sm_89, tokens: 5, queries: [false, true], rope: [none, neox], cache_dtype: [same, e4m3]}

  # Rows
  - {kernel: [LayerNorm, BatchedFusedResidualRmsNorm], hidden_size: [1001, 4096, 65536], dtype: [f32, bf16], strided: true}
  - {kernel: Softmax, dim: [33, 4096, 128256], dtype: [f32, f16]}
  - {kernel: BatchedArgMax, length: [33, 128256], dtype: [f32, bf16], index_dtype: s64}
  - {kernel: Sample, vocab_size: [1000, 128256], dtype: bf16, scalars: [top_k, "top_k,top_p"]}
  - {kernel: BatchedRope, head_dim: 64, neox: true, rotary_size: 32, magnitude: 1.25, sections: "6,5,5", interleave_sections: [false, true]}
  - {kernel: BatchedRope, head_dim: 64, neox: [false, true], factors: [false, true], dtype: bf16, strided: true}
  - {kernel: Elementwise, n: [1001, 4096], dtype: [f32, bf16], epilogue: [bias_gelu, layer_norm_statistics]}
  - {kernel: Sample, vocab_size: [1001, 248320], dtype: bf16, min_p: true, bitmask: true, counts_dtype: s32, targets: [sm_90a]}

  # Linear attention
  - {kernel: GatedDeltaRule, per_channel: [false, true], beta_dtype: [f32, none], targets: [sm_90a]}
  - {kernel: ChunkedGatedDeltaRule, per_channel: [false, true], tile_v: 128, targets: [sm_90a]}

  # Blackwell's own instructions, and the same block-scaled layers without them
  - kernel: Gemm
    target: sm_100a
    dtype: [bf16, e4m3]
    transpose_b: true
    config:
      - tcgen05,tile=128x128x64,cluster=1x2,stream_k
      - tcgen05,tile=128x256x64,stages=4,cluster=2x1,pair
      - tcgen05,tile=64x128x64,cluster=1x2,swap,pair
  - kernel: MixedGemm
    targets: [sm_120, sm_120a]
    layer:
      - weights=e2m1,activations=nvfp4,scales=e4m3,group=16,tensor_scale
      - weights=e2m1,activations=mxfp8,scales=e8m0,group=32
  - {kernel: Quantize, to: [mxfp8, mxfp4, nvfp4], dtype: bf16, targets: [sm_120]}

  # The targets that no row above has
  - {kernel: [QuantizedGemv, QuantizedGemm, MixedGemm, Gemm, DecodeAttention, RmsNorm], targets: [sm_86, sm_90, sm_100]}
