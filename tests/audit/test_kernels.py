"""Kernels that are absent from the image that a GPU gets, or are stubs there."""

import pytest
from binaries import gencodes, nvcc, verdicts

STUBS = {
    "empty": "",
    "traps": "__trap();",
    "asserts": "assert(false);",
    "prints": 'if (!threadIdx.x) printf("built for %d", __CUDA_ARCH__);',
    "helped": "refuse();",
}
REAL = {"stores": "*p = 1;", "adds": "atomicAdd(p, 1);", "calls": "set(p);", "allocates": "free(p);"}
HELPERS = """#include <cassert>
#include <cstdio>
static __device__ __noinline__ void set(int* p) { *p = 7; }
static __device__ __noinline__ void refuse() { printf("no"); __trap(); }
"""


def guarded(name, before_hopper):
    body = f"#if __CUDA_ARCH__ >= 900\n*p = 2;\n#elif defined(__CUDA_ARCH__)\n{before_hopper}\n#endif"
    return f'extern "C" __global__ void {name}(int* p) {{\n{body}\n}}\n'


def lacking(verdict):
    return {name: gap["cause"] for gap in verdict["lacking"] for name in gap["kernels"]}


@pytest.mark.parametrize(
    ("name", "code", "gpu"),
    [("12.1", "sm_60", "6.0"), ("12.8", "sm_70", "7.0"), ("13.5", "sm_80", "8.0"), ("13.5", "compute_80", "8.0")],
)
def test_stubs_and_absent_kernels_are_named(name, code, gpu, project, release):
    text = HELPERS + "".join(map(guarded, STUBS | REAL, (STUBS | REAL).values()))
    text += (
        'extern "C" __global__ void idle() {}\n#if __CUDA_ARCH__ >= 900\nextern "C" __global__ void late() {}\n#endif'
    )
    nvcc(project, release(name, nvcc=True), "k.fatbin", text, *gencodes(code, "sm_90"))
    found = verdicts(project, "k.fatbin", "--gpu", gpu, "--gpu=H100", status=1)
    assert (found[gpu]["status"], found["9.0"]["status"]) == ("partial", "native")
    assert lacking(found[gpu]) == {"late": "absent", **dict.fromkeys(STUBS, "stub")}


def instances(count):
    text = "template <int N> __global__ void tile(int* p) {\n#if __CUDA_ARCH__ >= 900\n*p = N;\n#endif\n}\n"
    return (
        text + "".join(f"template __global__ void tile<{n}>(int*);\n" for n in range(count)) + guarded("k", "*p = 1;")
    )


def test_todays_stubs_can_be_accepted_and_new_ones_still_fail(project, toolkit):
    project.write("pyproject.toml", original := '# mine\n[project]\nname = "k"  # as it was\n')
    nvcc(project, toolkit, "k.fatbin", instances(30), *gencodes("sm_80", "sm_90"))
    said = project.run("audit", "k.fatbin", "--gpu=A100", status=1).stdout
    assert (said.count("tile"), "tile (30 kernels): a stub on 8.0" in said) == (1, True)
    project.run("audit", "k.fatbin", "--write-accept")
    written = project.read("pyproject.toml")
    assert written.startswith(original.encode())
    project.run("audit", "k.fatbin", "--gpu=A100", "--gpu=L4", "--write-accept")
    assert project.read("pyproject.toml") == written
    for text in (instances(31), instances(30) + guarded("other", "")):
        nvcc(project, toolkit, "k.fatbin", text, *gencodes("sm_80", "sm_90"))
        project.run("audit", "k.fatbin", "--gpu=A100", status=1)
    project.run("audit", "k.fatbin", "--gpu=A100", "--accept=other")


def test_a_glob_accepts_a_stub_and_not_its_neighbours(project, toolkit):
    nvcc(project, toolkit, "k.fatbin", guarded("a", "") + guarded("b", ""), *gencodes("sm_80", "sm_90"))
    assert lacking(verdicts(project, "k.fatbin", "--gpu=A100", "--accept=a", status=1)["8.0"]) == {"b": "stub"}


def test_a_new_stub_is_a_regression_and_an_old_one_is_not(project, toolkit):
    nvcc(project, toolkit, "old/k.fatbin", instances(2), *gencodes("sm_80", "sm_90"))
    nvcc(project, toolkit, "new/k.fatbin", instances(3), *gencodes("sm_80", "sm_90"))
    project.run("audit", "old", "--against=new", "--strict")
    changes = project.json("audit", "new", "--against=old", "--strict", status=1)["gpu_changes"]
    assert changes[0]["lost_kernels"] == ["tile<2>(int*)"]


def test_files_for_two_targets_may_hold_other_kernels_entirely(project, toolkit):
    for target in ("sm_80", "sm_90"):
        nvcc(project, toolkit, f"out/k_{target}.cubin", guarded(f"k{target[3:]}", "*p = 1;"), f"-arch={target}")
    project.run("audit", "out", "--gpu=A100", "--gpu=H100")


def test_calls_are_followed_through_a_device_link_and_not_through_a_pointer(project, toolkit):
    text = HELPERS.replace("static", "") + "__device__ void (*chosen)(int*) = set;\n"
    text += guarded("helped", "refuse();") + guarded("calls", "set(p);") + guarded("points", 'printf("a"); chosen(p);')
    nvcc(project, toolkit, "k.so", text, "-rdc=true", *gencodes("sm_80", "sm_90"))
    assert lacking(verdicts(project, "k.so", "--gpu=A100", status=1)["8.0"]) == {"helped": "stub"}
