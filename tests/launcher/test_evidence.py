"""Whatever a compile rests on, the launcher sees it change. After each change its result must be nvcc's."""

import os
import shutil
import signal
import subprocess
import sys
import time

import pytest
from conftest import REPOSITORY
from servers import wait_until

KERNEL = "__global__ void k(int* p) { *p = VALUE; }\n"
INSTANCE = """#include "n.h"
template <int M> __global__ void k(int* to) { *to = M; }
template <int M> void go(int* to) { k<M><<<1, 1>>>(to); }
template void go<N>(int*);
"""


@pytest.fixture
def project(project, toolkit):
    project.nvcc = toolkit.nvcc
    project.write("k.cu", "#include <value.h>\n" + KERNEL)
    project.write("second/value.h", "#define VALUE 1\n")
    return project


def launch(project, *arguments, **options):
    """Returns what the log says of the run."""
    log = project.write("../log", "")
    project.run(*arguments, command=["kbuild-nvcc", project.nvcc], KBUILD_LOG=log, **options)
    return log.read_text()


def as_nvcc(project, *flags, **variables):
    """Holds the launcher's PTX and depfile against nvcc's, and tells whether it was a hit by files."""
    arguments = ("-ptx", "-MD", "-Ifirst", "-Isecond", *flags, "k.cu")
    log = launch(project, *arguments, **variables)
    ours = project.read("k.ptx"), project.read("k.d")
    project.run(*arguments, command=[project.nvcc], **variables)
    assert ours == (project.read("k.ptx"), project.read("k.d"))
    return "hit by files" in log


def can_mount():
    return subprocess.run(["unshare", "-rm", "mount", "-t", "tmpfs", "none", "/mnt"]).returncode == 0


def test_changes_to_what_strace_saw(project, toolkit):
    if not (shutil.which("strace") and can_mount()):
        pytest.skip("it needs strace, and mounts of its own")
    script = [sys.executable, REPOSITORY / "tests/traced_changes.py"]
    assert "another result" in project.run(4, 1, toolkit.nvcc, "g++", command=script).stdout


def test_a_link_to_another_toolkit(project, release):
    project.nvcc = project.root / "cuda/bin/nvcc"
    for name in ("12.8", "13.5"):
        project.link("cuda", release(name, nvcc=True).root)
        assert [as_nvcc(project, "-arch=sm_80") for _ in "12"] == [False, True]


@pytest.mark.parametrize("names", ["ab", "äö"])
def test_a_link_to_equal_system_headers_shows_in_the_depfile(project, names):
    project.write("k.cu", "#include <vendor.h>\n" + KERNEL)
    for name in names:
        project.write(f"{name}/vendor.h", "#define VALUE 1\n")
        project.link("a-long-name", name)
        assert [as_nvcc(project, "-isystem", project.root / "a-long-name") for _ in "12"] == [False, True]


def test_a_variable_that_chooses_the_optimiser(project):
    assert [as_nvcc(project), as_nvcc(project, NV_NVVM_VERSION="nvvm-latest"), as_nvcc(project, UNREAD=1)] == [
        False,
        False,
        True,
    ]


def test_a_wrapper_as_the_host_compiler_is_run_every_time(project):
    wrapper = project.script("mpicxx", f'exec g++ $(cat {project.root}/settings) "$@"')
    project.write("second/value.h", "")
    for value in (1, 1, 2):
        project.write("settings", f"-DVALUE={value}")
        assert not as_nvcc(project, "-ccbin", wrapper)


def test_a_compiled_wrapper_is_known_for_one(project):
    project.write(
        "wrapper.c", '#include <unistd.h>\nint main(int n, char** words) { execv(*words = "/usr/bin/g++", words); }'
    )
    project.run("wrapper.c", "-o", "wrapper", command=["gcc"])
    assert not any(as_nvcc(project, "-ccbin", project.root / "wrapper") for _ in "12")


def test_a_script_that_only_starts_nvcc_is_no_wrapper(project, toolkit):
    project.nvcc = project.script("nvcc", f'exec {toolkit.nvcc} "$@"')
    assert [as_nvcc(project) for _ in "12"] == [False, True]


def test_a_header_that_appears_during_the_compile(project):
    slow = "__global__ void k(float* p) { float x = VALUE;\n#pragma unroll\nfor (int i = 0; i < 900; i++) x += p[i] * p[i + 7]; *p = x; }"
    project.write(
        "k.cu", f"#if __has_include(<optional.h>)\n#define VALUE 2\n#else\n#include <value.h>\n#endif\n{slow}"
    )
    log = project.write("../early.log", "")
    arguments = ("-ptx", "-MD", "-Ifirst", "-Isecond", "k.cu")
    with project.start(*arguments, command=["kbuild-nvcc", project.nvcc], KBUILD_LOG=log) as process:
        wait_until(lambda: "the preprocessor: ran" in log.read_text(), "the preprocessor")
        project.write("first/optional.h", "")
        assert process.wait() == 0
    as_nvcc(project)


@pytest.mark.parametrize("host", ["g++", "clang++"])
@pytest.mark.parametrize("source", ["table.cpp", "table.cu"])
def test_a_file_that_the_assembler_embeds(project, host, source):
    if not shutil.which(host):
        pytest.skip(f"it needs {host}")
    project.write(source, 'asm(".pushsection .rodata\\n\\t.inc" "bin\\t\\"table.bin\\"\\n.popsection");')
    for content in (b"first edition", b"second edition"):
        project.write("table.bin", content)
        launch(project, "-c", "-ccbin", host, source)
        assert content in project.read("table.o")
    assert ("hit by files" in launch(project, "-c", "-ccbin", host, source)) == (host == "g++")


def test_a_precompiled_header_stands_in_for_its_source(project):
    project.write("main.cpp", '#include "words.h"\nconst char* get() { return WORD; }')
    project.write("words.h", '#define WORD "from the text"')
    assert ["hit by files" in launch(project, "-c", "main.cpp") for _ in "12"] == [False, True]
    for word in ("precompiled once", "precompiled twice"):
        project.write("other.h", f'#define WORD "{word}"')
        project.run("-x", "c++-header", "other.h", "-o", "words.h.gch", command=["g++"])
        launch(project, "-c", "main.cpp")
        assert word.encode() in project.read("main.o")


def test_a_header_of_the_host_compile_alone(project):
    launch(project, "-c", "-Ifirst", "-Isecond", "k.cu")
    project.write("first/fatbinary_section.h", '#include_next <fatbinary_section.h>\nasm(".ident \\"shadowed\\"");')
    launch(project, "-c", "-Ifirst", "-Isecond", "k.cu")
    assert b"shadowed" in project.read("k.o")


def test_the_time_of_day_by_any_name(project):
    project.write("second/value.h", "#define JOIN(a, b) a##b\n#define VALUE JOIN(__TI, ME__)[7]\n")
    assert not any("hit by files" in launch(project, "-ptx", "-Isecond", "k.cu") for _ in "12")


def test_what_the_steps_cannot_reproduce_goes_to_nvcc(project):
    command = ["kbuild-nvcc", project.nvcc, "-x", "cu", "-ptx", "-DVALUE=1", "-o", "piped.ptx"]
    project.write("includes.cu", '#include "/dev/stdin"')
    for source in ("/dev/stdin", "includes.cu"):
        with open(project.write("input", KERNEL)) as stream:
            subprocess.run(
                [*command, source], cwd=project.root, env=os.environ | project.environment, stdin=stream, check=True
            )
        assert b".entry" in project.read("piped.ptx")
    for _ in "12":
        project.write("listed", "")
        launch(project, "-ptx", "-Isecond", "k.cu", DEPENDENCIES_OUTPUT="listed")
        assert b"second/value.h" in project.read("listed")


def test_it_rejects_what_this_nvcc_rejects(project, release):
    project.nvcc = release("12.8", nvcc=True).nvcc
    launch(project, "-ptx", "-Isecond", "k.cu")
    launch(project, "-ptx", "-Isecond", "--jobserver", "k.cu", status=1)
    launch(project, "-ptx", "-Isecond", "k.cu", status=1, TMPDIR=project.root / "absent")


@pytest.mark.parametrize(
    ("flags", "variables"), [(["-dc"], {}), (["-c"], {"NVCC_APPEND_FLAGS": "-rdc=true"}), (["-c", "-ewp"], {})]
)
def test_objects_that_link_under_nvcc_link(project, toolkit, flags, variables):
    """Each has no external definition, so nvcc draws its module id at random."""
    project.write("instance.cu", INSTANCE)
    # Under -ewp, one instance cannot be in two objects.
    last = 3 if "-ewp" in flags else 2
    for number, output, kept in ((1, "same.o", "one.o"), (2, "same.o", "two.o"), (last, "other.o", "three.o")):
        project.write("n.h", f"#define N {number}")
        launch(project, *flags, "-Xcompiler=-fPIC", "instance.cu", "-o", output, **variables)
        (project.root / output).rename(project.root / kept)
    libraries = [f"-L{folder}" for folder in toolkit.library_dirs]
    project.run("-shared", "-Xcompiler=-fPIC", *libraries, "one.o", "two.o", "three.o", command=[toolkit.nvcc])


def test_ir_for_the_linker_has_todays_lines(project):
    flags = ("-fatbin", "-rdc=true", "-gencode=arch=compute_80,code=lto_80", "-DVALUE=1", "k.cu")
    for lead in ("", "\n\n\n"):
        project.write("k.cu", lead + KERNEL)
        launch(project, *flags, "-o", "ours")
        project.run(*flags, "-o", "theirs", command=[project.nvcc])
        assert project.read("ours") == project.read("theirs")


def test_a_full_temporary_folder_leaves_nothing_cut_in_the_cache(project, tmp_path):
    if not can_mount():
        pytest.skip("it needs a mount of its own")
    for folder in ("kept", "small"):
        (project.root / folder).mkdir()
    flags = ("-cubin", "-Isecond", "k.cu")
    project.run(*flags, "--keep", "--keep-dir=kept", "-o", "good", command=[project.nvcc])
    pages = sum(-(-path.stat().st_size // 4096) for path in (project.root / "kept").iterdir())
    mount = 'mount -t tmpfs -o size=$0k none "$TMPDIR" && exec "$@"'
    for room in range(pages + 1, pages + 7, 2):
        cramped = ["unshare", "-rm", "sh", "-c", mount, str(4 * room), "kbuild-nvcc", project.nvcc]
        project.run(*flags, command=cramped, TMPDIR=project.root / "small", status=None)
    launch(project, *flags)
    assert project.read("k.cubin") == project.read("good")


def test_a_later_run_clears_the_scratch_folder_of_a_killed_one(project):
    (temporary := project.root / "tmp").mkdir()
    with project.start("-c", "-Isecond", "k.cu", command=["kbuild-nvcc", project.nvcc], TMPDIR=temporary) as process:
        wait_until(lambda: any(temporary.glob("*/*.ii")), "the preprocessor")
        process.send_signal(signal.SIGSTOP)
        (mine := temporary / "kbuild-mine").mkdir()
        for folder in temporary.iterdir():
            os.utime(folder, (0, 0))
        project.run("cache", "prune", TMPDIR=temporary)
        assert len(list(temporary.iterdir())) == 2, "its owner lives"
        process.kill()
    time.sleep(0.5)
    for folder in temporary.iterdir():
        os.utime(folder, (0, 0))
    launch(project, "-ptx", "-Isecond", "k.cu", TMPDIR=temporary)
    assert list(temporary.iterdir()) == [mine]


def test_hits_in_new_folders_keep_the_cache_to_its_limit(project):
    project.environment["KBUILD_CACHE_MAX_SIZE"] = "100K"
    project.write("host.cpp", "int f() { return 1; }")
    for number in range(14):
        other = project.elsewhere(f"other{number}")
        other.run("-c", "host.cpp", command=["kbuild-nvcc", project.nvcc])
    assert sum(path.stat().st_size for path in project.cache.rglob("*") if path.is_file()) < 101 << 10


def test_cuda_home_goes_before_the_path_and_kbuilds_own_nvcc_comes_last(project, toolkit, release):
    older = release("12.8", nvcc=True)
    path = f"{toolkit.nvcc.parent}:{os.environ['PATH']}"
    assert "release 12.8" in project.run("--version", command=["kbuild-nvcc"], PATH=path, CUDA_HOME=older.root).stdout
    for command in (["kbuild-nvcc"], ["kbuild-nvcc", "nvcc"]):
        assert f"release {toolkit.release}" in project.run("--version", command=command).stdout
