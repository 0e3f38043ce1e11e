"""Compares the instruction table with ptxas, on newly generated statements."""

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
    """Holds what `check` concludes about a statement without a compiler."""

    builds_on: ReleaseSet
    certain: bool


class Comparison(NamedTuple):
    """Holds the table's verdict on a statement (`ours`), and the releases whose ptxas accepts it (`theirs`)."""

    statement: str
    target: str
    ours: Reading
    theirs: ReleaseSet

    @property
    def is_exact(self) -> bool:
        return self.ours == (self.theirs, True)

    @property
    def is_false_error(self) -> bool:
        """Tells whether the table rules out a release that accepts the statement."""
        return bool(self.theirs - self.ours.builds_on)


def verdict(statement: str, target: str) -> Reading:
    """Returns what `check` says of a statement that uses the probe kernel's registers."""
    needs = [need for need in ptx_needs.asm_needs(statement, grammar.WIDTHS_WITH_FLOATS, target) if need.fails_on]
    builds_on = targets.available(target) - releases.union(need.fails_on for need in needs if not need.doubt)
    return Reading(builds_on, not any(need.doubt and need.fails_on & builds_on for need in needs))


def fresh_forms(count: int, seed: int, judge: Toolkit, measured: frozenset[str] = frozenset()) -> list[str]:
    """Returns random statements that `judge` accepts, or rejects only because of the target.

    They are spread over the grammar's lines, and exclude those in `measured`.
    """
    rng = random.Random(seed)
    drawn = {text for pattern in grammar.load() for text in grammar.sample(pattern, max(count // 12, 3), rng)}
    plausible = ptx_table.plausible(sorted(drawn - measured), [judge])
    return rng.sample(plausible, min(count, len(plausible)))


def compare(statements: Sequence[str], names: Sequence[str], toolkits: Sequence[Toolkit]) -> Iterator[Comparison]:
    """Yields a comparison for each statement on each of the targets in `names`."""
    tried = releases.set_of(toolkit.release for toolkit in toolkits)
    assemblers = [Ptxas(toolkit) for toolkit in toolkits]
    for target in names:
        accepted = [releases.NONE] * len(statements)
        for ptxas in assemblers:
            if ptxas.release in targets.available(target):
                for index, errors in enumerate(ptxas.errors(statements, target)):
                    if not errors:
                        accepted[index] |= releases.only(ptxas.release)
        for statement, accepted_on in zip(statements, accepted, strict=True):
            ours = verdict(statement, target)
            # A batch stops at ptxas's front end, so a disagreement gets the full verdict.
            for ptxas in assemblers:
                if ptxas.release in accepted_on - ours.builds_on and not ptxas.assembles(statement, target)[0]:
                    accepted_on -= releases.only(ptxas.release)
            yield Comparison(statement, target, ours._replace(builds_on=ours.builds_on & tried), accepted_on)
