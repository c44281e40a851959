// The warp matrix functions. To refresh wmma.ptx: nvcc -ptx -arch=sm_80 wmma.cu
#include <cuda_bf16.h>
#include <mma.h>
using namespace nvcuda::wmma;

// c = 2 (a b + c), where the rows or columns of every matrix lie 32 elements apart.
#define PRODUCT(name, m, n, k, Element, Stored, Acc, A, B, C)                 \
  extern "C" __global__ void name(const Stored* a, const Stored* b, Acc* c) { \
    fragment<matrix_a, m, n, k, Element, A##_major> left;                     \
    fragment<matrix_b, m, n, k, Element, B##_major> right;                    \
    fragment<accumulator, m, n, k, Acc> acc;                                  \
    load_matrix_sync(left, a, 32);                                            \
    load_matrix_sync(right, b, 32);                                           \
    load_matrix_sync(acc, c, 32, mem_##C##_major);                            \
    mma_sync(acc, left, right, acc);                                          \
    for (Acc& each : acc.x) each += each;                                     \
    store_matrix_sync(c, acc, 32, mem_##C##_major);                           \
  }

PRODUCT(f16_f32, 16, 16, 16, half, half, float, row, col, row)
PRODUCT(f16_f16, 8, 32, 16, half, half, half, col, row, col)
PRODUCT(bf16_f32, 32, 8, 16, __nv_bfloat16, __nv_bfloat16, float, row, row, col)
PRODUCT(tf32_f32, 16, 16, 8, precision::tf32, float, float, col, col, row)
PRODUCT(s8_s32, 8, 32, 16, signed char, signed char, int, col, row, row)
PRODUCT(f64_f64, 8, 8, 4, double, double, double, row, col, row)
