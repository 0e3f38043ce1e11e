"""What the benchmarks share: the corpus, a sample of it, and a stopwatch."""

from __future__ import annotations

import compileall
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

# The tests' servers and generators serve here too.
sys.path.append(str(Path(__file__).parent.parent / "tests"))

# As an installed package is, also where PYTHONDONTWRITEBYTECODE is set.
compileall.compile_dir(Path(kbuild.__file__).parent, quiet=2)

KBUILD = [sys.executable, "-m", "kbuild"]
WORK = Path(os.environ.get("KBUILD_BENCH_DIR") or Path(__file__).with_name(".work")).absolute()
SMALL = 12_000
_RELEASE = "0.7.4"


def corpus() -> Path:
    """FlashInfer's source release (Apache-2.0), downloaded on first use."""
    root = WORK / f"flashinfer_python-{_RELEASE}"
    if not root.exists():
        options = ["--no-deps", "--no-binary", "flashinfer-python", "--dest", str(WORK)]
        subprocess.run(
            [sys.executable, "-m", "pip", "download", *options, f"flashinfer-python=={_RELEASE}"], check=True
        )
        with tarfile.open(f"{root}.tar.gz") as archive:
            archive.extractall(WORK / "partial", filter="data")
        (WORK / "partial" / root.name).rename(root)
    return root


def manifests(root: Path) -> list[Path]:
    return sorted(path for name in ("build.json", "build.test.json") for path in (root / "flashinfer").rglob(name))


def fresh(name: str) -> Path:
    shutil.rmtree(WORK / name, ignore_errors=True)
    (WORK / name).mkdir(parents=True)
    return WORK / name


def sample(name: str, count: int, largest: int = 1 << 30, without: str = "") -> Path:
    """A tree with a seeded random choice of the corpus's entries, each in its own package.

    `largest` bounds a kernel's bytes. It shortens the set-up of benchmarks in which nothing is compiled.
    `without` is a target to leave out.
    """
    root, source = fresh(name), corpus()
    loaded = {path: json.loads(path.read_bytes()) for path in manifests(source)}
    everything = [
        (path, entry)
        for path, data in loaded.items()
        for entry in data["libraries"]
        if (path.parent / entry["sources"][0]).stat().st_size <= largest and entry["arch"] != without
    ]
    chosen = random.Random(0).sample(everything, count)
    for path, data in loaded.items():
        if entries := [entry for home, entry in chosen if home == path]:
            folder = root / path.parent.relative_to(source)
            headers = [p.relative_to(path.parent) for p in path.parent.rglob("*") if p.suffix in (".h", ".cuh")]
            for file in (*headers, *(file for entry in entries for file in entry["sources"])):
                (folder / file).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(path.parent / file, folder / file)
            (folder / path.name).write_text(json.dumps({**data, "libraries": entries}, indent=2))
    return root


def nvcc_flags(manifest: Mapping[str, Any], entry: Mapping[str, Any], release: tuple[int, ...]) -> list[str]:
    """An entry's flags, worked out without kbuild."""
    flags = list(manifest["arch_flags"][entry["arch"]])
    for part in (manifest["common"], entry):
        flags += part["nvcc_flags"]
        for item in part["nvcc_flags_if"]:
            named = tuple(map(int, item["cuda"][2:].split(".")))
            flags += item["flags"] if release == named or (item["cuda"][0] == ">" and release > named) else []
    return flags


class Timing(NamedTuple):
    seconds: float
    peak_mib: float  # of the largest process
    output: str


def timed(
    command: Sequence[object], cwd: Path, environment: Mapping[str, object] = {}, ok: Sequence[int] = (0,)
) -> Timing:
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


def cpu_seconds(command: Sequence[object], cwd: Path, cache: Path, ok: Sequence[int] = (0,)) -> float:
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    timed(command, cwd, {"KBUILD_CACHE_DIR": cache}, ok)
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before


def released(commit: str) -> list[str]:
    """The command line of a released kbuild."""
    folder = fresh(f"kbuild-{commit}")
    archive = subprocess.check_output(["git", "archive", commit, "src"], cwd=Path(__file__).parent.parent)
    subprocess.run(["tar", "x", "-C", folder], input=archive, check=True)
    compileall.compile_dir(folder, quiet=2)
    return ["env", f"PYTHONPATH={folder}/src", *KBUILD]


def nvcc_command(nvcc: str, entry: Entry) -> list[object]:
    """The device pass of the entry's first source, to be run in its manifest's folder."""
    words = [*entry.flags.on(releases.known()[-1]), *(f"-I{folder}" for folder in entry.include_dirs)]
    return [nvcc, "-cubin", targets.gencode(entry.arch), *words, entry.sources[0].path, "-o", WORK / "k.cubin"]


def median(runs: int, measure: Callable[[], Timing]) -> float:
    return statistics.median(measure().seconds for _ in range(runs))


def report(name: str, ours: float, peer: str, theirs: float) -> None:
    print(f"{name}: kbuild {ours:.3f} s, {peer} {theirs:.3f} s, ratio {ours / theirs:.3f}", flush=True)
