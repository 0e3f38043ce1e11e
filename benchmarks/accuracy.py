"""The static verdicts against the real compilers. It needs every release installed.

usage: accuracy.py forms [SEED] | corpus [ENTRIES] | cutlass [UNITS]
"""

from __future__ import annotations

import collections
import json
import random
import sys
from typing import Any

from common import KBUILD, WORK, corpus, sample, timed

from kbuild.nvcc.toolkits import discover
from tablegen import accuracy, grammar, ptx_table

TARGETS = ("sm_75", "sm_80", "sm_89", "sm_90", "sm_90a", "sm_100a", "sm_100f", "sm_103a", "sm_107a", "sm_120a")


def forms(seed: int = 1) -> None:
    toolkits = discover.installed()
    # Whatever the generator's seeded first round proposed is left out, whether or not it went on to measure it.
    dice = random.Random(0)
    proposed = frozenset(text for line in grammar.load() for text in grammar.expand(line, ptx_table.PER_LINE, dice))
    for title, measured in (("drawn at random", frozenset[str]()), ("never proposed", proposed)):
        statements = accuracy.fresh_forms(12_000 if measured else 1000, seed, toolkits[0], measured)[:1000]
        found = list(accuracy.compare(statements, TARGETS, toolkits))
        wrong = [one for one in found if not one.is_exact]
        print(f"{title}: {len(statements)} forms, {len(found)} pairs, {len(found) - len(wrong)} exact", end="; ")
        print(f"{len({one.statement for one in wrong})} forms with an inexact pair", end="; ")
        print(
            f"{sum(one.is_false_error for one in found)} false errors; "
            f"{sum(not one.ours.certain for one in wrong)} possible"
        )
        for one in list({one.statement: one for one in wrong}.values())[:12]:
            print("  ", one)


def _report(output: str) -> Any:
    found = json.loads(output[output.index("{\n") :])
    trials = collections.Counter(trial["status"] for entry in found["entries"] for trial in entry["trials"])
    print(
        f"{len(found['entries'])} entries, {sum(e['certain'] for e in found['entries'])} certain; "
        f"trials: {dict(trials)}"
    )
    for diagnostic in found["diagnostics"]:
        if diagnostic["code"] in ("static-disagreement", "fails-to-build"):
            print("  ", diagnostic["message"][:300])
    return found


def of_corpus(count: int = 24) -> None:
    command = [*KBUILD, "verify", "--find", "--device-only", "--format", "json"]
    _report(timed(command, sample("verified", count), {"KBUILD_CACHE_DIR": WORK / "verify-cache"}, ok=(0, 1, 2)).output)


def cutlass(count: int = 20) -> None:
    """The smallest of FlashInfer's own units that include CUTLASS, scanned and then compiled."""
    from kbuild.project.sources.includes import Scanner

    root, scanner = corpus(), Scanner()
    folders = [
        "include",
        "csrc",
        "3rdparty/cutlass/include",
        "3rdparty/cutlass/tools/util/include",
        "3rdparty/spdlog/include",
    ]
    units = []
    for path in (root / "csrc").glob("*.cu"):
        closure = scanner.closure([str(path)], [str(root / folder) for folder in folders])
        is_generated = any(name.endswith(".inc") for name in closure.outside)
        if any("3rdparty/cutlass" in name for name in closure.files) and not is_generated:
            units.append((len(closure.files), path.relative_to(root)))
    command = [
        *KBUILD,
        "scan",
        "--arch=sm_100a",
        "--format=json",
        "--flag=-std=c++17",
        "--flag=--expt-relaxed-constexpr",
    ]
    command += [*(f"-I{folder}" for folder in folders), *(path for _, path in sorted(units)[:count])]
    scan = timed(command, root, ok=(0, 1))
    found = json.loads(scan.output[scan.output.index("{\n") :])
    print(f"scan: {len(found['entries'])} of {len(units)} units in {scan.seconds:.1f} s", end="; ")
    print(dict(collections.Counter((one["severity"], one["code"]) for one in found["diagnostics"])), flush=True)
    _report(timed([*command, "--verify"], root, {"KBUILD_CACHE_DIR": WORK / "verify-cache"}, ok=(0, 1, 2)).output)


{"forms": forms, "corpus": of_corpus, "cutlass": cutlass}[sys.argv[1]](*map(int, sys.argv[2:]))
