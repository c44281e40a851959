// CUDA C with calls. To refresh calls.ptx: nvcc -ptx -arch=sm_80 calls.cu
#include <cassert>
#include <cooperative_groups.h>
#include <cstdio>

#define KERNEL extern "C" __global__ void
#define CALLED __device__ __noinline__

struct Span { int first, last; short step; };

CALLED int triple(int x) { return 3 * x; }
CALLED int collatz(int x) { return x & 1 ? triple(x) + 1 : x / 2; }
CALLED void bump(int* x) { *x += 1; }
CALLED Span widen(Span span, int by) { return {span.first - by, span.last + by, short(span.step * 2)}; }
CALLED int fibonacci(int n) { return n < 2 ? n : fibonacci(n - 1) + fibonacci(n - 2); }

// Nested calls in a loop whose length differs from lane to lane, and a pointer into the caller's frame.
KERNEL orbit(int* x) {
  int steps = 0;
  for (int value = x[threadIdx.x]; value != 1; value = collatz(value)) bump(&steps);
  x[threadIdx.x] = steps;
}

KERNEL spans(int* x) {
  Span span = widen({x[threadIdx.x], 100, 7}, threadIdx.x);
  x[threadIdx.x] = span.first * span.last + span.step;
}

KERNEL recurse(int* x) { x[threadIdx.x] = fibonacci(x[threadIdx.x]); }

__device__ int (*table[])(int) = {triple, collatz};
KERNEL dispatch(int* x) { x[threadIdx.x] = table[threadIdx.x % 2](x[threadIdx.x]); }

__device__ const char* names[] = {"even", "odd"};
KERNEL report(const float* x) {
  int t = threadIdx.x;
  printf("%d.%d is %-4s %6.2f %llx %c%%\n", blockIdx.x, t, names[t % 2], x[t], 1ull << 40, 'a' + t);
}

KERNEL insist(const int* x) { assert(x[threadIdx.x] >= 0); }

KERNEL borrow(int* x) {
  volatile int* mine = (int*)malloc(8);
  mine[x[threadIdx.x]] = threadIdx.x;
  x[threadIdx.x] = mine[x[threadIdx.x]];
  free((void*)mine);
}

KERNEL rotate(int* x, int* y) {
  x[blockIdx.x] = blockIdx.x;
  cooperative_groups::this_grid().sync();
  y[blockIdx.x] = x[(blockIdx.x + 1) % gridDim.x];
}

// The simulator has no textures, and that must not stop the other entries.
KERNEL sample(cudaTextureObject_t texture, float* y) { *y = tex2D<float>(texture, 0.5f, 0.5f); }
