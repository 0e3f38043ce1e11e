import pytest
from samples import PLAIN, kernel, spelled


@pytest.mark.parametrize(
    ("source", "flags", "expected"),
    [
        (kernel("", "__device__ void visible(unsigned* p) { wide(p); }"), ["-rdc=true"], "12.9-"),
        (kernel("", "static __device__ void hidden(unsigned* p) { wide(p); }"), ["-rdc=true"], "12.8-"),
        (kernel("if (0) wide(p);"), ["-G"], "12.9-"),
        (kernel("#ifdef A\nWIDE\n#endif"), ["-D", "A"], "12.9-"),
        (kernel("#ifdef A\nWIDE\n#endif"), ["-UA", "-DA"], "12.8-"),
        (kernel("#if B == 2\nWIDE\n#endif"), ["-DA,B=2"], "12.9-"),
        (kernel("#ifdef A\nWIDE\n#endif"), ["-Xcompiler=-fPIC,-DA"], "12.9-"),
        (PLAIN, ["-include", "cuda/mdspan"], "13.0-"),
        (PLAIN, ["-std=c++23"], "13.3-"),
        (PLAIN, ["-Xptxas", "-Ofc=mid"], "12.9-"),
        (PLAIN, ["-Xptxas", "--enable-func-clone-sc"], "13.2-"),
        (PLAIN, ["--no-such-flag"], "12.8-?"),
        ("static_assert(CUDART_VERSION >= 13010);" + PLAIN, [], "13.1-"),
        ("constexpr int kMajor = __CUDACC_VER_MAJOR__;\nstatic_assert(kMajor < 13);" + PLAIN, [], "12.8-12.9"),
        ("#include <cuda.h>\n#if CUDA_VERSION == 13000\n#error broken\n#endif\n" + PLAIN, [], "12.8-12.9,13.1-"),
        (kernel("if constexpr (CUDART_VERSION >= 12090) wide(p);"), [], "12.8-"),
        ("int rate() { cudaDeviceProp found; return found.clockRate; }", [], "12.8-12.9"),
        ("struct Own { int clockRate; };\nint rate() { Own found; return found.clockRate; }", [], "12.8-"),
        ("void go() { cudaLaunchConfig_t config; cudaStream_t stream = 0; config.stream = stream; }", [], "12.8-"),
        ("namespace own { struct double4_32a {}; double4_32a x; }", [], "12.8-"),
        ("struct double4_32a {};", [], "12.8-12.9"),
        ("#include <cub/cub.cuh>\nnamespace c = cub;\nc::Sum sum;", [], "12.8-12.9"),
        (kernel('asm volatile("frobnicate.b32 %0;" :: "r"(n));'), [], "12.8-?"),
        (kernel("if constexpr (std::is_trivial_v<dim3>) wide(p);"), [], "12.8-?"),
        (kernel("unseen(p);", '#include "absent.h"'), [], "12.8-?"),
        (kernel("#if ABSENT\nWIDE\n#endif", '#include "absent.h"'), [], "12.8-?"),
        (kernel("*p = 1;", '#include "absent.h"'), [], "12.8-?"),
        ("#include <tvm/ffi/function.h>\n__global__ void k();\nvoid run() { unseen(); }", [], "12.8-"),
    ],
)
def test_flags_names_and_doubts(source, flags, expected, assess):
    assert spelled(assess(source, flags=flags)) == expected


@pytest.mark.parametrize(
    ("body", "arch", "expected"),
    [
        ("*p = __reduce_add_sync(~0u, 1u);", "sm_75", ""),
        ("*p = __reduce_add_sync(~0u, 1u);", "sm_80", "11.8-"),
        ("atomicAdd(f, 1.0f);", "sm_80", "11.8-"),
        ("atomicAdd(reinterpret_cast<float4*>(f), make_float4(1, 2, 3, 4));", "sm_80", ""),
        ("atomicAdd(reinterpret_cast<float4*>(f), make_float4(1, 2, 3, 4));", "sm_100a", "12.8-"),
        ("cudaGridDependencySynchronize();", "sm_80", ""),
        ('asm("mov.u32 %0, %%clusterid.x;" : "=r"(*p));', "sm_80", ""),
    ],
)
def test_what_only_some_targets_have(body, arch, expected, assess):
    assert spelled(assess(kernel(body), arch)) == expected


def test_a_release_with_no_nvcc_lacks_a_flag_if_a_source_says_so(assess):
    result = assess(PLAIN, "sm_80", ["-std=c++20"]).result
    assert (str(result.floor), result.certain) == ("12.0", True)


@pytest.mark.parametrize(
    ("code", "advice"),
    [
        ("cudaMemPrefetchAsync(p, 1, 0);", "it then takes (void*, size_t, cudaMemLocation, unsigned int)"),
        ("cudaDeviceProp q; int x = q.clockRate;", "use cudaDeviceGetAttribute with cudaDevAttrClockRate"),
        ("cudaDeviceProp q; int x = q.deviceOverlap;", "was removed after CUDA 12.9"),
        ("cub::Max most;", "was removed after CUDA 12.9; use cuda::maximum"),
        ("cub::Division by;", "is only in CUDA 12.0 to 12.9; after that, use cuda::std::divides"),
    ],
)
def test_it_says_what_replaces_a_name(assess, code, advice):
    (diagnostic,) = assess(f"#include <cub/cub.cuh>\nvoid f(void* p) {{ {code} }}", "sm_80").diagnostics
    assert diagnostic.message.endswith(advice)
