"""Compares kbuild's static verdicts with the real compilers' results. It needs every release installed.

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


def measure_forms(seed: int = 1) -> None:
    """Compares the instruction table with ptxas, on random forms and on forms that the table's generator never saw."""
    toolkits = discover.installed()
    # Every form that the generator's seeded first round proposed is left out, whether or not it was then measured.
    rng = random.Random(0)
    proposed_forms: set[str] = set()
    for line in grammar.load():
        proposed_forms.update(grammar.expand(line, ptx_table.PER_LINE, rng))
    for title, excluded in (("drawn at random", frozenset[str]()), ("never proposed", frozenset(proposed_forms))):
        statements = accuracy.fresh_forms(12_000 if excluded else 1000, seed, toolkits[0], excluded)[:1000]
        pairs = list(accuracy.compare(statements, TARGETS, toolkits))
        inexact_pairs = [pair for pair in pairs if not pair.is_exact]
        example_by_statement = {pair.statement: pair for pair in inexact_pairs}
        print(
            f"{title}: {len(statements)} forms, {len(pairs)} pairs, {len(pairs) - len(inexact_pairs)} exact", end="; "
        )
        print(f"{len(example_by_statement)} forms with an inexact pair", end="; ")
        print(
            f"{sum(pair.is_false_error for pair in pairs)} false errors; "
            f"{sum(not pair.ours.certain for pair in inexact_pairs)} possible"
        )
        for pair in list(example_by_statement.values())[:12]:
            print("  ", pair)


def _parse_json(output: str) -> Any:
    """Parses the JSON report that follows any progress messages."""
    return json.loads(output[output.index("{\n") :])


def _report(output: str) -> None:
    """Prints a summary of a JSON report of `verify`, with each disagreement and each failed build."""
    result = _parse_json(output)
    trials: collections.Counter[str] = collections.Counter()
    for entry in result["entries"]:
        trials.update(trial["status"] for trial in entry["trials"])
    certain_count = sum(entry["certain"] for entry in result["entries"])
    print(f"{len(result['entries'])} entries, {certain_count} certain; trials: {dict(trials)}")
    for diagnostic in result["diagnostics"]:
        if diagnostic["code"] in ("static-disagreement", "fails-to-build"):
            print("  ", diagnostic["message"][:300])


def measure_corpus(count: int = 24) -> None:
    """Verifies a sample of the corpus."""
    command = [*KBUILD, "verify", "--find", "--device-only", "--format", "json"]
    _report(timed(command, sample("verified", count), {"KBUILD_CACHE_DIR": WORK / "verify-cache"}, ok=(0, 1, 2)).output)


def measure_cutlass(count: int = 20) -> None:
    """Scans, and then compiles, the smallest of FlashInfer's own sources that include CUTLASS."""
    from kbuild.project.sources.includes import Scanner

    root = corpus()
    scanner = Scanner()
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
    result = _parse_json(scan.output)
    print(f"scan: {len(result['entries'])} of {len(units)} units in {scan.seconds:.1f} s", end="; ")
    counts = collections.Counter((diagnostic["severity"], diagnostic["code"]) for diagnostic in result["diagnostics"])
    print(dict(counts), flush=True)
    _report(timed([*command, "--verify"], root, {"KBUILD_CACHE_DIR": WORK / "verify-cache"}, ok=(0, 1, 2)).output)


COMMANDS = {"forms": measure_forms, "corpus": measure_corpus, "cutlass": measure_cutlass}
COMMANDS[sys.argv[1]](*map(int, sys.argv[2:]))
