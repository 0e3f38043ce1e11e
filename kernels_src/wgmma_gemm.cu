// c[m][n] = a[m][k] * transpose(b[n][k]), with half inputs and float results, on Hopper's warp-group MMA.
// Launch a grid of (ceil(m / 64), ceil(n / 16)) blocks of 128 threads. Any m, n and k will do.
#include <cuda_fp16.h>

#include "common.cuh"

constexpr int kRows = 64, kColumns = 16, kDepth = 16;

// Without swizzling, wgmma reads core matrices of 8 rows by 8 halves, each 128 contiguous bytes.
__device__ __forceinline__ void load_tile(__half* tile, const __half* matrix, int rows, int first, int limit,
                                          int depth, int k) {
  for (int i = threadIdx.x; i < rows * kDepth; i += blockDim.x) {
    const int row = i / kDepth, column = i % kDepth;
    const bool inside = first + row < limit && depth + column < k;
    tile[row / 8 * 128 + column / 8 * 64 + row % 8 * 8 + column % 8] =
        inside ? matrix[(first + row) * static_cast<long long>(k) + depth + column] : __float2half(0.0f);
  }
}

// In units of 16 bytes: the address, then the steps to the next core matrix along k and along the rows.
__device__ __forceinline__ unsigned long long descriptor(const __half* tile) {
  return (shared_address(tile) & 0x3FFFF) >> 4 | 8ull << 16 | 16ull << 32;
}

extern "C" __global__ void __launch_bounds__(128)
    wgmma_gemm(float* c, const __half* a, const __half* b, int m, int n, int k) {
  __shared__ alignas(128) __half a_tile[kRows * kDepth];
  __shared__ alignas(128) __half b_tile[kColumns * kDepth];
  float d[8] = {};

  for (int depth = 0; depth < k; depth += kDepth) {
    load_tile(a_tile, a, kRows, blockIdx.x * kRows, m, depth, k);
    load_tile(b_tile, b, kColumns, blockIdx.y * kColumns, n, depth, k);
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    __syncthreads();
    asm volatile(
        "wgmma.fence.sync.aligned;\n"
        "wgmma.mma_async.sync.aligned.m64n16k16.f32.f16.f16 {%0, %1, %2, %3, %4, %5, %6, %7}, %8, %9, 1, 1, 1, 0, 0;\n"
        "wgmma.commit_group.sync.aligned;\n"
        "wgmma.wait_group.sync.aligned 0;"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]), "+f"(d[4]), "+f"(d[5]), "+f"(d[6]), "+f"(d[7])
        : "l"(descriptor(a_tile)), "l"(descriptor(b_tile))
        : "memory");
    __syncthreads();
  }

  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  for (int i = 0; i < 8; ++i) {
    const int row = blockIdx.x * kRows + warp * 16 + lane / 4 + i / 2 % 2 * 8;
    const int column = blockIdx.y * kColumns + i / 4 * 8 + lane % 4 * 2 + i % 2;
    if (row < m && column < n) c[row * static_cast<long long>(n) + column] = d[i];
  }
}
