#include <lib/lib.h>
__global__ void k(int* p) { *p = 1; }
