#include "store.cuh"

__global__ void fill(unsigned* out, unsigned word) { store_eight(out + 8 * threadIdx.x, word); }
