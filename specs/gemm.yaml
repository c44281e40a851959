# The matrix products of Llama-3-8B, with weights stored as [n, k]: `ptxgen tune --spec gemm`.
version: 1
targets: [native]
kernels:
  - {kernel: Gemm, m: [16, 64, 128, 512, 2048], n: [4096, 6144, 28672], k: 4096, dtype: bf16, transpose_b: true}
  - {kernel: Gemm, m: [16, 64, 128, 512, 2048], n: 4096, k: 14336, dtype: bf16, transpose_b: true}
