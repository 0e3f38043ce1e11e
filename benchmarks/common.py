"""Provides what the benchmarks share: the corpus of real kernels, samples of it, and functions that time a command."""

from __future__ import annotations

import compileall
import ctypes
import json
import os
import random
import resource
import shutil
import statistics
import subprocess
import sys
import tarfile
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import kbuild
from kbuild.cuda import releases, targets
from kbuild.project.manifest.model import Entry
from kbuild.system import procfs

# The benchmarks use the tests' servers and generators.
sys.path.append(str(Path(__file__).parent.parent / "tests"))

# An installed package has bytecode, so compile it here even if PYTHONDONTWRITEBYTECODE is set.
compileall.compile_dir(Path(kbuild.__file__).parent, quiet=2)

# Daemons, such as paused compilers and sccache's server, then become this process's children, and their time counts.
_PR_SET_CHILD_SUBREAPER = 36
ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)

KBUILD = [sys.executable, "-m", "kbuild"]
WORK = Path(os.environ.get("KBUILD_BENCH_DIR") or Path(__file__).with_name(".work")).absolute()
SMALL = 12_000  # the size in bytes of a kernel source that compiles quickly
_FLASHINFER_VERSION = "0.7.4"


def corpus() -> Path:
    """Returns the folder of FlashInfer's source release (Apache-2.0), which it downloads on first use."""
    root = WORK / f"flashinfer_python-{_FLASHINFER_VERSION}"
    if not root.exists():
        options = ["--no-deps", "--no-binary", "flashinfer-python", "--dest", str(WORK)]
        subprocess.run(
            [sys.executable, "-m", "pip", "download", *options, f"flashinfer-python=={_FLASHINFER_VERSION}"], check=True
        )
        with tarfile.open(f"{root}.tar.gz") as archive:
            archive.extractall(WORK / "partial", filter="data")
        (WORK / "partial" / root.name).rename(root)
    return root


def manifests(root: Path) -> list[Path]:
    """Returns the manifests of the corpus, or of a sample of it."""
    package = root / "flashinfer"
    return sorted([*package.rglob("build.json"), *package.rglob("build.test.json")])


def fresh(name: str) -> Path:
    """Empties or creates the work folder with this name, and returns its path."""
    shutil.rmtree(WORK / name, ignore_errors=True)
    (WORK / name).mkdir(parents=True)
    return WORK / name


def _copy_entries(manifest_path: Path, entries: Sequence[Mapping[str, Any]], destination: Path) -> None:
    """Copies the entries' sources, and every header under the manifest's folder."""
    package = manifest_path.parent
    files = [path.relative_to(package) for path in package.rglob("*") if path.suffix in (".h", ".cuh")]
    for entry in entries:
        files += entry["sources"]
    for file in files:
        (destination / file).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(package / file, destination / file)


def sample(name: str, count: int, max_bytes: int = 1 << 30, excluded_target: str = "") -> Path:
    """Makes a tree with a seeded random choice of the corpus's entries, each in the package that it came from.

    `max_bytes` limits the size of a kernel's source. It shortens the set-up of benchmarks that compile nothing.
    """
    root = fresh(name)
    corpus_root = corpus()
    manifest_by_path = {path: json.loads(path.read_bytes()) for path in manifests(corpus_root)}
    candidates = []
    for path, manifest in manifest_by_path.items():
        for entry in manifest["libraries"]:
            size = (path.parent / entry["sources"][0]).stat().st_size
            if size <= max_bytes and entry["arch"] != excluded_target:
                candidates.append((path, entry))
    chosen_entries = random.Random(0).sample(candidates, count)
    for path, manifest in manifest_by_path.items():
        if entries := [entry for entry_path, entry in chosen_entries if entry_path == path]:
            folder = root / path.parent.relative_to(corpus_root)
            _copy_entries(path, entries, folder)
            (folder / path.name).write_text(json.dumps({**manifest, "libraries": entries}, indent=2))
    return root


def nvcc_flags(manifest: Mapping[str, Any], entry: Mapping[str, Any], release: tuple[int, ...]) -> list[str]:
    """Returns an entry's flags on a release, worked out without kbuild."""
    flags = list(manifest["arch_flags"][entry["arch"]])
    for section in (manifest["common"], entry):
        flags += section["nvcc_flags"]
        for conditional in section["nvcc_flags_if"]:
            condition = conditional["cuda"]  # such as ">=12.9" or "==12.8"
            bound = tuple(map(int, condition[2:].split(".")))
            applies = release >= bound if condition.startswith(">") else release == bound
            if applies:
                flags += conditional["flags"]
    return flags


class Timing(NamedTuple):
    """Holds the wall time, the peak memory and the output of one command."""

    seconds: float
    peak_mib: float  # of the largest process
    output: str


def timed(
    command: Sequence[object], cwd: Path, environment: Mapping[str, object] = {}, ok: Sequence[int] = (0,)
) -> Timing:
    """Runs a command and measures it. Ends the benchmark if the command's exit status is not in `ok`."""
    variables = {**os.environ, **{name: str(value) for name, value in environment.items()}}
    log = WORK / f"last-{os.getpid()}.log"
    with log.open("wb") as stream:
        start = time.perf_counter()
        process = subprocess.Popen(list(map(str, command)), cwd=cwd, env=variables, stdout=stream, stderr=stream)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
    process.returncode = os.waitstatus_to_exitcode(status)
    output = log.read_text(errors="replace")
    if process.returncode not in ok:
        sys.exit(f"{command} ended with {process.returncode}:\n{output[-3000:]}")
    return Timing(seconds, usage.ru_maxrss / 1024, output)


def children_cpu_seconds() -> float:
    """Returns the user and system time of all the child processes that have ended."""
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def seconds_of(pid: int) -> float:
    """Returns the CPU time of a process, and of the children that it has waited for."""
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return sum(map(int, fields[11:15])) / os.sysconf("SC_CLK_TCK")


def total_cpu_seconds() -> float:
    """Returns the CPU time of every process that this one has started, also of those that left it and still run."""
    seconds = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    return seconds + sum(map(seconds_of, procfs.children(os.getpid())))


def cpu_seconds(command: Sequence[object], cwd: Path, cache: Path, ok: Sequence[int] = (0,)) -> float:
    """Runs a command with this cache folder, and returns the CPU time of all the processes that worked for it."""
    before = total_cpu_seconds()
    timed(command, cwd, {"KBUILD_CACHE_DIR": cache}, ok)
    return total_cpu_seconds() - before


def released(commit: str) -> list[str]:
    """Unpacks kbuild as it was at a commit, and returns the command line that runs that version."""
    folder = fresh(f"kbuild-{commit}")
    archive = subprocess.check_output(["git", "archive", commit, "src"], cwd=Path(__file__).parent.parent)
    subprocess.run(["tar", "x", "-C", folder], input=archive, check=True)
    compileall.compile_dir(folder, quiet=2)
    return ["env", f"PYTHONPATH={folder}/src", *KBUILD]


def nvcc_command(nvcc: str, entry: Entry) -> list[object]:
    """Returns the command that compiles the entry's first source to a cubin. Run it in the manifest's folder."""
    words = [*entry.flags.on(releases.known()[-1]), *(f"-I{folder}" for folder in entry.include_dirs)]
    return [nvcc, "-cubin", targets.gencode(entry.arch), *words, entry.sources[0].path, "-o", WORK / "k.cubin"]


def median_seconds(runs: int, measure: Callable[[], Timing]) -> float:
    return statistics.median(measure().seconds for _ in range(runs))


def report(name: str, kbuild_seconds: float, peer: str, peer_seconds: float) -> None:
    """Prints kbuild's time beside a peer's, with their ratio."""
    ratio = kbuild_seconds / peer_seconds
    print(f"{name}: kbuild {kbuild_seconds:.3f} s, {peer} {peer_seconds:.3f} s, ratio {ratio:.3f}", flush=True)
