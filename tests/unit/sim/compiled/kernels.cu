// Ordinary CUDA C. To refresh kernels.ptx: nvcc -ptx -arch=sm_80 kernels.cu
#include <cuda_fp16.h>

__constant__ int weights[4] = {1, -2, 3, 5};
__device__ unsigned finished;

extern "C" __global__ void saxpy(float a, const float* __restrict__ x, float* y, int n) {
  for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < n; i += gridDim.x * blockDim.x) y[i] += a * x[i];
}

extern "C" __global__ void __launch_bounds__(256) transpose(const __half* x, __half* y, int rows, int columns) {
  __shared__ __half tile[16][17];
  int row = blockIdx.y * 16 + threadIdx.y, column = blockIdx.x * 16 + threadIdx.x;
  if (row < rows && column < columns) tile[threadIdx.y][threadIdx.x] = x[row * columns + column];
  __syncthreads();
  row = blockIdx.y * 16 + threadIdx.x, column = blockIdx.x * 16 + threadIdx.y;
  if (row < rows && column < columns) y[column * rows + row] = tile[threadIdx.x][threadIdx.y];
}

// The last block to finish adds up the blocks' sums.
extern "C" __global__ void total(const int* x, volatile int* partial, int* out, int n) {
  extern __shared__ int sums[];
  int i = blockIdx.x * blockDim.x + threadIdx.x, sum = i < n ? x[i] : 0;
  for (int step = 16; step; step /= 2) sum += __shfl_down_sync(~0u, sum, step);
  if (threadIdx.x % 32 == 0) sums[threadIdx.x / 32] = sum;
  __syncthreads();
  if (threadIdx.x) return;
  for (int warp = 1; warp < blockDim.x / 32; warp++) sum += sums[warp];
  partial[blockIdx.x] = sum;
  __threadfence();
  if (atomicInc(&finished, gridDim.x - 1) != gridDim.x - 1) return;
  sum = 0;
#pragma unroll 1
  for (int block = 0; block < gridDim.x; block++) sum += partial[block];
  *out = sum;
}

extern "C" __global__ void histogram(const unsigned char* x, unsigned* counts, int n) {
  __shared__ unsigned bins[16];
  if (threadIdx.x < 16) bins[threadIdx.x] = 0;
  __syncthreads();
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) atomicAdd(&bins[x[i] % 16], 1);
  if (__syncthreads_count(i < n) && threadIdx.x < 16) atomicAdd(&counts[threadIdx.x], bins[threadIdx.x]);
}

// An array in local memory, and loops whose lengths differ from lane to lane.
extern "C" __global__ void sort_rows(int* x, int length) {
  int row[8], *mine = x + threadIdx.x * length;
#pragma unroll 1
  for (int i = 0; i < length; i++) {
    int j = i, value = mine[i];
    for (; j && row[j - 1] > value; j--) row[j] = row[j - 1];
    row[j] = value;
  }
#pragma unroll 1
  for (int i = 0; i < length; i++) mine[i] = row[i] * weights[i % 4];
}

// One generic pointer that is shared for some lanes and global for others.
extern "C" __global__ void either(const short* x, long long* y) {
  __shared__ short negated[64];
  negated[threadIdx.x] = -x[threadIdx.x];
  __syncthreads();
  const volatile short* from = x[threadIdx.x] & 1 ? negated : x;
  y[threadIdx.x] = from[63 - threadIdx.x];
}

// Each block waits for the next one.
extern "C" __global__ void chain(volatile int* flags) {
  if (threadIdx.x == 0) {
    int after = 0;
    while (blockIdx.x + 1 < gridDim.x && !(after = flags[blockIdx.x + 1])) __nanosleep(20);
    flags[blockIdx.x] = after + 1;
  }
}

// Lanes of one warp take turns at a lock.
extern "C" __global__ void locked(int* lock, volatile int* sum) {
  while (atomicCAS(lock, 0, 1)) {}
  *sum += threadIdx.x;
  __threadfence();
  atomicExch(lock, 0);
}
