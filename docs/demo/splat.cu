__device__ void store_eight(unsigned* to, unsigned word) {
  asm volatile("st.global.v8.b32 [%0], {%1,%1,%1,%1,%1,%1,%1,%1};" ::"l"(to), "r"(word));
}

extern "C" __global__ void splat(unsigned* to, unsigned word) {
  store_eight(to + 8 * threadIdx.x, word);
}
