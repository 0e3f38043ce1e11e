import pytest
from samples import WIDE, kernel

WGMMA = 'asm volatile("wgmma.fence.sync.aligned;");'
MAJOR, MINOR = "__CUDACC_VER_MAJOR__", "__CUDACC_VER_MINOR__"


@pytest.mark.parametrize(
    ("condition", "body", "arch", "expected"),
    [
        (f"{MAJOR} >= 12 && {MINOR} >= 3", "*p = 1;", "sm_90a", ["guard-major-minor"]),
        (f"{MAJOR} < 12 || {MINOR} < 3", "*p = 1;", "sm_90a", ["guard-major-minor"]),
        (f"{MAJOR} > 12 || ({MAJOR} == 12 && {MINOR} >= 3)", "*p = 1;", "sm_90a", []),
        (f"{MAJOR} > 12 || ({MAJOR} >= 12 && {MINOR} >= 3)", "*p = 1;", "sm_90a", []),
        (f"{MAJOR} > 12\n#elif {MAJOR} >= 12 && {MINOR} >= 3", "*p = 1;", "sm_90a", []),
        (f"{MAJOR} * 10 + {MINOR} >= 123", "*p = 1;", "sm_90a", []),
        ("CUDA_VERSION >= 12090", WIDE, "sm_100a", ["guard-undefined-macro"]),
        ("CUDART_VERSION >= 12090", WIDE, "sm_100a", []),
        ("CUDART_VERSION >= 12400", "*p = 1;", "sm_90a", ["guard-impossible-version"]),
        ("defined(A) || (1204 > CUDART_VERSION)", "*p = 1;", "sm_90a", ["guard-impossible-version"]),
        ("CUDART_VERSION > 0 && CUDART_VERSION <= 12999", "*p = 1;", "sm_90a", []),
        ("CUDART_VERSION / 10 >= 1204", "*p = 1;", "sm_90a", []),
        ("__CUDA_ARCH__ >= 80", "*p = 1;", "sm_90a", ["guard-impossible-version"]),
        ("CUBLAS_VERSION >= 120400", "*p = 1;", "sm_90a", ["guard-undefined-macro"]),
        ("defined(__CUDA_ARCH_FEAT_SM100_ALL)", "*p = 1;", "sm_103a", ["guard-empties-kernel"]),
        ("defined(__CUDA_ARCH_FEAT_SM100_ALL)", "*p = 1;\n#else\n*p = 2;", "sm_103a", []),
        ("defined(__CUDA_ARCH_FEAT_SM100_ALL) || defined(__CUDA_ARCH_FEAT_SM103_ALL)", "*p = 1;", "sm_103a", []),
        ("__CUDA_ARCH__ >= 900", WGMMA, "sm_90a", ["guard-arch-too-wide"]),
        ("__CUDA_ARCH__ >= 900 && __CUDA_ARCH__ < 1000", WGMMA, "sm_90a", []),
        ("__CUDA_ARCH__ >= 900 && defined(__CUDA_ARCH_FEAT_SM90_ALL)", WGMMA, "sm_90a", []),
        ("__CUDA_ARCH__ >= 900", 'asm volatile("griddepcontrol.wait;");', "sm_90a", []),
    ],
)
def test_guard_lints(condition, body, arch, expected, assess):
    diagnostics = assess(kernel(f"#if {condition}\n{body}\n#endif"), arch).diagnostics
    assert [diagnostic.code for diagnostic in diagnostics] == expected
