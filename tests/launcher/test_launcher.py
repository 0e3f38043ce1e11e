"""`kbuild-nvcc` does what nvcc does. Each failure that other caches are known for has a test."""

import os
import random
import signal
import time
from pathlib import Path

import pytest
from generated_edits import LaunchedUnit

KERNEL = '#include "shared.h"\n__global__ void k(int* p) { *p = VALUE; }\nvoid go(int* p) { k<<<1, 1>>>(p); }\n'
SLOW = "__global__ void k(float* p) { float x = *p;\n#pragma unroll\nfor (int i = 0; i < 3000; i++) x = sinf(x + i); *p = x; }"
TWO_TARGETS = ("-gencode=arch=compute_80,code=sm_80", "-gencode=arch=compute_90,code=sm_90")


@pytest.fixture
def project(project, toolkit):
    project.environment["KBUILD_NVCC"] = str(toolkit.nvcc)
    project.write("k.cu", KERNEL)
    project.write("shared.h", "#define VALUE 1\n")
    return project


def launch(project, *arguments, **options):
    return project.run(*arguments, command=["kbuild-nvcc"], **options)


def outcome(project):
    """Returns what became of the one compile since the last call."""
    counts = project.json("cache", "stats", "--zero", status=0)
    (found,) = [*(rung for rung, n in counts["hits"].items() if n), *counts["not_cached"], *["miss"] * counts["misses"]]
    return found


def stripped(project, name):
    project.run("--strip-unneeded", name, "stripped", command=["objcopy"])
    return project.read("stripped")


def same_as_nvcc(project, *flags, output="k.o"):
    """Returns how the launcher came by it."""
    content = project.read if not output.endswith(".o") else lambda name: stripped(project, name)
    ours = launch(project, *flags, "k.cu", "-o", output)
    built = content(output)
    theirs = project.run(*flags, "k.cu", "-o", output, command=[project.environment["KBUILD_NVCC"]])
    assert (built, ours.stdout, ours.stderr) == (content(output), theirs.stdout, theirs.stderr)
    return outcome(project)


@pytest.mark.parametrize(("mode", "output"), [("-c", "k.o"), ("-cubin", "k.cubin")])
def test_with_a_depfile_the_preprocessor_warns_as_it_does_under_nvcc(project, mode, output):
    project.write("shared.h", "#ifdef __CUDA_ARCH__\n#warning device\n#else\n#warning host\n#endif\n#define VALUE 1\n")
    assert same_as_nvcc(project, mode, "-MD", output=output) == "miss"


@pytest.mark.parametrize("guard", ["#ifndef __CUDA_ARCH__", "#if __CUDA_ARCH__ == 900"])
def test_an_edit_that_one_pass_sees_is_never_stale(project, guard):
    project.write("shared.h", f'{guard}\n#include "pass.h"\n#else\n#define VALUE 1\n#endif\n')
    project.write("k.cu", KERNEL + "int on_the_host() { return VALUE; }")
    project.write("pass.h", "#define VALUE 2\n")
    assert same_as_nvcc(project, "-c", *TWO_TARGETS) == "miss"
    launch(project, "-c", *TWO_TARGETS, "k.cu")
    assert outcome(project) == "files"
    project.write("pass.h", "#define VALUE 3\n")
    assert same_as_nvcc(project, "-c", *TWO_TARGETS) == ("tokens" if "ndef" in guard else "miss")


@pytest.mark.parametrize(
    ("flags", "output"),
    [
        (["-cubin"], "k.cubin"),
        (["-ptx"], "k.ptx"),
        (["-ptx", "-arch=sm_90a"], "k.ptx"),
        (["-c", "-gencode=arch=compute_80,code=compute_80"], "k.o"),
        (["-c", "-c", "--compiler-options", "'-fPIC'", '-DNAME="a b"', "-DPAIR=f(1\\,2)"], "k.o"),  # as PyTorch does
        (["-fatbin", *TWO_TARGETS, "--threads=2"], "k.fatbin"),
    ],
)
def test_each_kind_of_output_is_cached(project, flags, output):
    assert [same_as_nvcc(project, *flags, output=output) for _ in range(2)] == ["miss", "files"]


def test_the_depfile_is_nvccs_by_its_long_options_too(project):
    flags = ["-cubin", "--generate-dependencies-with-compile", "--dependency-output", "k.deps", "k.cu"]
    project.run(*flags, command=[project.environment["KBUILD_NVCC"]])
    expected = project.read("k.deps")
    for rung in ("miss", "files"):
        (project.root / "k.deps").unlink()
        launch(project, *flags)
        assert (outcome(project), project.read("k.deps")) == (rung, expected)


def test_module_ids_agree_between_spared_and_compiled_steps(project, toolkit):
    """The unit has no external definition, so nvcc draws its id at random."""
    unit = "namespace {{ __device__ int x; __global__ void k() {{ x++; }} }}\nstatic int go = (k<<<1, {}>>>(), 0);"
    project.write("main.cu", "int main() {}")
    for lead in ("", "// a comment\n"):
        project.write("k.cu", lead + unit.format(1))
        for name in ("one.o", "two.o"):
            launch(project, "-dc", "k.cu", "-o", name)
        libraries = [f"-L{folder}" for folder in toolkit.library_dirs]
        launch(project, "-rdc=true", "main.cu", "one.o", "two.o", *libraries, "-o", "program")
    counts = project.json("cache", "stats")
    assert (counts["misses"], sum(counts["hits"].values()), counts["not_cached"]) == (
        1,
        3,
        {"it is a link, or no compile": 2},
    )


def test_under_device_debug_a_moved_line_is_compiled(project):
    for text, rung in ((KERNEL, "miss"), (KERNEL, "files"), (f"\n{KERNEL}", "miss")):
        project.write("k.cu", text)
        launch(project, "-cubin", "-G", "k.cu")
        assert outcome(project) == rung


def test_another_checkout_hits_with_absolute_paths_through_the_shared_cache(project, tmp_path):
    project.environment["KBUILD_REMOTE_CACHE"] = f"file://{tmp_path}/shared"
    for checkout, rung in ((project, "miss"), (project.elsewhere(own_cache=True), "files")):
        launch(checkout, "-c", f"-I{checkout.root}", checkout.root / "k.cu")
        assert outcome(checkout) == rung
    launch(project, "-cubin", "k.cu")
    launch(other := project.elsewhere("third", own_cache=True), "-cubin", "k.cu")
    assert outcome(other) == "files"


def test_a_path_in_a_compressed_fatbin_binds_it_to_its_checkout(project):
    project.write("k.cu", f"namespace {{ __device__ int x; }}\n__global__ void other() {{ x++; }}\n{KERNEL}")
    flags = ("-fatbin", "-Xfatbin=-compress-all")
    assert [same_as_nvcc(checkout, *flags, output="k.fatbin") for checkout in (project, project.elsewhere())] == [
        "miss",
        "tokens",
    ]


def test_a_remembered_hit_sees_a_new_header_and_imports_little(project):
    project.write("second/value.h", "#define VALUE 1")
    project.write("shared.h", "#include <value.h>")
    flags = ("-cubin", "-Ifirst", "-Isecond")
    same_as_nvcc(project, *flags, output="k.cubin")
    imported = [launch(project, *flags, "k.cu", PYTHONPROFILEIMPORTTIME=1).stderr for _ in range(2)][1]
    assert "kbuild.launcher.known_command" in imported
    assert not [name for name in ("kbuild.compiling", "kbuild.nvcc", "subprocess", "click") if name in imported]
    project.write("first/value.h", "#define VALUE 2")
    launch(project, *flags, "k.cu", PYTHONPROFILEIMPORTTIME=1)
    assert project.json("cache", "stats")["misses"] == 1


@pytest.mark.parametrize(
    ("flags", "reason", "written"),
    [
        (["--time=times.csv"], "--time reports on this very run", "times.csv"),
        (["-Xcompiler=-fstack-usage"], "the preprocessor is given -fstack-usage", "k.su"),
    ],
)
def test_what_is_unknown_is_left_to_nvcc(project, flags, reason, written):
    launch(project, "-c", *flags, "k.cu")
    assert (outcome(project), (project.root / written).exists()) == (reason, True)


def test_a_failure_a_question_and_an_odd_output_are_nvccs(project):
    project.write("bad.cu", "int x = nope;")
    project.link("link.cubin", "target.cubin")
    for arguments in (["-c", "bad.cu"], ["--version"], ["-c", "absent.cu"], ["-cubin", "k.cu", "-o", "no/k.cubin"], []):
        ours = launch(project, *arguments, status=None)
        theirs = project.run(*arguments, command=[project.environment["KBUILD_NVCC"]], status=ours.returncode)
        assert (ours.stdout, ours.stderr) == (theirs.stdout, theirs.stderr)
    launch(project, "-cubin", "k.cu", "-o", "link.cubin")
    assert project.read("target.cubin").startswith(b"\x7fELF")


def test_the_compiler_is_named_first_or_by_the_variable_or_on_the_path(project, toolkit):
    project.environment.pop("KBUILD_NVCC")
    (project.root / "bin").mkdir()
    project.link("bin/nvcc", Path(os.environ["PATH"].partition(os.pathsep)[0], "kbuild-nvcc"))
    path = f"{project.root}/bin:{toolkit.nvcc.parent}:{os.environ['PATH']}"
    for command in (["kbuild-nvcc", toolkit.nvcc], ["kbuild-nvcc", "nvcc"], ["kbuild-nvcc"], ["bin/nvcc"]):
        assert f"release {toolkit.release}" in project.run("--version", command=command, PATH=path).stdout
    assert "no nvcc was found" in launch(project, "no/nvcc", "--version", status=127).stderr


def test_a_cache_that_cannot_be_written_or_reached_changes_nothing(project):
    project.environment |= {"KBUILD_CACHE_DIR": str(project.write("a file", "")), "KBUILD_REMOTE_CACHE": "nonsense"}
    launch(project, "-cubin", "k.cu")
    project.environment.pop("KBUILD_REMOTE_CACHE")
    done = launch(project, "-cubin", "k.cu", "-o", "again.cubin")
    assert (done.stdout + done.stderr, project.read("again.cubin")) == ("", project.read("k.cubin"))


def running_in(folder):
    def command_of(path):
        try:
            return path.read_bytes()
        except OSError:
            return b""

    return [path for path in Path("/proc").glob("[0-9]*/cmdline") if os.fsencode(folder) in command_of(path)]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGKILL])
def test_a_signal_leaves_no_output_and_no_orphan(project, number):
    project.write("k.cu", SLOW)
    (temporary := project.root / "tmp").mkdir()
    with project.start("-cubin", "k.cu", command=["kbuild-nvcc"], TMPDIR=temporary) as process:
        while not any(temporary.glob("*/*.deps")) or not running_in(temporary):
            time.sleep(0.05)
        process.send_signal(number)
        assert (process.communicate(), process.returncode) == (("", ""), -number)
    deadline = time.monotonic() + 5
    while running_in(temporary) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert (running_in(temporary), (project.root / "k.cubin").exists()) == ([], False)
    assert number == signal.SIGKILL or not any(temporary.iterdir())


def test_sixty_four_at_once(project):
    project.write("host.cpp", "int f() { return VALUE; }")
    started = [
        project.start("-c", f"-DVALUE={n % 4}", "host.cpp", "-o", f"{n}.o", command=["kbuild-nvcc"]) for n in range(64)
    ]
    assert {(process.communicate(), process.returncode) for process in started} == {(("", ""), 0)}
    assert len({(n % 4, project.read(f"{n}.o")) for n in range(64)}) == 4
    counts = project.json("cache", "stats")
    assert (counts["misses"] + counts["hits"]["files"], counts["not_cached"]) == (64, {})


def test_the_log_and_init_hear_a_hit(project):
    project.write("Makefile", "k.cubin: FORCE\n\tkbuild-nvcc -cubin -arch=sm_90 -DHEARD k.cu\nFORCE:\n")
    project.run(command=["make"])
    project.run("init", "--real", "--", "make", KBUILD_LOG="log")
    assert b"-DHEARD" in project.read("kbuild.toml")
    assert b"hit by files" in project.read("log")
    assert b"'init', '--real'" in project.read("log")


@pytest.mark.parametrize("is_eager", [True, False])
def test_generated_changes(tmp_path, toolkit, is_eager):
    unit = LaunchedUnit(tmp_path, toolkit.nvcc, random.Random(int(is_eager)), is_eager)
    assert len({unit.step()[1] for _ in range(5)}) > 1
