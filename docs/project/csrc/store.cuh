#pragma once

__device__ inline void store_eight(unsigned* to, unsigned word) {
  asm volatile("st.global.v4.b32 [%0], {%1,%1,%1,%1};" ::"l"(to), "r"(word));
  asm volatile("st.global.v4.b32 [%0+16], {%1,%1,%1,%1};" ::"l"(to), "r"(word));
}
