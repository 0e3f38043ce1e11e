"""Locks the real projects, and grades a cold `check` of the lock in another checkout that has no toolkit.

usage: bench_lock.py [PROJECT...]

It takes about half an hour on two cores, and resumes from its cache. It exits 1 unless every unit is exact.
The labels are of `nvcc -cubin`, and a proof covers the host pass too; `host_pass_fails_on` is where `nvcc -c` differs.
"""

from __future__ import annotations

import json
import os
import shutil
import sys
from collections import Counter
from typing import Any

import projects
from common import KBUILD, WORK, fresh, timed


def _with_the_host_pass(unit: dict[str, Any]) -> dict[str, Any]:
    failing = set(unit.get("host_pass_fails_on", ()))
    return {**unit, "builds_on": set(unit["builds_on"]) - failing, "fails_on": set(unit["fails_on"]) | failing}


def main(wanted: list[str]) -> bool:
    total: Counter[str] = Counter()
    compiles = 0
    for name, labels in projects.labelled(wanted):
        tree, elsewhere = projects.laid_out(labels), fresh("elsewhere")
        command = [*KBUILD, "verify", "labelled.json", "--lock", "--install", "--format=json"]
        try:
            # Some units fail inside the range that they are given, as their labels say.
            output = timed(command, tree, {"KBUILD_CACHE_DIR": WORK / "lock-cache"}, ok=(0, 1)).output
            for part in (tree, tree.parent / "deps"):
                shutil.copytree(part, elsewhere / part.name, copy_function=os.link, symlinks=True)
        finally:
            (tree / "kbuild.lock").replace(WORK / f"{name}.lock")
        tried = sum(len(entry["trials"]) for entry in json.loads(output[output.index("{\n") :])["entries"])
        counts = projects.graded({"units": list(map(_with_the_host_pass, labels["units"]))}, elsewhere / tree.name)
        print(f"{name}: {projects.tally(counts)}; {tried / counts.total():.1f} compiles each", flush=True)
        total, compiles = total + counts, compiles + tried
    print(f"{projects.tally(total)}; {compiles / total.total():.2f} compiles each")
    return total["exact"] == total.total()


if __name__ == "__main__":
    sys.exit(not main(sys.argv[1:]))
