"""Whose fault a failure is."""

import pytest
from samples import PLAIN


@pytest.fixture
def verdict(project, toolkit):
    project.manifest({"min_cuda": str(toolkit.release)})

    def of(text, **environment):
        project.write("k.cu", f"{text}\n{PLAIN}")
        result = project.json("verify", "--lock", f"--cuda={toolkit.release}", **environment)
        (trial,) = result["entries"][0]["trials"]
        assert (b"fails =" in project.read("kbuild.lock")) == (trial["status"] == "fails")
        return trial["status"]

    return of


@pytest.mark.parametrize(
    "text",
    [
        'static_assert(sizeof(int) == 8, "Cannot allocate: out of memory, Killed");',
        "#error No space left on device",
        "#include <array>\nstruct Declared;\nstd::array<Declared, 2> table;",
        "#include <coroutine>",
        "__device__ int missing();\n__global__ void caller(int* p) { *p = missing(); }",
    ],
)
def test_the_sources_own_fault_is_a_failure_whatever_it_says(text, verdict):
    assert verdict(text) == "fails"


@pytest.mark.parametrize(
    ("when", "what", "status"),
    [
        ("*.cudafe1.cpp*", 'echo "k.cu:1:1: error: it looks like a finding" >&2; exit 1', "unproved"),
        ("*k.cudafe1.cpp*", "kill -9 $$", "unproved"),
        ("*k.cudafe1.cpp*", 'echo "g++: fatal error: Killed signal terminated program" >&2; exit 1', "unproved"),
        ("*k.cudafe1.cpp*", 'echo "cc1plus: out of memory" >&2; exit 1', "unproved"),
        ("*k.cudafe1.cpp*", 'mkdir once && echo "k.cu:1:1: fatal error: error writing" >&2 && exit 1', "builds"),
    ],
)
def test_the_machines_fault_is_neither_recorded_nor_cached(when, what, status, project, verdict):
    broken = project.script(
        "bin/g++", f'[ -e {project.root}/mended ] || case "$*" in {when}) {what};; esac\nexec g++ "$@"'
    )
    assert verdict("", NVCC_CCBIN=broken) == status
    project.write("mended", "")
    assert verdict("", NVCC_CCBIN=broken) == "builds"


def test_a_standard_header_that_this_nvcc_cannot_read_is_the_machines_fault(project, verdict):
    folder = project.write("../gcc/chrono", "constexpr bool is = __builtin_of_a_later_gcc(int);").parent
    newer = project.script("bin/g++", f'exec g++ -isystem {folder.resolve()} "$@"')
    assert verdict("#include <chrono>", NVCC_CCBIN=newer) == "unproved"
