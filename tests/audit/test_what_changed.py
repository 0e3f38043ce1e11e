import subprocess

import pytest
from binaries import gencodes, kernel, nvcc

from kbuild.cuda import occupancy


def holding(values, bound="__launch_bounds__(1024, 2)"):
    return f"""namespace n {{ __global__ void {bound} sum(float* p) {{
      float x[{values}];
      for (int i = 0; i < {values}; i++) x[i] = p[i * threadIdx.x];
      __syncthreads();
      for (int i = 0; i < {values}; i++) p[i] = x[i] * x[{values} - 1 - i];
    }} }}
    """


def compared(project, *arguments, status):
    return project.json("audit", "new", "--against=old", "--strict", *arguments, status=status)


@pytest.mark.parametrize("name", ["12.1", "12.8", "13.0"])
def test_a_new_spill_comes_first(name, project, release):
    toolkit, other = release(name, nvcc=True), "__global__ void a(int* p) { p[0] = p[1] %s; }"
    nvcc(project, toolkit, "old/k.cubin", holding(4) + other % "", "-arch=sm_90")
    nvcc(project, toolkit, "new/k.cubin", holding(64) + other % "/ p[2]", "-arch=sm_90")
    worst, harmless = compared(project, status=1)["kernel_changes"]
    assert (worst["name"], harmless["regressions"]) == ("n::sum(float*)", [])
    assert "spill" in worst["regressions"][0]
    assert worst["old"]["stack"] == 0 < worst["new"]["stack"]
    project.run("audit", "new", "--against=old")
    project.run("audit", "old", "--against=new", "--strict")


def test_fewer_resident_blocks_and_a_threshold(project, toolkit):
    nvcc(project, toolkit, "old/k.cubin", holding(4, ""), "-arch=sm_90")
    nvcc(project, toolkit, "new/k.cubin", holding(64, ""), "-arch=sm_90")
    (change,) = compared(project, status=0)["kernel_changes"]
    assert change["resident_blocks"]["old"] == 8 > change["resident_blocks"]["new"]
    project.write("pyproject.toml", "[tool.kbuild.audit.max-growth]\nregisters = 10\nshared = 0")
    assert compared(project, status=1)["kernel_changes"][0]["regressions"] == ["registers grew by more than 10%"]


def test_lost_and_gained_gpus(project, toolkit):
    nvcc(project, toolkit, "old/k.o", kernel("k"), *gencodes("sm_75", "sm_90"))
    nvcc(project, toolkit, "new/k.o", kernel("k"), *gencodes("sm_90", "sm_100a"))
    found = compared(project, status=1)
    assert [(change["compute_capability"], change["regression"]) for change in found["gpu_changes"]] == [
        ("7.5", True),
        ("10.0", False),
    ]
    assert found["kernel_changes"] == []


@pytest.mark.parametrize("name", ["12.8", "13.0", "13.5"])
def test_another_folder_and_other_targets_change_no_name(name, project, release):
    toolkit = release(name, nvcc=True)
    text = """#include <cub/util_namespace.cuh>
    namespace { __global__ void hidden() {} }
    static __global__ void own() {}
    CUB_NAMESPACE_BEGIN __global__ void theirs() {} CUB_NAMESPACE_END
    void f() { hidden<<<1, 1>>>(); own<<<1, 1>>>(); }"""
    nvcc(project, toolkit, "old/k.o", text, "-rdc=true", *gencodes("sm_90"))
    nvcc(project, toolkit, "new/k.o", text, "-rdc=true", *gencodes("sm_80", "sm_90"))
    assert [
        change["name"]
        for change in compared(project, status=0)["kernel_changes"]
        if not (change["old"] and change["new"])
    ] == []


def test_names_stay_text_in_markdown(project, toolkit):
    text = "template <class T> __global__ void k(T* p) { %s }\ntemplate __global__ void k(int*);"
    nvcc(project, toolkit, "old/k.cubin", text % "", "-arch=sm_90")
    nvcc(project, toolkit, "new/k.cubin", text % "*p /= p[1];", "-arch=sm_90")
    page = project.run("audit", "new", "--against=old", "--format=markdown").stdout
    assert "| k&#60;int&#62;(int&#42;) |" in page


def test_resident_blocks_are_the_toolkits(tmp_path, toolkit):
    """Its header knows how registers are handed out, and is told how many threads a multiprocessor has."""
    cases = [
        (gpu, r, t) for gpu in (75, 80, 86, 89, 90, 100, 120) for r in (8, 33, 72, 168, 255) for t in (32, 96, 256)
    ]
    calls = "".join(f"ask({gpu}, {registers}, {threads});" for gpu, registers, threads in cases)
    (tmp_path / "ask.cpp").write_text(f"""#include <cstdio>
    #include <cuda_occupancy.h>
    void ask(int gpu, int registers, int threads) {{
      cudaOccDeviceProp p; cudaOccFuncAttributes f; cudaOccDeviceState s; cudaOccResult r;
      p.computeMajor = gpu / 10, p.computeMinor = gpu % 10, p.warpSize = 32, p.numSms = 1;
      p.maxThreadsPerMultiprocessor = gpu == 75 ? 1024 : gpu == 86 || gpu == 89 || gpu == 120 ? 1536 : 2048;
      p.regsPerBlock = p.regsPerMultiprocessor = p.sharedMemPerBlock = p.sharedMemPerMultiprocessor = 65536;
      p.maxThreadsPerBlock = f.maxThreadsPerBlock = 1024, f.numRegs = registers;
      cudaOccMaxActiveBlocksPerMultiprocessor(&r, &p, &f, &s, threads, 0);
      printf("%d ", r.activeBlocksPerMultiprocessor);
    }}
    int main() {{ {calls} }}""")
    subprocess.run(["g++", *(f"-I{folder}" for folder in toolkit.include_dirs), "ask.cpp"], cwd=tmp_path, check=True)
    expected = list(map(int, subprocess.check_output([tmp_path / "a.out"]).split()))
    assert [occupancy.resident_blocks(*case) for case in cases] == expected
