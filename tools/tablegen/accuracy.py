"""Differential testing: the instruction table against ptxas, on forms that are made afresh."""

from __future__ import annotations

import random
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from kbuild.checking.analysis.detect import ptx_needs
from kbuild.cuda import releases, targets
from kbuild.cuda.releases import ReleaseSet
from kbuild.nvcc.toolkits.toolkit import Toolkit
from tablegen import grammar, ptx_table
from tablegen.oracle import Ptxas


class Reading(NamedTuple):
    builds_on: ReleaseSet
    certain: bool


class Comparison(NamedTuple):
    statement: str
    target: str
    ours: Reading
    theirs: ReleaseSet

    @property
    def is_exact(self) -> bool:
        return self.ours == (self.theirs, True)

    @property
    def is_false_error(self) -> bool:
        return bool(self.theirs - self.ours.builds_on)


def verdict(statement: str, target: str) -> Reading:
    """What `check` says of a statement on the probe's registers."""
    needs = [need for need in ptx_needs.of_asm(statement, grammar.WIDTHS_WITH_FLOATS, target) if need.fails_on]
    builds_on = targets.available(target) - releases.union(need.fails_on for need in needs if not need.doubt)
    return Reading(builds_on, not any(need.doubt and need.fails_on & builds_on for need in needs))


def fresh_forms(count: int, seed: int, judge: Toolkit, measured: frozenset[str] = frozenset()) -> list[str]:
    """Random statements, spread over the grammar's lines, that `judge` faults for nothing but the target."""
    dice = random.Random(seed)
    drawn = {text for pattern in grammar.load() for text in grammar.sample(pattern, max(count // 12, 3), dice)}
    good = ptx_table.plausible(sorted(drawn - measured), [judge])
    return dice.sample(good, min(count, len(good)))


def compare(statements: Sequence[str], names: Sequence[str], toolkits: Sequence[Toolkit]) -> Iterator[Comparison]:
    tried = releases.set_of(toolkit.release for toolkit in toolkits)
    assemblers = [Ptxas(toolkit) for toolkit in toolkits]
    for target in names:
        accepted = [releases.NONE] * len(statements)
        for ptxas in assemblers:
            if ptxas.release in targets.available(target):
                for index, errors in enumerate(ptxas.errors(statements, target)):
                    if not errors:
                        accepted[index] |= releases.only(ptxas.release)
        for statement, theirs in zip(statements, accepted, strict=True):
            ours = verdict(statement, target)
            # A batch stops at ptxas's front end, so a disagreement gets the full verdict.
            for ptxas in assemblers:
                if ptxas.release in theirs - ours.builds_on and not ptxas.assembles(statement, target)[0]:
                    theirs -= releases.only(ptxas.release)
            yield Comparison(statement, target, ours._replace(builds_on=ours.builds_on & tried), theirs)
