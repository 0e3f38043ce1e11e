"""The compiles that `verify` runs even though its budget is spent."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from kbuild.checker.telling import Change
from kbuild.cuda.releases import Release
from kbuild.manifest.model import Entry
from kbuild.proof.case import Case
from kbuild.proof.toolkits import Toolkits
from kbuild.proof.trials import Verdict
from kbuild.proof.verify import in_rounds


class _Edit(NamedTuple):
    path: str
    is_source: bool  # an entry that may only include a source does not stand in for the one that compiles it


def _edits(entry: Entry, changes: Mapping[Entry, Change]) -> set[_Edit]:
    sources = {entry.locate(source.path) for source in entry.sources}
    return {_Edit(path, path in sources) for path in changes[entry].spans} if entry in changes else set()


def _was_compiled(case: Case) -> bool:
    return any(trial.verdict is not Verdict.UNPROVED for trial in case.trials.values())


def _best_left(case: Case, toolkits: Toolkits) -> Release:
    """Returns the oldest release that was left and has an nvcc at hand, or else the oldest that was left."""
    usable = [release for release in case.left if release in toolkits.with_nvcc & toolkits.within_reach]
    return min(usable or case.left)


def compile_the_minimum(
    cases: Sequence[Case], changes: Mapping[Entry, Change], toolkits: Toolkits, *, has_started: bool
) -> None:
    """Compiles each edited file once, with the first case that uses it. If the run has not started, tries one case."""
    compiled = set[_Edit]().union(*(_edits(case.entry, changes) for case in cases if _was_compiled(case)))
    chosen: dict[Case, Release] = {}
    for case in cases:
        uncompiled = _edits(case.entry, changes) - compiled
        if case.left and (uncompiled or not (has_started or chosen)):
            chosen[case] = _best_left(case, toolkits)
            case.left.remove(chosen[case])
            compiled |= uncompiled
    in_rounds(list(chosen), lambda case: [chosen[case]], toolkits.without_deadline())
