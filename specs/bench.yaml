# The cases that decide a model's speed: `ptxgen bench --spec bench`.
version: 1
targets: [native]
kernels:
  # GEMV
  - {kernel: [Q4KGemv, Q6KGemv], k: 4096, n: [4096, 14336, 128256], constant_weights: true}
  - {kernel: [Q4KGemv, Q6KGemv], k: 14336, n: 4096, constant_weights: true}

  # Row kernels

  # Attention

  # GEMM
