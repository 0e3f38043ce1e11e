"""The static verdicts, against what the real compilers say."""

import json
import subprocess

import pytest
from conftest import REPOSITORY
from samples import PLAIN, REACH, WIDE, kernel

from kbuild.checker.assess import assess_one
from kbuild.cuda import releases
from kbuild.manifest.load import load
from kbuild.tablegen import accuracy
from kbuild.tablegen.oracle import Ptxas

CASES = REPOSITORY / "tests/cases"


def entries(*packages):
    return [entry for name in packages for entry in load(str(CASES / name / "build.json")).entries]


# Only ptxas knows how much shared memory a kernel takes.
ENTRIES = [entry for entry in entries("sources", "reports", "reports-2") if "static_smem" not in entry.name]
READING = [json.loads(line) for line in (CASES / "reading.jsonl").read_text().splitlines()]
UNDECIDED_PROBES = {
    "flag_set_by_if_constexpr",
    "lambda_constant_argument",
    "missing_header",
    "reference_alias",
    "unrolled_loop",
}


def spelled(assessment):
    return releases.encode(assessment.result.builds_on) + ("" if assessment.result.certain else "?")


def grade(result, labels):
    builds_on = set(map(str, releases.members(result.builds_on)))
    if not builds_on >= set(labels["builds_on"]):
        return "false error"
    return "uncertain" if not result.certain else "silent miss" if builds_on & set(labels["fails_on"]) else "exact"


@pytest.mark.parametrize("entry", [*ENTRIES, *entries("probes")], ids=lambda entry: entry.name)
def test_labelled_cases_get_the_compilers_set_on_the_cheap_and_the_full_path(entry):
    labels = json.loads((CASES / entry.root / "expected.json").read_text())[entry.name]
    result = assess_one(entry, None).result
    assert grade(result, labels) == ("uncertain" if entry.name.rpartition("_sm_")[0] in UNDECIDED_PROBES else "exact")
    assert assess_one(entry, None, thorough=True).result == result


@pytest.mark.parametrize("case", READING, ids=lambda case: case["name"])
def test_macros_names_and_libraries_as_the_compiler_sees_them(case, assess):
    result = assess(case["source"], case["arch"], case["flags"]).result
    assert grade(result, case) == case["grade"]
    assert assess(case["source"], case["arch"], case["flags"], thorough=True).result == result


def test_a_library_name_that_was_removed(assess):
    assert spelled(assess((CASES / "libraries/cufft_result_removed.cu").read_text(), "sm_90")) == "11.8-12.9"


def test_labelled_forms_get_the_set_of_ptxas():
    for line in (CASES / "forms.jsonl").read_text().splitlines():
        case = json.loads(line)
        for target, accepted in case["accepted"].items():
            expected = releases.set_of(map(releases.named, accepted))
            assert accuracy.verdict(case["statement"], target) == (expected, True), (case["statement"], target)


def test_fresh_forms_get_the_set_of_ptxas(release):
    toolkits = [release("12.3"), release("12.8"), release("12.9")]
    found = list(accuracy.compare(accuracy.fresh_forms(300, 7, toolkits[-1]), ["sm_90a", "sm_100a"], toolkits))
    assert not [one for one in found if one.is_false_error]
    assert sum(one.is_exact for one in found) >= 0.99 * len(found) > 500


def test_ptxas_12_8_rejects_what_check_flags_and_12_9_accepts_it(release, assess):
    statement = "st.global.v8.b32 [rd0], {r0, r0, r0, r0, r0, r0, r0, r0};"
    assert spelled(assess(kernel("WIDE"))) == "12.9-"
    accepted, said = Ptxas(release("12.8")).assembles(statement, "sm_100a")
    assert not accepted
    assert "Illegal vector size: 8" in said
    assert Ptxas(release("12.9")).assembles(statement, "sm_100a")[0]


@pytest.mark.parametrize("name", REACH)
def test_only_what_a_kernel_reaches_counts(name, assess):
    emitted, source = REACH[name]
    assert spelled(assess(source)) == spelled(assess(source, thorough=True)) == ("12.9-" if emitted else "12.8-")


def test_nvcc_confirms_the_labels_on_reach(toolkit, tmp_path):
    for name, (emitted, source) in REACH.items():
        (tmp_path / "k.cu").write_text(source)
        subprocess.run([toolkit.nvcc, "-ptx", "-w", "-arch=sm_100a", "k.cu"], cwd=tmp_path, check=True)
        assert ("st.global.v8" in (tmp_path / "k.ptx").read_text()) == emitted, name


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


@pytest.mark.parametrize(
    ("header", "expected"),
    [
        (".version 8.7\n.target sm_100a", ""),
        (".version 9.1\n.target sm_100", "13.1-"),
        (".version 8.8\n.target sm_90a", ""),
    ],
)
def test_a_ptx_unit_is_judged_under_its_own_header(header, expected, assess):
    body = ".entry k() { .reg .b64 a; .reg .b32 r; st.global.v8.b32 [a], {r,r,r,r,r,r,r,r}; }"
    assert spelled(assess(f"{header}\n.address_size 64\n{body}", name="k.ptx")) == expected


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
    found = assess(kernel(f"#if {condition}\n{body}\n#endif"), arch).diagnostics
    assert [diagnostic.code for diagnostic in found] == expected
