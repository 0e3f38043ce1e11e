"""What came down the ladder runs, and gives the right numbers."""

import pytest
from conftest import has_hopper

pytestmark = pytest.mark.skipif(not has_hopper(), reason="no GPU")

# Its loop makes it heavy enough for a run of the front end.
KERNEL = """#include "shared.h"
extern "C" __global__ void k(float* p) {
  float x = p[0];
  #pragma unroll
  for (int i = 0; i < 420; i++) x = sinf(x + i);
  p[0] = x;
  p[1] = scaled(p[1]);
}
"""
HEADER = "static __device__ float scaled(float x) { return x * 3; }\n"
CALLER = """#include <cstdio>
#include <thrust/device_vector.h>
#include <thrust/sequence.h>
#include "shared.h"
__device__ int twice(int x);
namespace { __device__ int offset = 1; __global__ void k(int* p) { p[threadIdx.x] = twice(p[threadIdx.x]) + offset; } }
int main() {
  thrust::device_vector<int> v(100);
  thrust::sequence(v.begin(), v.end());
  k<<<1, 100>>>(v.data().get());
  printf("%d\\n", thrust::reduce(v.begin(), v.end()) + ON_THE_HOST);
}
"""


def test_a_cubin_of_each_rung_runs(project, toolkit):
    import cupy

    project.write("k.cu", KERNEL)
    project.manifest({"targets": ["sm_90"]})
    results = []
    for header, rung, factor in (
        (HEADER, None, 3),
        (HEADER, "files", 3),
        (f"// a comment\n{HEADER}", "tokens", 3),
        (f"int declared();\n{HEADER}", "device-code", 3),
        (HEADER.replace("return x * 3;", "return x * 1 * 3;"), "ptx", 3),
        (HEADER.replace("3", "5"), None, 5),
    ):
        project.write("shared.h", header)
        (entry,) = project.json("compile", "--engine=nvcc", status=0)["entries"]
        numbers = cupy.array([0.5, 7], "f4")
        cupy.RawModule(path=str(project.root / entry["outputs"][0])).get_function("k")((1,), (1,), (numbers,))
        assert (entry.get("rung"), numbers[1]) == (rung, 7 * factor)
        results.append(float(numbers[0]))
    assert len(set(results)) == 1


def test_a_program_of_cached_objects_runs(project, toolkit):
    project.write("caller.cu", CALLER)
    project.write("callee.cu", '#include "shared.h"\n__device__ int twice(int x) { return 2 * x; }')
    launcher = ["kbuild-nvcc", toolkit.nvcc, "-arch=sm_90"]
    for added in (0, 0, 7):
        project.write("shared.h", f"#define ON_THE_HOST {added}\n")
        for name in ("caller", "callee"):
            project.run("-dc", f"{name}.cu", command=launcher)
        project.run("caller.o", "callee.o", *(f"-L{folder}" for folder in toolkit.library_dirs), command=launcher)
        assert int(project.run(command=[project.root / "a.out"]).stdout) == 100 * 100 + added
    counts = project.json("cache", "stats")
    assert (counts["misses"], counts["hits"]["files"], sum(counts["hits"].values())) == (3, 2, 3)


PART = """#include <cuda/std/utility>
namespace {{
__device__ int factor = {factor};
__global__ void scale(int* p) {{ *p *= factor; }}
}}
{shared}
void run_{name}(int* p) {{ scale<<<1, 1>>>(p); }}
"""
MAIN = """#include <cstdio>
namespace { __device__ int factor = 7; }
__device__ int shared_function(int);
namespace { __global__ void scale(int* p) { *p = CALL(*p) * factor; } }
void run_a(int*);
void run_b(int*);
int main() {
  int* p;
  int value = 1;
  cudaMalloc(&p, sizeof value);
  cudaMemcpy(p, &value, sizeof value, cudaMemcpyHostToDevice);
  run_a(p);
  run_b(p);
  scale<<<1, 1>>>(p);
  int status = cudaMemcpy(&value, p, sizeof value, cudaMemcpyDeviceToHost);
  printf("%d %d", value, status | cudaGetLastError());
}
"""


@pytest.mark.parametrize("has_base_dir", [False, True])
@pytest.mark.parametrize("flags", [["-rdc=true"], ["-rdc=true", "-lineinfo"], ["-rdc=false"]])
def test_objects_from_another_checkout_link_and_run(project, toolkit, flags, has_base_dir):
    """Two sources have the same name and the same anonymous names, and one object is compiled afresh."""
    is_relocatable = "-rdc=true" in flags
    flags = ["-arch=sm_90", *flags, "-DCALL=shared_function" if is_relocatable else "-DCALL=1+"]
    settings = {"KBUILD_BASE_DIR": project.root} if has_base_dir else {}
    for checkout, factor in (("one", 5), ("another", 11)):
        shared = "__device__ int shared_function(int x) { return x + 1; }"
        sources = [
            project.write(f"{checkout}/a/k.cu", PART.format(name="a", factor=3, shared=shared)),
            project.write(f"{checkout}/b/k.cu", PART.format(name="b", factor=factor, shared="")),
            project.write(f"{checkout}/main.cu", MAIN),
        ]
        log = project.write(f"{checkout}.log", "")
        in_checkout = ["env", "-C", project.root / checkout]
        for index, source in enumerate(sources):
            words = [toolkit.nvcc, *flags, "-c", source, "-o", f"{index}.o"]
            project.run("kbuild-nvcc", *words, command=in_checkout, KBUILD_LOG=log, **settings)
        libraries = [f"-L{folder}" for folder in toolkit.library_dirs]
        project.run(toolkit.nvcc, *flags, *libraries, "0.o", "1.o", "2.o", "-o", "app", command=in_checkout)
        expected = (3 * factor + 1) * 7 if is_relocatable else 1 + 3 * factor * 7
        assert project.run("./app", command=in_checkout).stdout == f"{expected} 0"
    assert log.read_text().count("cicc: ran") == 1
