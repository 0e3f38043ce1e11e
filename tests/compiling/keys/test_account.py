"""Inputs that reach the compiler by a side door. After each change the result must be the one that nvcc gives."""

import os
import subprocess

import pytest
import servers

pytestmark = pytest.mark.usefixtures("toolkit")
KERNEL = 'extern "C" __global__ void k(int* p) { *p = V; }\n'
INCLUDING = '#include "h.cuh"\n' + KERNEL
COMPUTED = '#define NAME "h.cuh"\n#include NAME\n' + KERNEL


@pytest.mark.parametrize(
    ("flags", "environment", "name"),
    [
        (["-Xcompiler", "@flags"], {}, "flags"),
        (["-Xcompiler", "@outer.rsp"], {}, "flags"),
        ([], {"NVCC_APPEND_FLAGS": "--options-file flags"}, "flags"),
        ([], {"NVCC_PREPEND_FLAGS": '--options-file "my flags.txt"'}, "my flags.txt"),
    ],
)
def test_a_response_file_of_any_name(flags, environment, name, project, toolkit):
    project.write("k.cu", KERNEL)
    project.write("outer.rsp", "@flags")
    project.manifest(flags=flags)
    for value in (1, 2):
        project.write(name, f"-DV={value}")
        assert project.build(**environment) == ("compiled", project.by_hand(toolkit, *flags, **environment))
    assert project.build(**environment)[0] == "cached"


def test_a_file_of_options_for_ptxas(project):
    project.write("k.cu", KERNEL.replace("V", "p[1] + p[2]"))
    project.manifest(flags=["-Xptxas", "-optf=levels"])
    cubins = [project.write("levels", level) and project.build()[1] for level in ("-O3", "-O0")]
    assert cubins[0] != cubins[1]


@pytest.mark.parametrize(
    ("flags", "environment"),
    [
        (["-Xcompiler", "-iquote,first", "-Isecond"], {}),
        (["-Xcompiler=-isystemfirst,-isystemsecond"], {}),
        (["-Xcompiler=-idirafter,first,-idirafter,second"], {}),
        ([], {"INCLUDES": "-Ifirst -Isecond"}),
        (["-Isecond"], {"NVCC_PREPEND_FLAGS": "--options-file folders"}),
    ],
)
def test_a_header_that_shadows_in_a_folder_of_any_spelling(flags, environment, project, toolkit):
    project.write("k.cu", INCLUDING)
    project.write("folders", "-Ifirst")
    project.write("second/h.cuh", "#define V 1")
    project.manifest(flags=flags)
    assert [project.build(**environment)[0] for _ in "12"] == ["compiled", "cached"]
    project.write("first/h.cuh", "#define V 2")
    assert project.build(**environment) == ("compiled", project.by_hand(toolkit, *flags, **environment))


WRAPPER = "#define MY_HAS_INCLUDE(name) __has_include(name)\n"


def test_a_header_that_is_tested_for_through_a_wrapper_is_accounted_for(project, toolkit):
    project.write("k.cu", WRAPPER + '#if MY_HAS_INCLUDE("h.cuh")\n#define V 2\n#else\n#define V 1\n#endif\n' + KERNEL)
    project.manifest()
    assert [project.build()[0], project.build()[0]] == ["compiled", "cached"]
    project.write("h.cuh", "")
    assert project.build() == ("compiled", project.by_hand(toolkit))


@pytest.mark.parametrize(
    ("lead", "flags", "reason"),
    [
        ("#define JOIN(a, b) a##b\n#define V JOIN(__TI, ME__)[7]\n", [], "time of day"),
        ("", ["-DV=__TIME__[7]"], "time of day"),
        ('#define NAME "h.cuh"\n#if __has_include(NAME)\n#endif\n#define V 1\n', [], "comes from a macro"),
        (WRAPPER + '#define NAME "h.cuh"\n#if MY_HAS_INCLUDE(NAME)\n#endif\n#define V 1\n', [], "comes from a macro"),
        ("#define V 1\n", ["-Xcompiler=-Btools"], "-B brings in files"),
    ],
)
def test_what_cannot_be_accounted_for_is_never_a_hit_and_why_says_so(lead, flags, reason, project):
    project.write("k.cu", lead + KERNEL)
    project.manifest(flags=flags)
    project.build()
    (entry,) = project.json("compile", "--why", status=0)["entries"]
    assert entry["status"] == "compiled"
    assert reason in entry["why"]


def test_with_no_compiler_a_shadowed_header_is_a_miss_too(project, release, tmp_path):
    project.write("k.cu", COMPUTED)
    project.write("second/h.cuh", "#define V 1")
    project.manifest(include_dirs=["first", "second"])
    cubin = project.build("--nvcc", release("12.8", nvcc=True).nvcc)[1]
    without = {"KBUILD_TOOLCHAIN_DIR": tmp_path / "none"}
    assert project.build("--cuda=12.8", **without) == ("cached", cubin)
    project.write("first/h.cuh", "#define V 2")
    project.run("compile", "--cuda=12.8", status=2, **without)


def test_a_worker_is_not_believed_if_it_could_have_read_another_header(project, toolkit, tmp_path):
    import distributed

    project.write("k.cu", INCLUDING)
    project.write("first/h.cuh", "#define V 2")
    project.write("second/h.cuh", "#define V 1")
    flags = ["-Xcompiler", "-iquote,first", "-Isecond"]
    project.manifest(flags=flags)
    with servers.dask(tmp_path, 1) as dask:
        assert project.build("--cluster", dask.address)[1] == project.by_hand(toolkit, *flags)
        with distributed.Client(dask.address) as client:
            plugins = client.run(lambda dask_worker: list(dask_worker.plugins))
    assert not [name for names in plugins.values() for name in names if name.startswith("kbuild")]


class TestLinkInputs:
    def archive(self, project, word):
        project.write("e.c", f'const char* linked(void) {{ return "{word}"; }}')
        os.makedirs(project.root / "lib", exist_ok=True)
        subprocess.run("gcc -fPIC -c e.c && ar rcs lib/libe.a e.o", shell=True, cwd=project.root, check=True)

    @pytest.mark.parametrize(
        ("flags", "environment"),
        [
            (["-L", "lib", "-l:libe.a"], {}),
            (["-Wl,--whole-archive,lib/libe.a,--no-whole-archive"], {}),
            (["-le"], {"LIBRARY_PATH": "lib"}),
        ],
    )
    def test_an_archive(self, flags, environment, project):
        project.write("k.cu", 'extern "C" const char* linked();\nextern "C" const char* get() { return linked(); }')
        project.manifest(link_flags=flags)
        for word in ("FIRST_WORD", "SECOND_WORD"):
            self.archive(project, word)
            assert word.encode() in project.build("--emit=so", **environment)[1]
        assert project.build("--emit=so", **environment)[0] == "cached"

    def test_a_version_script(self, project):
        project.write("k.cu", 'extern "C" int get() { return 1; }')
        project.manifest(link_flags=["-Wl,--version-script=exports"])
        for script, is_exported in (("{local: *;};", False), ("{global: get; local: *;};", True)):
            project.write("exports", script)
            project.run("compile", "--emit=so")
            assert (" get\n" in project.run("-D", "aot/k_sm_100a.so", command=["nm"]).stdout) == is_exported


def test_a_wrapper_around_nvcc_is_asked_on_each_run(project, toolkit):
    project.write("k.cu", "#include <h.cuh>\n" + KERNEL)
    project.manifest()
    nvcc = project.script("nvcc", f'. {project.root}/settings\nexec {toolkit.nvcc} $SITE_FLAGS "$@"')
    for folder, value in (("first", "1"), ("second", "2 + W")):
        project.write(f"{folder}/h.cuh", f"#define V {value}")
    cubins = set()
    for folder, flags in (("first", ""), ("second", "-DW=1"), ("second", "-DW=2")):
        project.write("settings", f"export CPATH={folder}")
        built = [project.build("--nvcc", nvcc, SITE_FLAGS=flags) for _ in "12"]
        assert [status for status, _ in built] == ["compiled", "cached"]
        cubins.add(built[1][1])
    assert len(cubins) == 3


def test_with_a_wrapper_as_the_host_compiler_a_package_keeps_its_other_libraries(project):
    project.write("k.cu", KERNEL.replace("V", "1"))
    project.manifest({"targets": ["sm_90a", "sm_100a"]})
    wrapper = project.script("c++", 'exec g++ $SITE_FLAGS "$@"')
    for arch in ("sm_90a", "sm_100a", "sm_100a"):
        assert project.build("--emit=so", f"--arch={arch}", NVCC_CCBIN=wrapper)[0] == "compiled"
    assert len(list(project.root.glob("aot/*.so"))) == 2


def test_a_variable_with_flags_for_nvrtc(project):
    project.write("k.cu", KERNEL)
    project.manifest(flags=["-DV=p[1]/(float)p[2]"])
    project.build("--engine=nvrtc")
    assert project.build("--engine=nvrtc", NVRTC_APPEND_FLAGS="--use_fast_math")[0] == "compiled"
    assert project.build("--engine=nvrtc")[0] == "cached"
