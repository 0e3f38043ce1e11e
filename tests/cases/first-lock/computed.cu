#define NAME <user.h>
#include NAME
__global__ void k(int* p) { *p = 1; }
