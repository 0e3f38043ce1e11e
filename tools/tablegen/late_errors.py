"""Finds the statements that a ptxas reads without complaint, and then fails to lower.

Such a failure is a bug in one release, as with a 32-bit size for `st.bulk` in 13.0. A statement that the newest
release cannot lower either is malformed in a way that no choice of release would fix, and is left alone.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Mapping, Sequence

from kbuild.cuda import targets
from kbuild.nvcc.toolkits.toolkit import Toolkit
from tablegen import common
from tablegen.learn import Features
from tablegen.oracle import Ptxas

# For each instruction name, its statements, each with its features and its mask.
Measured = Mapping[str, Sequence[tuple[str, Features, int]]]


def _witnesses(measured: Measured) -> dict[str, tuple[str, int]]:
    """Picks the witnesses: a few statements that together have every feature under every mask.

    Maps each witness to its instruction's name and its mask.
    """
    chosen = {}
    for name, measurements in measured.items():
        covered: set[tuple[str, int]] = set()
        for text, features, mask in measurements:
            pairs = {(feature, mask) for feature in features}
            if not pairs <= covered:
                covered |= pairs
                chosen[text] = (name, mask)
    return chosen


def _unlowered(ptxas: Ptxas, statements: Sequence[str], target: str) -> list[str]:
    """Returns the statements that ptxas fails to lower."""
    # One kernel may not mix the two kinds of CTA group.
    paired = [text for text in statements if "cta_group::2" in text]
    unpaired = [text for text in statements if "cta_group::2" not in text]
    return [*ptxas.unlowered(paired, target), *ptxas.unlowered(unpaired, target)]


def _failures_on(measured: Measured, toolkits: Sequence[Toolkit], names: Sequence[str]) -> list[tuple[str, int]]:
    """Returns (statement, cell's bit) for each failure to lower on the targets in `names`.

    The witnesses are tried first. Only an instruction for which one fails has all of its statements tried.
    """
    assemblers = {toolkit.release: Ptxas(toolkit) for toolkit in toolkits}
    witnesses = _witnesses(measured)
    failures = []
    for target in names:
        cells = [
            (1 << bit, assemblers[release]) for bit, (name, release) in enumerate(common.cells()) if name == target
        ]
        (newest_bit, newest), *older = reversed(cells)
        on_newest = [text for text, (_, mask) in witnesses.items() if mask & newest_bit]
        for text in _unlowered(newest, on_newest, target):
            del witnesses[text]
        lowered_by_newest: dict[str, list[tuple[str, int]]] = {}
        for bit, ptxas in older:
            on_both = [text for text, (_, mask) in witnesses.items() if mask & bit and mask & newest_bit]
            for name in {witnesses[text][0] for text in _unlowered(ptxas, on_both, target)}:
                if name not in lowered_by_newest:
                    accepted = {text: mask for text, _, mask in measured[name] if mask & newest_bit}
                    malformed = _unlowered(newest, list(accepted), target)
                    lowered_by_newest[name] = [(text, mask) for text, mask in accepted.items() if text not in malformed]
                statements = [text for text, mask in lowered_by_newest[name] if mask & bit]
                failures += [(text, bit) for text in _unlowered(ptxas, statements, target)]
        common.log(f"lowered the witnesses on {target}; {len(failures)} failures so far")
    return failures


def find(measured: Measured, toolkits: Sequence[Toolkit]) -> dict[str, int]:
    """Maps each statement that some cell fails to lower to the mask of those cells."""
    names = targets.measured()[::-1]

    def ask() -> list[list[tuple[str, int]]]:
        return common.in_parallel(functools.partial(_failures_on, measured, toolkits), [names[::2], names[1::2]])

    question = [(text, mask) for measurements in measured.values() for text, _, mask in measurements]
    failures: dict[str, int] = defaultdict(int)
    for worker_failures in common.saved(toolkits[-1], ["late", question], ask):
        for text, bit in worker_failures:
            failures[text] |= bit
    return failures
