"""Locks the real projects, and grades a cold `check` of the lock in another checkout that has no toolkit.

usage: bench_lock.py [PROJECT...]
       bench_lock.py --cost [PROJECT...]

It takes about half an hour on two cores, and resumes from its cache. It exits 1 unless every unit is exact.
The labels are of `nvcc -cubin`, and a proof covers the host pass too; `host_pass_fails_on` is where `nvcc -c` differs.

Each unit is a program of its own, from a command that builds a second target too. With --cost, it times a cold lock on
the newest release, beside the last released kbuild that neither linked nor knew of the command.
"""

from __future__ import annotations

import json
import os
import shutil
import sys
from collections import Counter
from pathlib import Path
from typing import Any

import projects
from common import KBUILD, WORK, cpu_seconds, fresh, released, report, timed

from kbuild.cuda import releases, targets

_WITHOUT_LINKING = "db32b77"


def _with_the_host_pass(unit: dict[str, Any]) -> dict[str, Any]:
    failing = set(unit.get("host_pass_fails_on", ()))
    return {**unit, "builds_on": set(unit["builds_on"]) - failing, "fails_on": set(unit["fails_on"]) | failing}


def _as_a_build(tree: Path) -> list[str]:
    """Writes the manifest that `init` would, and returns the selection of the labelled entries."""
    kernels = json.loads((tree / "labelled.json").read_bytes())["kernels"]
    selection = [f"built.json#{kernel['name']}_{kernel['targets'][0]}" for kernel in kernels]
    for kernel in kernels:
        kernel["targets"].append("sm_86" if kernel["targets"] == ["sm_80"] else "sm_80")
        kernel |= {"gencode": [list(map(targets.gencode, kernel["targets"]))], "linked_into": [kernel["name"]]}
    links = {kernel["name"]: [] for kernel in kernels}
    (tree / "built.json").write_text(json.dumps({"schema": "kbuild/1", "links": links, "kernels": kernels}, indent=1))
    return selection


def cost(wanted: list[str]) -> None:
    peer, totals = released(_WITHOUT_LINKING), [0.0, 0.0]
    lock = ["verify", "--lock", "--install", f"--cuda={releases.known()[-1]}"]
    caches = fresh("lock-cache"), fresh("peer-cache")
    for name, labels in projects.labelled(wanted):
        tree, seconds = projects.laid_out(labels), []
        commands = (
            [*KBUILD, *lock, *_as_a_build(tree)],
            [*peer, *lock, "labelled.json"],
        )
        for command, cache in zip(commands, caches, strict=True):
            seconds.append(cpu_seconds(command, tree, cache, ok=(0, 1)))
            (tree / "kbuild.lock").unlink()
        report(name, seconds[0], _WITHOUT_LINKING, seconds[1])
        totals = [total + part for total, part in zip(totals, seconds, strict=True)]
    report("CPU time in all", totals[0], _WITHOUT_LINKING, totals[1])


def main(wanted: list[str]) -> bool:
    total: Counter[str] = Counter()
    compiles = 0
    for name, labels in projects.labelled(wanted):
        tree, elsewhere = projects.laid_out(labels), fresh("elsewhere")
        command = [*KBUILD, "verify", *_as_a_build(tree), "--lock", "--install", "--format=json"]
        try:
            # Some units fail inside the range that they are given, as their labels say.
            output = timed(command, tree, {"KBUILD_CACHE_DIR": WORK / "lock-cache"}, ok=(0, 1)).output
            for part in (tree, tree.parent / "deps"):
                shutil.copytree(part, elsewhere / part.name, copy_function=os.link, symlinks=True)
        finally:
            (tree / "kbuild.lock").replace(WORK / f"{name}.lock")
        tried = sum(len(entry["trials"]) for entry in json.loads(output[output.index("{\n") :])["entries"])
        units = {"units": list(map(_with_the_host_pass, labels["units"]))}
        counts = projects.graded(units, elsewhere / tree.name, _as_a_build(tree))
        print(f"{name}: {projects.tally(counts)}; {tried / counts.total():.1f} compiles each", flush=True)
        total, compiles = total + counts, compiles + tried
    print(f"{projects.tally(total)}; {compiles / total.total():.2f} compiles each")
    return total["exact"] == total.total()


if __name__ == "__main__":
    sys.exit(cost(sys.argv[2:]) if sys.argv[1:2] == ["--cost"] else not main(sys.argv[1:]))
