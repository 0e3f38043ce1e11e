"""Decides which releases `verify` tries an entry on, when it writes no lock."""

from __future__ import annotations

from typing import NamedTuple

from kbuild.cuda import releases, targets
from kbuild.cuda.releases import Release
from kbuild.project.manifest.dispatch import out_of_range
from kbuild.verifying.case import Case
from kbuild.verifying.toolkits import Toolkits


class Search(NamedTuple):
    all_releases: bool = False
    find: bool = False
    install: bool = False
    device_only: bool = False
    nvcc: str | None = None
    only: tuple[Release, ...] = ()


def _searching(case: Case) -> list[Release]:
    """Upwards until one builds, and again from the declared floor, so that `--fix` has a release to raise it to."""
    available, found = targets.available(case.entry.arch), []
    for start in {releases.known()[0], case.entry.floor or releases.known()[0]}:
        end = case.lowest_that_builds(start)
        untried = (r for r in available.since(start) if r not in case.trials and (end is None or r < end))
        found += list(untried)[:1]
    return found


def wanted_of(case: Case, search: Search, toolkits: Toolkits) -> list[Release]:
    entry, available = case.entry, targets.available(case.entry.arch)
    if search.only:
        return [release for release in search.only if not out_of_range(entry, release)]
    # Beyond the tables, a release is taken to have the targets of the last one in them.
    newest = max((r for r in toolkits.found if r in available and not out_of_range(entry, r)), default=None)
    found = list(filter(None, (entry.floor or case.static.result.floor, newest)))
    if search.all_releases:
        found += available
    if search.find and case.trials:
        found += _searching(case)
    # A floor that has no nvcc is proved only in part, so the next release that has one is tried too.
    if entry.floor in case.trials and entry.floor not in toolkits.with_nvcc and not case.trials[entry.floor].is_whole:
        found += [*(toolkits.with_nvcc & toolkits.within_reach & entry.declared_range & available)][:1]
    # Where the declared floor fails, the one that reading gives is the likeliest to be right.
    likely = case.floor_by_reading()
    if (
        likely
        and likely in toolkits.within_reach
        and entry.floor in case.trials
        and not case.trials[entry.floor].verdict.passed
    ):
        found.append(likely)
    return found
