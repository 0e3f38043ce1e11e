// Sums each tile of 2,048 floats, which the tensor memory accelerator brings into shared memory.
// x must be 16-byte aligned. Launch one block of 256 threads for each tile, with sums zeroed.
#include "common.cuh"

constexpr int kTile = 2048;

__device__ __forceinline__ void start_load(unsigned to, const float* from, unsigned bytes, unsigned barrier) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
               :
               : "r"(to), "l"(from), "r"(bytes), "r"(barrier)
               : "memory");
}

__device__ __forceinline__ bool has_arrived(unsigned barrier) {
  unsigned done;
  asm volatile(
      "{\n"
      "  .reg .pred ready;\n"
      "  mbarrier.try_wait.parity.shared::cta.b64 ready, [%1], 0;\n"
      "  selp.b32 %0, 1, 0, ready;\n"
      "}"
      : "=r"(done)
      : "r"(barrier)
      : "memory");
  return done;
}

extern "C" __global__ void tma_tile_sum(float* sums, const float* x, long long n) {
  __shared__ alignas(16) float tile[kTile];
  __shared__ alignas(8) unsigned long long arrival;
  const long long start = blockIdx.x * static_cast<long long>(kTile);
  const int count = n - start < kTile ? static_cast<int>(n - start) : kTile;
  // A bulk copy moves multiples of 16 bytes, so up to three floats are read directly.
  const int copied = count / 4 * 4;
  const unsigned barrier = shared_address(&arrival);

  if (threadIdx.x == 0 && copied > 0) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(barrier) : "memory");
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    start_load(shared_address(tile), x + start, copied * sizeof(float), barrier);
  }
  __syncthreads();
  while (copied > 0 && !has_arrived(barrier)) {
  }

  float sum = 0.0f;
  for (int i = threadIdx.x; i < count; i += blockDim.x) sum += i < copied ? tile[i] : x[start + i];
  for (int distance = 16; distance > 0; distance /= 2) sum += __shfl_xor_sync(~0u, sum, distance);
  if (threadIdx.x % 32 == 0) atomicAdd(sums + blockIdx.x, sum);
}
