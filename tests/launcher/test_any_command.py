"""The commands that real builds run are cached, and do what nvcc does."""

import re

import pytest
from launching import compare, tools_that_ran

from kbuild.launcher.cached_options import MODES, NOT_CACHED, PASSED_ON, TAKEN_OVER

CONDA_FLAGS = (
    "-fvisibility-inlines-hidden,-fmessage-length=0,-march=nocona,-mtune=haswell,-ftree-vectorize,-fPIC,"
    "-fstack-protector-strong,-fno-plt,-O2,-ffunction-sections,-pipe,--sysroot=/,-fdebug-prefix-map=/a=/b"
)


@pytest.fixture
def project(project, toolkit):
    project.environment["KBUILD_NVCC"] = str(toolkit.nvcc)
    project.write("w/k.cu", '#include "a b.h"\n__global__ void k(int* p) { *p = 1; }\nvoid go() { k<<<1, 1>>>(0); }\n')
    project.write("w/a b.h", '#ifndef __CUDA_ARCH__\n#include "host.h"\n#endif\n')
    project.write("w/host.h", "")
    project.write("w/out/.keep", "")
    return project


@pytest.mark.parametrize(
    ("flags", "environment"),
    [
        ("-c --device-c --objdir-as-tempdir -t2", {"NVCC_APPEND_FLAGS": "--threads 8 -O2"}),
        ("-c --keep --keep-dir=out -MMD -MP -odir out", {}),
        ("-M", {}),
        ("-MM -MT target -o out/k.deps -odir out", {}),
        (f"-c -MD -Xcompiler={CONDA_FLAGS}", {}),
        ("-c -MD -ccbin=clang++ -allow-unsupported-compiler", {}),
        ("-c -std=c++20 --enable-tile -gencode=arch=compute_80,code=compute_80", {}),
    ],
)
def test_the_second_run_hits(project, flags, environment):
    logs = [compare(project, "w", *flags.split(), "k.cu", **environment) for _ in range(2)]
    assert ["hit by files" in log for log in logs] == [False, True], logs[0]


def test_a_failure_keeps_only_the_files_that_nvcc_keeps(project, release):
    # When this release's cicc fails, it leaves a temporary file behind.
    project.environment["KBUILD_NVCC"] = str(release("12.4", nvcc=True).nvcc)
    project.write("w/typo.cu", "__global__ void k() { nope; }\n")
    assert "it failed under --keep" in compare(project, "w", "-cubin", "--keep", "typo.cu")


def test_a_preprocessor_that_fails_under_threads_gives_nvccs_status(project, toolkit):
    project.write("w/stop.cu", "#error stop\n")
    for depfile, status in (([], 255), (["-MD"], 1)):
        for command in ([toolkit.nvcc], ["kbuild-nvcc"]):
            project.run("-c", "--threads=2", *depfile, "w/stop.cu", command=command, status=status)


def test_an_nvcc_behind_an_exec_script_is_cached(project, toolkit):
    project.environment["KBUILD_NVCC"] = str(project.script("nvcc", f'exec {toolkit.nvcc} "$@"'))
    assert ["hit by files" in compare(project, "w", "-cubin", "k.cu") for _ in range(2)] == [False, True]


@pytest.mark.parametrize(
    ("text", "mode"),
    [
        ("int x = nope;", "-c"),
        ('#include "absent.h"', "-c"),
        ('__global__ void k() { asm("nope;"); }', "-cubin"),
        ('void f() { asm("nope"); }', "-c"),
    ],
)
def test_a_failure_is_compiled_once_and_treats_the_old_output_as_nvcc_does(project, text, mode):
    project.write("w/k.cu", text)
    project.write("w/k.out", "old")
    log = compare(project, "w", mode, "-MD", "k.cu", "-o", "k.out")
    assert "left to nvcc" not in log
    assert "the preprocessor" in tools_that_ran(log)


@pytest.mark.parametrize("threads", ["-t1", "-t2"])
def test_a_failure_has_nvccs_status_with_and_without_threads(project, threads):
    project.write("w/k.cu", "int x = nope;")
    assert "left to nvcc" not in compare(project, "w", "-cubin", threads, "k.cu")


def test_each_option_of_the_newest_nvcc_is_cached_or_has_a_reason(project, release):
    text = project.run("--help", command=[release("13.5", nvcc=True).nvcc]).stdout
    options = set(re.findall(r"^--[\w-]+", text, re.M))
    assert len(options) > 150
    assert options - {*MODES, *TAKEN_OVER, *PASSED_ON, *NOT_CACHED} == set()


def test_stats_count_no_hit_for_ptxas_alone_and_name_the_costly_sources(project):
    for name in "ab":
        project.write(f"{name}.cu", f"int {name}() {{ return 1; }}")
        project.run("-c", f"{name}.cu", command=["kbuild-nvcc"])
    counts = project.json("cache", "stats")
    assert (sum(counts["hits"].values()), counts["misses"], counts["ptxas_spared"]) == (0, 2, 1)
    assert {cost["source"] for cost in counts["costliest"]} == {"a.cu", "b.cu"}
    assert "of CPU time against plain nvcc" in project.run("cache", "stats").stdout
