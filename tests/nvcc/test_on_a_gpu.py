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
    assert (counts["misses"], counts["hits"]["files"], sum(counts["hits"].values())) == (2, 2, 4)
