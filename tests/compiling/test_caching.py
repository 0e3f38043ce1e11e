"""The cache is never stale and never stuck. Wrappers around the real nvcc count its runs and inject faults."""

import os
import resource
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from conftest import KBUILD, REPOSITORY
from servers import wait_until

SOURCE = '#include <value.h>\nextern "C" __global__ void k(int* p) { *p = VALUE; }\n'
COMPUTED = SOURCE.replace("#include <value.h>", "#define NAME <value.h>\n#include NAME")


@pytest.fixture
def project(project, toolkit):
    project.write("k.cu", SOURCE)
    project.write("second/value.h", "#define VALUE 1")
    project.manifest(include_dirs=["first", "second"])
    return project


@pytest.fixture
def wrapper(project, toolkit):
    def written(before="", after=""):
        body = f'case "$*" in *-cubin*) ;; *) exec {toolkit.nvcc} "$@";; esac\necho $$ >> {project.root}/runs\n'
        return f"""--nvcc={project.script("nvcc", f'{body}{before}{os.linesep}{toolkit.nvcc} "$@" || exit{os.linesep}{after}')}"""

    return written


def runs(project):
    return list(map(int, project.read("runs").split())) if (project.root / "runs").exists() else []


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


@pytest.mark.parametrize("engine", ["nvcc", "nvrtc"])
@pytest.mark.parametrize("source", [SOURCE, COMPUTED], ids=["plain", "known only to the compiler"])
def test_an_edited_or_shadowed_header_is_a_miss(engine, source, project):
    project.write("k.cu", source)
    cubins = [project.build("--engine", engine)[1]]
    for header in ("second/value.h", "first/value.h"):
        project.write(header, f"#define VALUE {len(cubins) + 1}")
        status, cubin = project.build("--engine", engine)
        assert (status, cubin in cubins) == ("compiled", False)
        assert project.build("--engine", engine) == ("cached", cubin)
        cubins.append(cubin)


def test_a_header_that_shadows_one_of_the_toolkits_is_a_miss(project):
    project.build()
    project.write("first/vector_types.h", "#include_next <vector_types.h>\n")
    assert project.build()[0] == "compiled"


def test_an_edited_system_header_is_a_miss(project, tmp_path):
    header = tmp_path / "system.h"
    project.write("second/value.h", f'#define NAME "{header}"\n#include NAME')
    for value in (1, 2):
        header.write_text(f"#define VALUE {value}")
        assert project.build()[0] == "compiled"


def test_an_edit_during_the_compile_poisons_nothing(project, wrapper, toolkit):
    """The compiler sees another header than the one digested, which is back in place by the time it ends."""
    swap = 'if [ ! -e done ]; then echo "#define VALUE 2" > second/value.h; fi'
    nvcc = wrapper(swap, 'if [ ! -e done ]; then printf "#define VALUE 1" > second/value.h; touch done; fi')
    assert project.build(nvcc)[1] == project.build(nvcc)[1] == project.by_hand(toolkit, "-Isecond")


def test_a_toolkit_upgraded_in_place_is_a_miss(project, toolkit):
    copy = project.root / "cuda"
    shutil.copytree(toolkit.root / "bin", copy / "bin")
    for name in ("include", "lib", "nvvm"):
        (copy / name).symlink_to(toolkit.root / name)
    project.build()
    assert project.build("--nvcc=cuda/bin/nvcc")[0] == "cached", "identity is content, not place"
    with open(copy / "bin/ptxas", "ab") as stream:
        stream.write(b"a patch")
    assert project.build("--nvcc=cuda/bin/nvcc")[0] == "compiled"


def test_a_host_compiler_upgraded_in_place_is_a_miss(project):
    for version in (1, 2):
        project.script("bin/gcc", f'exec {shutil.which("gcc")} "$@" # {version}')
        assert project.build(PATH=f"{project.root}/bin:{os.environ['PATH']}")[0] == "compiled"


@pytest.mark.parametrize(
    ("name", "value"),
    [("NVCC_APPEND_FLAGS", "-DX"), ("NVCC_PREPEND_FLAGS", "-DX"), ("NVCC_CCBIN", "g++"), ("CPATH", "third")],
)
def test_the_compilers_variables_are_in_the_key(name, value, project):
    project.build()
    assert project.json("compile", "--why", **{name: value})["entries"][0]["why"].startswith(f"{name} changed")


def test_why_names_what_changed(project):
    assert "not built before" in project.run("compile", "--why").stdout
    project.write("second/value.h", "#define VALUE 2")
    project.write("options", "-DA")
    project.manifest(include_dirs=["first", "second"], flags=["--options-file", "options"])
    assert "second/value.h changed; the flag -DA was added" in project.run("compile", "--why").stdout


def test_a_second_checkout_hits_unless_the_path_is_in_the_cubin(project, wrapper, toolkit):
    nvcc = wrapper()
    cubin = project.build(nvcc)[1]
    assert project.elsewhere().build(nvcc) == ("cached", cubin)
    assert len(runs(project)) == 1
    for index, (source, flags) in enumerate(
        [(SOURCE, ["-lineinfo"]), ("namespace { __device__ int v; }\n#define VALUE v++\n" + SOURCE[18:], [])]
    ):
        project.write("k.cu", source)
        project.manifest(include_dirs=["second"], flags=flags)
        assert [project.build()[0] for _ in "12"] == ["compiled", "cached"]
        other = project.elsewhere(f"other{index}")
        assert other.build() == ("compiled", other.by_hand(toolkit, *flags, "-Isecond"))


def test_a_source_that_reads_the_clock_is_never_a_hit(project):
    project.write("second/value.h", "#define VALUE __TIME__[7]")
    assert [project.build()[0] for _ in "12"] == ["compiled", "compiled"]


@pytest.mark.parametrize("suffix", ["cubin", "json", "deps"])
def test_a_damaged_entry_is_a_miss_and_is_mended(suffix, project):
    cubin = project.build()[1]
    (path,) = project.cache.glob(f"objects/*/*.{suffix}")
    sound = path.read_bytes()
    for damaged in (sound[:100], sound[:99] + bytes([sound[99] ^ 1]) + sound[100:]):
        path.write_bytes(damaged)
        assert project.build() == ("compiled", cubin)
    assert project.build() == ("cached", cubin)
    path.write_bytes(b"")
    assert "removed 1 damaged" in project.run("cache", "verify", status=1).stdout
    project.run("cache", "verify")


def test_sixteen_processes_compile_once(project, wrapper):
    nvcc = wrapper("sleep 1")
    processes = [project.start("compile", nvcc) for _ in range(16)]
    assert [(process.communicate(), process.returncode)[1] for process in processes] == [0] * 16
    assert len(runs(project)) == 1


def test_identical_entries_compile_once(project, wrapper):
    project.manifest({}, {"name": "twin"}, include_dirs=["second"])
    project.run("compile", wrapper())
    assert len(runs(project)) == 1


def test_a_killed_build_blocks_nothing(project, wrapper):
    nvcc = wrapper("if [ ! -e go ]; then exec sleep 60; fi")
    with project.start("compile", nvcc) as process:
        wait_until(lambda: runs(project), "the compiler")
        process.kill()
    project.write("go", "")
    assert project.build(nvcc)[0] == "compiled"
    wait_until(lambda: not is_alive(runs(project)[0]), "the compiler to end with kbuild", 5)


def test_a_stopped_holder_of_the_lock_is_not_waited_on_for_ever(project, wrapper):
    nvcc = wrapper("if [ ! -e go ]; then exec sleep 60; fi")
    with project.start("compile", nvcc) as process:
        wait_until(lambda: runs(project), "the compiler")
        project.write("go", "")
        assert project.build(nvcc, "--timeout=8")[0] == "compiled"
        assert process.poll() is None
        process.terminate()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_ends_the_compilers(number, project, wrapper):
    with project.start("compile", wrapper("sleep 600 & echo $! >> runs; wait")) as process:
        wait_until(lambda: len(runs(project)) == 2, "the compiler")
        process.send_signal(number)
        assert (process.communicate()[1].splitlines()[-1], process.returncode) == ("interrupted", 130)
    wait_until(lambda: not any(map(is_alive, runs(project))), "the compilers to end", 5)


def test_a_hung_compiler_times_out(project, wrapper):
    assert "stopped after 1 s" in project.run("compile", wrapper("sleep 600"), "--timeout=1", status=1).stdout


def faulty(project, condition, error):
    """Root ignores permissions, so the fault is injected where Python opens and changes files."""
    hook = f"""import errno, os, sys
def hook(event, arguments):
    writes = event in ("os.mkdir", "os.rename", "os.remove", "os.utime") or (event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR))
    path = str(arguments[0]) if writes else ""
    if path.startswith({str(project.cache)!r}) and {condition}:
        raise OSError(errno.{error}, os.strerror(errno.{error}))
sys.addaudithook(hook)
"""
    return {"PYTHONPATH": project.write("site/sitecustomize.py", hook).parent}


def test_a_read_only_cache_hits_and_a_miss_still_builds(project):
    cubin = project.build()[1]
    read_only = faulty(project, "True", "EROFS")
    assert project.build(**read_only) == ("cached", cubin)
    project.write("second/value.h", "#define VALUE 2")
    assert project.build("--out=out", **read_only)[1] != cubin
    assert "pass --out" in project.run("compile", status=2, **read_only).stderr


def test_a_full_disk_gives_a_build_or_an_error_and_leaves_no_entry(project, toolkit):
    assert "No space left" in project.run("compile", "--out=out", **faulty(project, "'.json' in path", "ENOSPC")).stderr
    environment = {**os.environ, **project.environment}
    limited = subprocess.run(
        [*KBUILD, "compile"],
        cwd=project.root,
        env=environment,
        capture_output=True,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000)),
    )
    assert (limited.returncode, "Traceback" in limited.stderr) == (1, False)
    assert project.build() == ("compiled", project.by_hand(toolkit, "-Isecond"))


def test_eviction_is_by_least_recent_use_and_spares_the_running_build(project):
    def build(value, **environment):
        project.write("second/value.h", f"#define VALUE {value}")
        time.sleep(0.02)
        return project.build(**environment)[0]

    assert [build(1), build(2), build(1)] == ["compiled", "compiled", "cached"]
    assert len(list(project.cache.glob("objects/*/*"))) <= 2 * (4 + 2)  # one each for cicc and ptxas
    while project.json("cache", "info")["entries"] == 2:
        project.run("cache", "prune", "--max-size", project.json("cache", "info")["bytes"] - 1)
    assert [build(1), build(3, KBUILD_CACHE_MAX_SIZE="1K"), build(3), build(1)] == [
        "cached",
        "compiled",
        "cached",
        "compiled",
    ]


def test_clearing_during_a_build_breaks_nothing(project, wrapper):
    project.manifest(*({"name": f"k{n}", "flags": [f"-DN={n}"]} for n in range(3)), include_dirs=["second"])
    nvcc = wrapper(f"if [ $(wc -l < runs) = 3 ]; then {sys.executable} -m kbuild cache clear; fi")
    entries = project.json("compile", nvcc, "-j1", status=0)["entries"]
    assert all(project.read(entry["outputs"][0]).startswith(b"\x7fELF") for entry in entries)


def test_clear_deletes_only_what_kbuild_made(project):
    shutil.rmtree(project.cache)
    project.build()
    assert (project.cache / "CACHEDIR.TAG").read_text().startswith("Signature: 8a477f597d28d172789f06886806bc55")
    foreign = [project.cache / "notes.txt", next(project.cache.glob("objects/*")) / "mine.cubin"]
    for path in foreign:
        path.write_text("mine")
    project.run("cache", "clear")
    assert {path for path in project.cache.rglob("*") if path.is_file()} == {*foreign, project.cache / "CACHEDIR.TAG"}


def test_random_steps_never_yield_a_stale_result(project, toolkit, release):
    script = [sys.executable, str(REPOSITORY / "benchmarks/stress.py")]
    assert "no wrong byte" in project.run(10, 1, toolkit.nvcc, release("12.8", nvcc=True).nvcc, command=script).stdout


def test_pruning_by_age_keeps_what_was_used_since(project):
    project.build()
    long_ago = time.time() - 10 * 86400
    project.write("second/value.h", "#define VALUE 2")
    for path in project.cache.glob("objects/*/*"):
        os.utime(path, (long_ago, long_ago))
    project.build()
    assert "Removed 0 entries" in project.run("cache", "prune", "--older-than=30").stdout
    assert "Removed 1 entry" in project.run("cache", "prune", "--older-than=5").stdout
    assert project.build()[0] == "cached"


def test_a_toolkit_behind_a_link_is_still_the_toolkit(project, toolkit):
    project.write("k.cu", "#include <cuda/std/cstdint>\n" + SOURCE)
    project.link("cuda", toolkit.root)
    wrapper = project.script("nvcc", f'exec {toolkit.nvcc} "$@"')
    script = f"""from kbuild.nvcc.toolkits import discover, toolkit
from pathlib import Path
discover.candidates = lambda: [toolkit.assemble([Path("cuda").absolute()], "CUDA_HOME", Path("{wrapper}"))]
import kbuild
print(kbuild.compile()[0].status)"""
    assert [project.run("-c", script, command=[sys.executable]).stdout for _ in "12"] == ["compiled\n", "cached\n"]
    project.write("first/vector_types.h", "#include_next <vector_types.h>\n")
    assert project.run("-c", script, command=[sys.executable]).stdout == "compiled\n"
