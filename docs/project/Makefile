NVCC = nvcc
NVCCFLAGS = -O3 -std=c++17 -Icsrc -gencode arch=compute_100a,code=sm_100a -gencode arch=compute_120a,code=sm_120a

libops.a: fill.o scale.o
	ar rcs $@ $^

%.o: csrc/%.cu
	$(NVCC) $(NVCCFLAGS) -c $< -o $@
