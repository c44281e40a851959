# ptxgen emit --spec kernels.yaml -o build --header
kernels:
  - {kernel: Q4KGemv, id: gemv, k: 1024, n: 96, targets: [sm_80]}
  - kernel: Gemm
    id: gemm
    m: 4096
    n: 256
    k: 128
    dtype: bf16
    out_dtype: f32
    config: wgmma,tile=128x128x64,stages=4,cluster=2x1
    targets: [sm_90a]
