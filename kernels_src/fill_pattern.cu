// Test data: word i becomes a hash of i and the seed, so that a misplaced copy shows. Launch any grid.
extern "C" __global__ void fill_pattern(unsigned* words, long long n, unsigned seed) {
  const long long step = gridDim.x * static_cast<long long>(blockDim.x);
  for (long long i = blockIdx.x * static_cast<long long>(blockDim.x) + threadIdx.x; i < n; i += step) {
    words[i] = (static_cast<unsigned>(i) + seed) * 2654435761u;
  }
}
