"""A proof is the project's own command, and its link."""

import pytest
from samples import PLAIN

FILL = "template <class T> __global__ void fill(T* p)"
LAUNCH = "__global__ void plain(int*);\nvoid elsewhere();\nvoid run() { elsewhere(); plain<<<1, 1>>>(nullptr); }"
CALL = "__device__ int f();\n__global__ void k(int* p) { *p = f(); }"
CALLEE = "__device__ int f() { return 1; }"


def verdicts(project, *options, status):
    result = project.json("verify", *options, status=status)
    found = {entry["name"].partition("_sm")[0]: entry["trials"][0]["status"] for entry in result["entries"]}
    return found, " ".join(finding["message"] for finding in result["diagnostics"])


def program(project, *names, **common):
    kernels = ({"name": name, "sources": [f"{name}.cu"], "linked_into": ["app"]} for name in names)
    project.manifest(*kernels, **{"links": {"app": []}, **common})


@pytest.fixture
def newest(toolkit):
    return f"--cuda={toolkit.release}"


def test_a_kernel_template_from_another_file_warns_on_12_8_and_fails_from_13(project, release, newest):
    release("12.8", nvcc=True)
    project.write("k.cu", f"{FILL} {{}}\ntemplate __global__ void fill(int*);")
    project.write("use.cu", f"{FILL};\nvoid run() {{ fill<int><<<1, 1>>>(nullptr); }}")
    project.manifest({"sources": ["k.cu", "use.cu"]})
    (warning,) = project.json("verify", "--cuda=12.8", status=0)["diagnostics"]
    assert (warning["code"], warning["path"]) == ("compiler-warning", "use.cu")
    assert "undefined reference to the kernel void fill<int>" in verdicts(project, newest, status=1)[1]


def test_a_missing_kernel_fails_and_a_missing_host_function_does_not(project, release):
    release("12.4", nvcc=True)
    project.write("k.cu", LAUNCH)
    project.write("overload.cu", "__global__ void twin(int*) {}\nvoid twin(float*);\nvoid f(float* p) { twin(p); }")
    project.write("like_std.cu", f"#include <algorithm>\n{FILL};\nvoid f() {{ fill<int><<<1, 1>>>(0); }}")
    project.write("inner.cu", "__global__ void twin(int*) {}\nnamespace n { void twin(); }\nvoid f() { n::twin(); }")
    expected = {"k": "fails", "overload": "builds", "like_std": "fails", "inner": "builds"}
    project.manifest(*({"name": n, "sources": [f"{n}.cu"], "targets": ["sm_80"], "min_cuda": "12.4"} for n in expected))
    assert verdicts(project, "--cuda=12.4", status=1)[0] == expected


def test_a_proof_rests_on_the_kernels_that_it_needs_and_on_no_others(project, newest):
    for name, text in {"use": LAUNCH, "give": "__global__ void plain(int*) {}", "other": PLAIN}.items():
        project.write(f"{name}.cu", text)
    program(project, "use", "give", "other")
    project.run("verify", "--lock", newest)

    def fresh():
        return {entry["name"].partition("_")[0] for entry in project.json("check")["entries"] if entry["proved"]}

    project.write("other.cu", f"int an_edit();\n{PLAIN}")
    assert fresh() == {"use", "give"}
    project.write("give.cu", "__global__ void plain(float*) {}")
    assert fresh() == set()
    project.run("verify", "--lock", newest, status=1)
    project.write("other.cu", "__global__ void plain(int*) {}")
    assert fresh() == {"give"}
    project.run("verify", "--lock", newest, ".#use")


def test_a_kernel_must_come_from_the_same_link(project, newest):
    project.write("use.cu", LAUNCH)
    project.write("give.cu", "__global__ void plain(int*) {}")
    use, give = ({"name": name, "sources": [f"{name}.cu"]} for name in ("use", "give"))
    for home, taken, expected in (
        ("lib.a", ["lib.a"], "builds"),
        ("lib.a", [], "fails"),
        ("lib.so", ["lib.so"], "fails"),
    ):
        links = {"app": taken, "lib.so": []}
        project.manifest({**use, "linked_into": ["app"]}, {**give, "linked_into": [home]}, links=links)
        assert verdicts(project, newest, status=None)[0] == {"use": expected, "give": "builds"}
    project.manifest(use, give)
    assert verdicts(project, newest, ".#use", status=0)[0] == {"use": "builds"}


def test_two_definitions_of_a_kernel_do_not_link(project, newest):
    for name in "ab":
        project.write(f"{name}.cu", PLAIN)
    program(project, "a", "b")
    assert "k is defined here and in b" in verdicts(project, newest, status=1)[1]


@pytest.mark.parametrize(
    ("callee", "links", "error"),
    [
        (CALLEE, [], None),
        ("", [], "Undefined reference to '_Z1fv'"),
        ("", ["libvendor_device.a"], None),
        (f"{CALLEE}\n__device__ int twice;", [], "Multiple definition of 'twice'"),
    ],
)
def test_the_device_link(callee, links, error, project, newest):
    project.write(
        "call.cu", f'#include <cstdio>\n{CALL}\n__device__ int twice;\n__global__ void p() {{ printf("."); }}'
    )
    project.write("callee.cu", callee)
    program(project, "call", "callee", flags=["-rdc=true"], links={"app": links})
    assert (error or "") in verdicts(project, newest, status=int(bool(error)))[1]


def test_an_entry_by_itself_is_linked_with_whichever_kernel_has_its_function(project, newest):
    project.write("k.cu", CALL)
    project.write("callee.cu", CALLEE)
    project.manifest(flags=["-rdc=true"])
    project.run("verify", newest, status=1)
    project.manifest({}, {"name": "callee", "sources": ["callee.cu"]}, {"name": "twin"}, flags=["-rdc=true"])
    project.run("verify", newest)


def test_targets_are_proved_as_their_command_builds_them(project, newest):
    def command(*arches):
        flags = [f"-gencode=arch=compute_{arch},code=sm_{arch}" for arch in arches]
        project.manifest({"targets": [f"sm_{arch}" for arch in arches], "gencode": [flags], "min_cuda": "12.9"})

    project.write(
        "k.cu",
        "constexpr int listed[] = {__CUDA_ARCH_LIST__};\nstatic_assert(listed[0] + listed[1] == 1700);\n" + PLAIN,
    )
    command(80, 90)
    project.run("verify", newest)
    command(80, 89)
    project.run("verify", newest, status=1)
    project.write("k.cu", PLAIN)
    command(103, "103f")
    assert "refused together" in verdicts(project, newest, status=1)[1]


def test_the_short_form_of_a_target_brings_its_plain_pass(project, newest):
    project.write("k.cu", '__global__ void k() { asm volatile("wgmma.fence.sync.aligned;"); }')
    project.manifest({"targets": ["sm_90a"]})
    project.run("verify", newest)
    project.manifest({"targets": ["sm_90a"], "gencode": [["-arch=sm_90a"]]})
    assert "wgmma" in verdicts(project, newest, status=1)[1]
