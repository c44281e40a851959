// CUB's sum over the first 77 threads. To refresh cub_sum.ptx: nvcc -ptx -arch=sm_80 cub_sum.cu
#include <cub/block/block_reduce.cuh>
extern "C" __global__ void partial_sum(const int* x, int* y) {
  using Reduce = cub::BlockReduce<int, 128>;
  __shared__ Reduce::TempStorage storage;
  int v;
  if (threadIdx.x < 77) v = x[threadIdx.x];
  int sum = Reduce(storage).Sum(v, 77);
  if (threadIdx.x == 0) *y = sum;
}
