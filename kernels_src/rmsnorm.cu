// out = x / sqrt(mean(x^2) + epsilon) * weight, along each row.
// Launch one block for each row, with a multiple of 32 threads.
#include <cuda_fp16.h>

__device__ __forceinline__ float warp_sum(float value) {
  for (int distance = 16; distance > 0; distance /= 2) value += __shfl_xor_sync(~0u, value, distance);
  return value;
}

extern "C" __global__ void rmsnorm(__half* out, const __half* x, const __half* weight, int columns, float epsilon) {
  __shared__ float of_warp[32];
  const long long row = blockIdx.x * static_cast<long long>(columns);
  const int lane = threadIdx.x % 32;

  float squares = 0.0f;
  for (int i = threadIdx.x; i < columns; i += blockDim.x) {
    const float value = __half2float(x[row + i]);
    squares += value * value;
  }
  squares = warp_sum(squares);
  if (lane == 0) of_warp[threadIdx.x / 32] = squares;
  __syncthreads();

  const float total = warp_sum(lane < blockDim.x / 32 ? of_warp[lane] : 0.0f);
  const float scale = rsqrtf(total / columns + epsilon);
  for (int i = threadIdx.x; i < columns; i += blockDim.x) {
    out[row + i] = __float2half(__half2float(x[row + i]) * scale * __half2float(weight[i]));
  }
}
