"""Holds what is known of one entry during `verify`: the results of the static analysis, and of the compilers."""

from __future__ import annotations

from collections.abc import Iterator

from kbuild.checking.analysis.findings import Cause, Requirement
from kbuild.checking.assess import Assessment
from kbuild.checking.rules.support import Support
from kbuild.cuda import releases
from kbuild.cuda.releases import Release, ReleaseSet
from kbuild.verifying import settle
from kbuild.verifying.trials import Trial, Verdict


class Case:
    """Collects the trials of one entry, and combines them with its static assessment."""

    def __init__(self, assessment: Assessment) -> None:
        self.assessment = assessment
        self.entry = assessment.entry
        self.trials: dict[Release, Trial] = {}
        self.over_budget: set[Release] = set()  # the releases whose trials the budget did not reach
        self.saved_files: list[str] = []  # its files that were saved while it was being proved

    def releases_with(self, *verdicts: Verdict) -> ReleaseSet:
        """Returns the known releases whose trials have one of these verdicts."""
        return releases.set_of(
            release
            for release, trial in self.trials.items()
            if trial.verdict in verdicts and release in releases.known()
        )

    def _emitted_ptx(self) -> Iterator[tuple[Release, str]]:
        """Yields the inline PTX of each trial that built, the newest release first."""
        for release, trial in sorted(self.trials.items(), reverse=True):
            if trial.asm is not None and trial.verdict.passed:
                yield release, trial.asm

    def _correct(self, requirement: Requirement) -> Requirement | None:
        """Corrects a requirement by the trials. Returns None if they show that it does not apply."""
        if requirement.kind is Cause.TARGET or not requirement.fails_on:
            return requirement
        if built := requirement.fails_on & self.releases_with(Verdict.BUILDS):
            return requirement._replace(doubt=requirement.doubt or f"CUDA {built.oldest} builds it all the same")
        for release, ptx in self._emitted_ptx():
            if settle.can_settle(requirement, release):
                return settle.settle_with_ptx(requirement, ptx, self.entry.arch)
        return requirement

    def requirements(self) -> list[Requirement]:
        """Returns the requirements that the analysis found, corrected by the trials and the PTX that they emitted."""
        corrected = map(self._correct, self.assessment.requirements)
        return [requirement for requirement in corrected if requirement]

    def support(self) -> Support:
        return Support.from_requirements(self.requirements())

    def predicted_floor(self) -> Release | None:
        """Returns the lowest release, from the declared floor on, that no certain requirement rules out."""
        candidates = self.support().builds_on.since(self.entry.floor or releases.known()[0])
        return candidates.oldest if candidates else None

    def lowest_that_builds(self, start: Release) -> Release | None:
        """Returns the lowest release from `start` on whose trial passed."""
        passed = (release for release, trial in self.trials.items() if release >= start and trial.verdict.passed)
        return min(passed, default=None)
