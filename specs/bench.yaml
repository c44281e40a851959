# The cases that decide a model's speed: `ptxgen bench --spec bench`.
version: 1
targets: [native]
kernels:
  # GEMV
  - {kernel: [Q4KGemv, Q6KGemv], k: 4096, n: [4096, 14336, 128256], constant_weights: true}
  - {kernel: [Q4KGemv, Q6KGemv], k: 14336, n: 4096, constant_weights: true}

  # Row kernels
  - {kernel: BatchedVectorizedRmsNorm, hidden_size: 4096, batch_size: [1, 16384], dtype: bf16}
  - {kernel: Softmax, dim: 4096, batch_size: 16384, dtype: bf16}
  - {kernel: Softmax, dim: 128256, batch_size: 512, dtype: bf16}
  - {kernel: BatchedArgMax, length: 128256, dtype: bf16}
  - {kernel: Sample, vocab_size: 128256}
  - {kernel: BatchedSwiglu, n: 14336, batch_size: 4096, dtype: bf16}
  - {kernel: BatchedRope, num_heads: 32, head_dim: 128, batch_size: 4096, dtype: bf16}

  # Attention
  - {kernel: FlashAttention, seq_len: [2048, 8192], causal: true, dtype: bf16}
  - {kernel: DecodeAttention, max_seq_len: [1024, 8192, 32768], dtype: bf16}

  # GEMM
  - {kernel: Gemm, m: [16, 128, 4096], n: 14336, k: 4096, dtype: bf16, transpose_b: true}
  - {kernel: Gemm, m: 4096, n: 4096, k: 4096, dtype: [bf16, e4m3], transpose_b: true}
  - {kernel: GemmOptimized, m: 4096, n: 4096, k: 4096}
  - {kernel: QuantizedGemm, m: [64, 512], n: 14336, k: 4096, format: q4_k}
  - {kernel: MixedGemm, m: [1, 16, 512], layer: "n=14336,k=4096,group=128"}
