#ifndef __CUDA_ARCH__
#if CUDART_VERSION == 13020
int a = nope;
#endif
#endif
__global__ void k(int* p) { *p = 1; }
