template <class T> __global__ void fill(T* p);
void run() { fill<int><<<1, 1>>>(nullptr); }
