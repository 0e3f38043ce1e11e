"""What a real commit costs with the ladder, beside plain nvcc.

usage: bench_replay.py ggml|GPUMD NVCC [PAIRS]
       bench_replay.py light NVCC

For a seeded sample of (commit, stale unit), it builds the unit cold before the commit and again after it. nvcc builds
both too, and the cubins must be the same. It resumes where it stopped; delete its .jsonl file to start again.
With `light`, it builds units of the corpus beside the last release that had no ladder.
"""

from __future__ import annotations

import collections
import json
import random
import struct
import sys
from pathlib import Path
from typing import Any

from common import KBUILD, WORK, cpu_seconds, fresh, manifests, released, report, sample
from histories import HISTORIES, History

from kbuild.nvcc.toolkits import libraries
from kbuild.nvcc.toolkits.discover import given_nvcc

_TARGET = "sm_89"
_LIBRARIES = ("cublas", "cufft", "curand", "cusolver", "cusparse")
_WITHOUT_THE_LADDER = "db32b77"
_EXECUTABLE = 4


def _machine_code(cubin: bytes) -> list[bytes]:
    start, count = struct.unpack_from("<Q", cubin, 40)[0], struct.unpack_from("<H", cubin, 60)[0]
    sections = struct.iter_unpack("<8xQ8xQQ24x", cubin[start : start + 64 * count])
    return sorted(cubin[offset : offset + size] for flags, offset, size in sections if flags & _EXECUTABLE)


def _build(history: History, commit: str, unit: str, nvcc: str, cache: Path) -> dict[str, Any] | None:
    """None if nvcc cannot build it."""
    tree, out = WORK / f"replay-{history.name}", fresh(f"replay-{history.name}-out")
    history.lay_out(commit, tree)
    (tree / "build.json").write_text(history.manifest([unit], [_TARGET], "12.0"))
    folders = [
        *(f"-I{one}" for one in history.include_dirs),
        f"-isystem={libraries.include_dir(given_nvcc(nvcc).release)}",
    ]
    plain = [nvcc, "-cubin", f"-arch={_TARGET}", *history.flags, *folders, unit, "-o", out / "nvcc"]
    theirs = cpu_seconds(plain, tree, cache, ok=range(256))
    if not (out / "nvcc").exists():
        return None
    command = [*KBUILD, "compile", f"--nvcc={nvcc}", "--engine=nvcc", "--out", out, "--format=json"]
    ours = cpu_seconds(["sh", "-c", '"$@" > result.json', "sh", *command], tree, cache)
    (entry,) = json.loads((tree / "result.json").read_bytes())["entries"]
    built, expected = (tree / entry["outputs"][0]).read_bytes(), (out / "nvcc").read_bytes()
    # A module id that ends in nvcc's process id is in the names of some symbols, and nowhere else.
    if varies := built != expected:
        cpu_seconds(plain, tree, cache)
        if (out / "nvcc").read_bytes() == expected or _machine_code(built) != _machine_code(expected):
            sys.exit(f"{commit} {unit}: the cubin is not nvcc's")
    return {"kbuild": ours, "nvcc": theirs, "rung": entry.get("rung", "compiled"), "varies": varies}


def replay(history: History, nvcc: str, count: int) -> None:
    libraries.install(given_nvcc(nvcc).release, _LIBRARIES, print)
    pairs, log = history.stale_pairs(), WORK / f"replay-{history.name}.jsonl"
    random.Random(0).shuffle(pairs)
    rows = [json.loads(line) for line in log.read_text().splitlines()] if log.exists() else []
    for commit, unit in pairs[len(rows) :]:
        if sum(bool(row["after"]) for row in rows) >= count:
            break
        cache = fresh(f"replay-{history.name}-cache")
        # A user's cache has the compilers' digests, which are taken once.
        _warm_up(nvcc, cache, KBUILD)
        before = _build(history, f"{commit}^", unit, nvcc, cache)
        rows.append(
            {
                "commit": commit,
                "unit": unit,
                "before": before,
                "after": before and _build(history, commit, unit, nvcc, cache),
            }
        )
        print(rows[-1], flush=True)
        with log.open("a") as stream:
            print(json.dumps(rows[-1]), file=stream)
    built = [row for row in rows if row["after"]]
    print(f"{len(built)} of {len(pairs)} stale pairs; nvcc could not build {len(rows) - len(built)} others")
    print(
        f"all cubins are nvcc's; for {sum(row['after']['varies'] for row in built)}, two runs of nvcc differ in names"
    )
    for name, side in (("cold", "before"), ("after the commit", "after")):
        report(name, sum(row[side]["kbuild"] for row in built), "nvcc", sum(row[side]["nvcc"] for row in built))
    for rung, number in collections.Counter(row["after"]["rung"] for row in built).most_common():
        alike = [row["after"] for row in built if row["after"]["rung"] == rung]
        report(f"  {number} {rung}", sum(one["kbuild"] for one in alike), "nvcc", sum(one["nvcc"] for one in alike))


def _warm_up(nvcc: str, cache: Path, kbuild: list[str]) -> None:
    tree = cache.with_name(f"{cache.name}-warm-up")
    tree.mkdir(exist_ok=True)
    (tree / "k.cu").write_text("__global__ void k() {}")
    kernel = {"name": "k", "sources": ["k.cu"], "targets": [_TARGET], "min_cuda": "12.0"}
    (tree / "build.json").write_text(json.dumps({"schema": "kbuild/1", "kernels": [kernel]}))
    cpu_seconds([*kbuild, "compile", f"--nvcc={nvcc}", "--engine=nvcc"], tree, cache)


def light(nvcc: str) -> None:
    tree, sides = sample("light", 24), {"ours": KBUILD, "theirs": released(_WITHOUT_THE_LADDER)}
    caches = {name: fresh(f"light-{name}") for name in sides}
    for name, kbuild in sides.items():
        _warm_up(nvcc, caches[name], kbuild)
    for title in ("cold", "after a real change"):
        seconds = dict.fromkeys(sides, 0.0)
        # Package by package, so that both meet the same load.
        for manifest in manifests(tree):
            for name, kbuild in sides.items():
                command = [*kbuild, "compile", manifest, f"--nvcc={nvcc}", "--engine=nvcc", "--jobs=1"]
                seconds[name] += cpu_seconds(command, tree, caches[name])
        report(title, seconds["ours"], _WITHOUT_THE_LADDER, seconds["theirs"])
        for source in (path for path in tree.rglob("*.cu") if "__global__" in path.read_text()):
            source.write_text(f"{source.read_text()}\n__global__ void added(int* p) {{ *p = 1; }}\n")


if __name__ == "__main__":
    if sys.argv[1] == "light":
        light(sys.argv[2])
    else:
        replay(HISTORIES[sys.argv[1]], sys.argv[2], int(sys.argv[3]) if sys.argv[3:] else 30)
