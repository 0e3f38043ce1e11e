"""Measures what a project's real commits cost with `kbuild compile`, beside plain nvcc.

For a seeded sample of (commit, stale unit), it builds the unit cold before the commit and again after it. nvcc builds
both too, and the cubins must be the same. It resumes where it stopped; delete its .jsonl file to start again.
"""

from __future__ import annotations

import argparse
import collections
import json
import random
import struct
import sys
from pathlib import Path
from typing import Any

from common import KBUILD, WORK, cpu_seconds, fresh, report
from user_project import Project, Unit

from kbuild.nvcc.toolkits import libraries
from kbuild.nvcc.toolkits.discover import toolkit_from_nvcc_option

_TARGET = "sm_89"
_LIBRARIES = ("cublas", "cufft", "curand", "cusolver", "cusparse")
_EXECUTABLE = 4


def _machine_code(cubin: bytes) -> list[bytes]:
    """Returns the contents of a cubin's executable sections."""
    (start,) = struct.unpack_from("<Q", cubin, 40)
    (count,) = struct.unpack_from("<H", cubin, 60)
    sections = struct.iter_unpack("<8xQ8xQQ24x", cubin[start : start + 64 * count])
    return sorted(cubin[offset : offset + size] for flags, offset, size in sections if flags & _EXECUTABLE)


def _build(project: Project, commit: str, unit: Unit, nvcc: str, cache: Path) -> dict[str, Any] | None:
    """Builds a unit with both tools, and returns their times, or None if nvcc cannot build it."""
    tree = project.tree
    out = fresh(f"replay-{project.name}-out")
    project.move_to(commit)
    project.write_manifest([unit], [_TARGET], "12.0")
    folders = [f"-I{folder}" for folder in unit.include_dirs]
    folders.append(f"-isystem={libraries.include_dir(toolkit_from_nvcc_option(nvcc).release)}")
    plain = [nvcc, "-cubin", f"-arch={_TARGET}", *unit.flags, *folders, unit.source, "-o", out / "nvcc"]
    nvcc_seconds = cpu_seconds(plain, tree, cache, ok=range(256))
    if not (out / "nvcc").exists():
        return None
    command = [*KBUILD, "compile", "build.json", f"--nvcc={nvcc}", "--engine=nvcc", "--out", out, "--format=json"]
    kbuild_seconds = cpu_seconds(["sh", "-c", '"$@" > result.json', "sh", *command], tree, cache)
    (entry,) = json.loads((tree / "result.json").read_bytes())["entries"]
    built = (tree / entry["outputs"][0]).read_bytes()
    expected = (out / "nvcc").read_bytes()
    # A module id that ends in nvcc's process id is in the names of some symbols, and nowhere else.
    if varies := built != expected:
        cpu_seconds(plain, tree, cache)
        if (out / "nvcc").read_bytes() == expected or _machine_code(built) != _machine_code(expected):
            sys.exit(f"{commit} {unit.source}: the cubin is not nvcc's")
    return {"kbuild": kbuild_seconds, "nvcc": nvcc_seconds, "rung": entry.get("rung", "compiled"), "varies": varies}


def _warm_up(nvcc: str, cache: Path) -> None:
    """Has the cache take the compilers' digests, as a user's did long ago."""
    tree = fresh(f"{cache.name}-warm-up")
    (tree / "k.cu").write_text("__global__ void k() {}")
    kernel = {"name": "k", "sources": ["k.cu"], "targets": [_TARGET], "min_cuda": "12.0"}
    (tree / "build.json").write_text(json.dumps({"schema": "kbuild/1", "kernels": [kernel]}))
    cpu_seconds([*KBUILD, "compile", f"--nvcc={nvcc}", "--engine=nvcc"], tree, cache)


def _report(title: str, results: list[dict[str, Any]]) -> None:
    report(title, sum(result["kbuild"] for result in results), "nvcc", sum(result["nvcc"] for result in results))


def replay(project: Project, nvcc: str, count: int) -> None:
    libraries.install(toolkit_from_nvcc_option(nvcc).release, _LIBRARIES, print)
    pairs = project.stale_pairs()
    random.Random(0).shuffle(pairs)
    log = WORK / f"replay-{project.name}.jsonl"
    rows = [json.loads(line) for line in log.read_text().splitlines()] if log.exists() else []
    for commit, unit in pairs[len(rows) :]:
        if sum(bool(row["after"]) for row in rows) >= count:
            break
        cache = fresh(f"replay-{project.name}-cache")
        _warm_up(nvcc, cache)
        before = _build(project, f"{commit}^", unit, nvcc, cache)
        after = _build(project, commit, unit, nvcc, cache) if before else None
        rows.append({"commit": commit, "unit": unit.source, "before": before, "after": after})
        print(rows[-1], flush=True)
        with log.open("a") as stream:
            print(json.dumps(rows[-1]), file=stream)
    built = [row for row in rows if row["after"]]
    rebuilds = [row["after"] for row in built]
    print(f"{len(built)} of {len(pairs)} stale pairs; nvcc could not build {len(rows) - len(built)} others")
    print(f"all cubins are nvcc's; for {sum(result['varies'] for result in rebuilds)}, nvcc's own runs differ in names")
    _report("cold", [row["before"] for row in built])
    _report("after the commit", rebuilds)
    for rung, number in collections.Counter(result["rung"] for result in rebuilds).most_common():
        _report(f"  {number} {rung}", [result for result in rebuilds if result["rung"] == rung])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    Project.add_arguments(parser)
    parser.add_argument("nvcc")
    parser.add_argument("--pairs", type=int, default=30)
    arguments = parser.parse_args()
    replay(Project(arguments.checkout, arguments.compile_commands), arguments.nvcc, arguments.pairs)
