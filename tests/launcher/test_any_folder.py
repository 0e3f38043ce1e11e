"""The launcher hits in a new build folder and in another checkout, and still gives nvcc's own bytes."""

import pytest
from launching import compare, copy, tools_that_ran

HIDDEN = (
    '#include "h.h"\nnamespace { __global__ void k(int* p) { *p = f(*p); } }\nvoid go(int* p) { k<<<1, 1>>>(p); }\n'
)
HEADER = "namespace { __device__ inline int f(int x) { return x * 3; } }\n"


@pytest.fixture
def project(project, toolkit):
    project.environment["KBUILD_NVCC"] = str(toolkit.nvcc)
    project.write("one/k.cu", HIDDEN)
    project.write("one/h.h", HEADER)
    return project


@pytest.mark.parametrize("flag", ["-lineinfo", "-rdc=true"])
def test_another_folder_or_checkout_compiles_no_device_code(project, flag):
    project.write("one/k.cu", f"#include <generated.h>\n{HIDDEN}__global__ void warns() {{ int idle; }}")

    def build(checkout, folder):
        build_dir = project.write(f"{folder}/generated.h", "int generated();").parent
        flags = [flag, f"-I{build_dir}", "-MD", "-c", project.root / checkout / "k.cu", "-o", build_dir / "k.o"]
        return compare(project, folder, *flags)

    assert "cicc" in tools_that_ran(build("one", "build"))
    assert "hit by files" in build("one", "a deeper/build")
    copy(project, "one", "checkout two")
    spared = {"cudafe++", "cicc"} if flag == "-lineinfo" else {"cudafe++", "cicc", "ptxas"}
    assert not spared & tools_that_ran(build("checkout two", "build"))


def test_a_build_folder_that_reaches_the_output_binds_it(project):
    project.write("one/k.cu", "#include <generated.h>\n__global__ void k(int* p) { *p = length; }")
    for folder in ("short", "much longer"):
        build_dir = project.write(f"{folder}/generated.h", "constexpr int length = sizeof __FILE__;").parent
        assert "hit by" not in compare(project, folder, "-cubin", f"-I{build_dir}", project.root / "one/k.cu")


def test_a_base_folder_lets_every_checkout_hit_by_files(project):
    project.write("one/k.cu", f"{HIDDEN}const char* where() {{ return __FILE__; }}")
    for checkout in (project.root / "one", copy(project, "one", "two")):
        (checkout / "build").mkdir()
        (checkout / "build/flags").write_text(f"-I{checkout}")
        words = ["-C", checkout / "build", "kbuild-nvcc", "--options-file", "flags", "-MD", "-c", checkout / "k.cu"]
        project.run(*words, command=["env"], KBUILD_BASE_DIR=project.root)
    assert project.json("cache", "stats")["hits"]["files"] == 1
    assert b"../k.cu\0" in project.read("two/build/k.o")
    assert project.read("two/build/k.d").startswith(b"k.o : ../k.cu \\\n")


def test_a_moved_line_reruns_only_what_it_can_reach(project):
    source = project.root / "one/k.cu"
    compare(project, "build", "-c", source)
    project.write("one/h.h", f"// a comment\n\n{HEADER}")
    log = compare(project, "build", "-c", source)
    assert tools_that_ran(log) == {"the preprocessor", "fatbinary"}
    assert "one/h.h changed" in log


def test_the_host_compilers_warnings_name_todays_lines(project):
    for lead in ("", "\n\n"):
        project.write("one/k.cu", f"{lead}int less(unsigned a, int b) {{ return a < b; }}")
        assert "left to nvcc" not in compare(project, "one", "-c", "-Xcompiler=-Wall", "k.cu")


def test_objects_with_random_module_ids_link_together(project):
    project.write("k.cu", "namespace { __global__ void k() {} }\nstatic int go = (k<<<1, N>>>(), 0);")
    for count in (1, 2):
        project.run("-c", f"-DN={count}", "k.cu", "-o", f"{count}.o", command=["kbuild-nvcc"])
    project.run("-r", "1.o", "2.o", "-o", "both.o", command=["ld"])
