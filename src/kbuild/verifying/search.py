"""Decides which releases `verify` tries an entry on, when it writes no lock."""

from __future__ import annotations

from typing import NamedTuple

from kbuild.cuda import releases, targets
from kbuild.cuda.releases import Release
from kbuild.project.manifest.dispatch import out_of_range
from kbuild.verifying.case import Case
from kbuild.verifying.toolkits import Toolkits


class SearchOptions(NamedTuple):
    """Holds the options of `verify` that decide which releases are tried, and how."""

    all_releases: bool = False
    find: bool = False  # search for the true floor
    install: bool = False  # fetch the toolkits that are missing
    device_only: bool = False
    nvcc: str | None = None
    only: tuple[Release, ...] = ()  # the releases that `--cuda` names


def _next_in_floor_search(case: Case) -> list[Release]:
    """Returns the next releases to try in the search for the true floor.

    The search goes upwards until a release builds. It starts from the oldest release, and also from the declared floor,
    so that `--fix` has a release to raise the floor to.
    """
    available = targets.available(case.entry.arch)
    oldest = releases.known()[0]
    next_releases = []
    for start in {oldest, case.entry.floor or oldest}:
        end = case.lowest_that_builds(start)
        first_untried = next((release for release in available.since(start) if release not in case.trials), None)
        if first_untried is None:
            continue
        if end is None or first_untried < end:
            next_releases.append(first_untried)
    return next_releases


def releases_to_try(case: Case, search: SearchOptions, toolkits: Toolkits) -> list[Release]:
    """Returns the releases to try an entry on, given its trials so far. Some may have been tried already."""
    entry = case.entry
    available = targets.available(entry.arch)
    if search.only:
        return [release for release in search.only if not out_of_range(entry, release)]
    floor = entry.floor or case.assessment.result.floor
    # Beyond the tables, a release is taken to have the targets of the last one in them.
    installed = (release for release in toolkits.installed if release in available and not out_of_range(entry, release))
    newest = max(installed, default=None)
    wanted = [release for release in (floor, newest) if release]
    if search.all_releases:
        wanted += available
    if search.find and case.trials:
        wanted += _next_in_floor_search(case)
    if entry.floor not in case.trials:
        return wanted

    floor_trial = case.trials[entry.floor]
    if entry.floor not in toolkits.with_nvcc and not floor_trial.is_conclusive:
        # A floor that has no nvcc is proved only in part, so the next release that has one is tried too.
        candidates = toolkits.with_nvcc & toolkits.within_reach & entry.declared_range & available
        if candidates:
            wanted.append(candidates.oldest)
    if not floor_trial.verdict.passed:
        # If the declared floor fails, the floor that the analysis predicts is the likeliest to be right.
        predicted_floor = case.predicted_floor()
        if predicted_floor and predicted_floor in toolkits.within_reach:
            wanted.append(predicted_floor)
    return wanted
