// y *= factor, with ITEMS elements for each thread. BIAS is added to each.
template <class T, int ITEMS>
__global__ void scale(T* y, float factor, int n) {
  const int first = (blockIdx.x * blockDim.x + threadIdx.x) * ITEMS;
  for (int i = first; i < first + ITEMS && i < n; ++i) y[i] = y[i] * factor + BIAS;
}
