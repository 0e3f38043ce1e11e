"""Checks the verdicts on built-in functions whose number of arguments changed against the real compilers."""

import subprocess

import pytest

LOAD = "__nv_atomic_load_n(p, __NV_ATOMIC_ACQUIRE)"


@pytest.mark.parametrize(
    "text",
    [
        f"__global__ void k(unsigned* p) {{ p[1] = {LOAD}; }}",
        "__global__ void k(unsigned* p) { p[1] = __nv_atomic_load_n(p, __NV_ATOMIC_ACQUIRE, __NV_THREAD_SCOPE_DEVICE); }",
        "#define RELAXED(f, ...) f(__VA_ARGS__, __NV_ATOMIC_RELAXED)\n__global__ void k(int* p) { RELAXED(__nv_atomic_add, p, 1); }",
        f"template <class T> __device__ T unused(T* p) {{ return {LOAD}; }}\n__global__ void k() {{}}",
        f"template <class T> __device__ T get(T* p) {{ return {LOAD}; }}\n__global__ void k(int* p) {{ p[1] = get(p); }}",
        f"__global__ void k(unsigned* p) {{\n#if CUDART_VERSION >= 12090\np[1] = {LOAD};\n#endif\n}}",
    ],
)
def test_check_agrees_with_nvcc(text, project, release):
    project.write("k.cu", text)
    project.manifest()
    (entry,) = project.json("check", status=None)["entries"]
    for name in ("12.8", "12.9"):
        command = [release(name, nvcc=True).nvcc, "-arch=sm_100a", "-ptx", "k.cu"]
        builds = subprocess.run(command, cwd=project.root, capture_output=True).returncode == 0
        assert (name in entry["builds_on"], entry["certain"]) == (builds, True)
