"""All that is known of one entry while it is being proved: what reading says, and what the compilers did."""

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
    def __init__(self, static: Assessment) -> None:
        self.static = static
        self.entry = static.entry
        self.trials: dict[Release, Trial] = {}
        self.left: set[Release] = set()  # the trials that the budget did not reach
        self.saved: list[str] = []  # its files that were saved while it was being proved

    def where(self, *verdicts: Verdict) -> ReleaseSet:
        return releases.set_of(
            r for r, trial in self.trials.items() if trial.verdict in verdicts and r in releases.known()
        )

    def emitted(self) -> Iterator[tuple[Release, str]]:
        """The inline PTX of each trial that built, the newest first."""
        for release, trial in sorted(self.trials.items(), reverse=True):
            if trial.asm is not None and trial.verdict.passed:
                yield release, trial.asm

    def _in_the_light(self, requirement: Requirement) -> Requirement | None:
        if requirement.kind is Cause.TARGET or not requirement.fails_on:
            return requirement
        if accepted := requirement.fails_on & self.where(Verdict.BUILDS):
            return requirement._replace(doubt=requirement.doubt or f"CUDA {accepted.oldest} builds it all the same")
        for release, emitted in self.emitted():
            if settle.can_settle(requirement, release):
                return settle.settled(requirement, emitted, self.entry.arch)
        return requirement

    def requirements(self) -> list[Requirement]:
        """Reading's, in the light of the trials and of the PTX that they emitted."""
        return [left for requirement in self.static.requirements if (left := self._in_the_light(requirement))]

    def support(self) -> Support:
        return Support.of(self.requirements())

    def floor_by_reading(self) -> Release | None:
        """The lowest release from the declared floor on that is not certain to fail."""
        possible = self.support().builds_on.since(self.entry.floor or releases.known()[0])
        return possible.oldest if possible else None

    def lowest_that_builds(self, start: Release) -> Release | None:
        return min((r for r, trial in self.trials.items() if r >= start and trial.verdict.passed), default=None)
