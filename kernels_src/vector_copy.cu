// Copies n 32-bit words. Both arrays must be 32-byte aligned. Launch any grid.
#include "common.cuh"

__device__ __forceinline__ void copy_eight(unsigned* to, const unsigned* from) {
#if __CUDA_ARCH__ >= 1000 && NVCC_RELEASE >= 1209
  unsigned w[8];
  asm volatile("ld.global.v8.b32 {%0, %1, %2, %3, %4, %5, %6, %7}, [%8];"
               : "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3]), "=r"(w[4]), "=r"(w[5]), "=r"(w[6]), "=r"(w[7])
               : "l"(from));
  asm volatile("st.global.v8.b32 [%0], {%1, %2, %3, %4, %5, %6, %7, %8};"
               :
               : "l"(to), "r"(w[0]), "r"(w[1]), "r"(w[2]), "r"(w[3]), "r"(w[4]), "r"(w[5]), "r"(w[6]), "r"(w[7])
               : "memory");
#else
  const uint4 low = reinterpret_cast<const uint4*>(from)[0];
  const uint4 high = reinterpret_cast<const uint4*>(from)[1];
  reinterpret_cast<uint4*>(to)[0] = low;
  reinterpret_cast<uint4*>(to)[1] = high;
#endif
}

extern "C" __global__ void vector_copy(unsigned* to, const unsigned* from, long long n) {
  const long long first = blockIdx.x * static_cast<long long>(blockDim.x) + threadIdx.x;
  const long long step = gridDim.x * static_cast<long long>(blockDim.x);
  for (long long i = first; i < n / 8; i += step) copy_eight(to + 8 * i, from + 8 * i);
  for (long long i = n / 8 * 8 + first; i < n; i += step) to[i] = from[i];
}
