"""Finds the statements that a ptxas reads without complaint, and then fails to lower.

Such a failure is a bug in one release, as with a 32-bit size for `st.bulk` in 13.0. A statement that the newest
release cannot lower either is malformed in a way that no choice of release would mend, and is left alone.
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
    """A few statements that between them have every feature."""
    chosen = {}
    for name, found in measured.items():
        covered: set[tuple[str, int]] = set()
        for text, features, mask in found:
            if not covered >= (new := {(feature, mask) for feature in features}):
                covered |= new
                chosen[text] = (name, mask)
    return chosen


def _unlowered(ptxas: Ptxas, statements: Sequence[str], target: str) -> list[str]:
    # One kernel may not mix the two kinds of CTA group.
    paired = [text for text in statements if "cta_group::2" in text]
    return [
        *ptxas.unlowered(paired, target),
        *ptxas.unlowered([t for t in statements if "cta_group::2" not in t], target),
    ]


def _of_targets(measured: Measured, toolkits: Sequence[Toolkit], names: Sequence[str]) -> list[tuple[str, int]]:
    assemblers = {toolkit.release: Ptxas(toolkit) for toolkit in toolkits}
    witnesses, found = _witnesses(measured), []
    for target in names:
        (newest_bit, newest), *older = [
            (1 << bit, assemblers[at]) for bit, (name, at) in enumerate(common.cells()) if name == target
        ][::-1]
        for text in _unlowered(newest, [text for text, (_, mask) in witnesses.items() if mask & newest_bit], target):
            del witnesses[text]
        sound: dict[str, list[tuple[str, int]]] = {}
        for bit, ptxas in older:
            asked = [text for text, (_, mask) in witnesses.items() if mask & bit and mask & newest_bit]
            for name in {witnesses[text][0] for text in _unlowered(ptxas, asked, target)}:
                if name not in sound:
                    accepted = {text: mask for text, _, mask in measured[name] if mask & newest_bit}
                    malformed = _unlowered(newest, list(accepted), target)
                    sound[name] = [(text, mask) for text, mask in accepted.items() if text not in malformed]
                found += [
                    (text, bit)
                    for text in _unlowered(ptxas, [text for text, mask in sound[name] if mask & bit], target)
                ]
        common.log(f"lowered the witnesses on {target}; {len(found)} failures so far")
    return found


def find(measured: Measured, toolkits: Sequence[Toolkit]) -> dict[str, int]:
    """Maps each statement that some cell fails to lower to the mask of those cells."""
    names = targets.measured()[::-1]

    def ask() -> list[list[tuple[str, int]]]:
        return common.in_parallel(functools.partial(_of_targets, measured, toolkits), [names[::2], names[1::2]])

    question = [(text, mask) for found in measured.values() for text, _, mask in found]
    failures: dict[str, int] = defaultdict(int)
    for text, bit in (failure for part in common.saved(toolkits[-1], ["late", question], ask) for failure in part):
        failures[text] |= bit
    return failures
