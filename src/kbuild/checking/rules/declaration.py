"""Compares an entry's declared range of releases with its requirements, and reports where they disagree."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from kbuild.checking.analysis.findings import Cause, Requirement
from kbuild.checking.rules.catalog import Severity
from kbuild.checking.rules.diagnostic import Diagnostic
from kbuild.checking.rules.support import Support
from kbuild.cuda import releases, targets
from kbuild.cuda.releases import Release, ReleaseSet, union
from kbuild.project.manifest.model import Entry


class Judgement(NamedTuple):
    """Pairs a diagnostic with the requirement that is its main cause."""

    diagnostic: Diagnostic
    cause: Requirement | None

    def with_fields(self, **fields: object) -> Judgement:
        """Returns a copy whose diagnostic has these fields replaced."""
        return Judgement(self.diagnostic._replace(**fields), self.cause)  # type: ignore[arg-type]


def main_cause(requirements: Sequence[Requirement], failing: ReleaseSet) -> Requirement:
    """Returns the requirement that rules out the most of `failing`. A requirement with a location wins a tie."""
    return max(
        requirements, key=lambda requirement: (len(requirement.fails_on & failing), requirement.location is not None)
    )


def _cause_ids(requirements: Sequence[Requirement], failing: ReleaseSet, suffix: str) -> tuple[str, ...]:
    """Names every cause of `failing`, for a baseline.

    A verdict in the lock is named only if the analysis does not explain it, because the analysis gives the same names
    with and without a lock.
    """
    causes = [requirement for requirement in requirements if requirement.fails_on & failing]
    from_analysis = [cause for cause in causes if cause.kind not in (Cause.PROOF, Cause.UNTRIED)]
    unexplained = failing - union(cause.fails_on for cause in from_analysis)
    from_lock = [cause for cause in causes if cause.fails_on & unexplained]
    return tuple(sorted({cause.subject + suffix for cause in from_analysis + from_lock}))


class _RangeChecker:
    """Checks the declared range of one entry."""

    def __init__(self, entry: Entry, requirements: Sequence[Requirement]) -> None:
        self._entry = entry
        self._certain_requirements = [requirement for requirement in requirements if not requirement.doubt]
        self._doubts = [requirement for requirement in requirements if requirement.doubt]
        self._builds_on, self._doubtful = Support.from_requirements(requirements)
        # An untried release next to an unexplained failure should not be recommended as a floor or a ceiling.
        near_failure = union(requirement.fails_on for requirement in requirements if requirement.kind is Cause.UNTRIED)
        self._likely_builds_on = self._builds_on - near_failure

    def _judgement(self, code: str, headline: str, cause: Requirement | None, fix: str) -> Judgement:
        entry = self._entry
        diagnostic = Diagnostic.create(code, f"{entry.name} {headline}", entry.manifest, entry.name, None, fix=fix)
        if cause:
            diagnostic = diagnostic._replace(
                cause=f"{cause}; {cause.doubt}" if cause.doubt else str(cause),
                location=cause.location,
                chain=cause.chain,
                kind=cause.kind,
                quotable=entry.quotable_dirs,
            )
        return Judgement(diagnostic, cause)

    def _builds_nowhere(self) -> Judgement:
        arch = self._entry.arch
        failing = targets.available(arch) - self._builds_on
        cause = main_cause(self._certain_requirements, failing)
        headline = "builds on no CUDA release that was tried" if self._builds_on else "builds on no CUDA release"
        fix = f"guard the code, or stop building it for {arch}"
        judgement = self._judgement("builds-nowhere", headline, cause, fix)
        judgement = judgement.with_fields(cause_ids=_cause_ids(self._certain_requirements, failing, ""))
        if unexplained := failing - cause.fails_on:
            second_cause = main_cause(self._certain_requirements, unexplained)
            return judgement.with_fields(cause=f"{cause}; and {second_cause}")
        return judgement

    def _floor_too_low(self, declared: ReleaseSet, needs: Release) -> Judgement:
        is_fixable = needs in declared
        failing = declared.before(needs)
        fix = f'set min_cuda to "{needs}"' + (" (kbuild check --fix)" if is_fixable else ", and raise max_cuda")
        headline = f"declares CUDA {self._entry.floor} but needs {needs}"
        cause = main_cause(self._certain_requirements, failing)
        return self._judgement("floor-too-low", headline, cause, fix).with_fields(
            needs=needs if is_fixable else None,
            cause_ids=_cause_ids(self._certain_requirements, failing, f" before {needs}"),
        )

    def _floor_too_high(self, declared: ReleaseSet) -> Iterator[Judgement]:
        """Reports the floor if the releases just below it are certain to build."""
        floor = declared.oldest
        oldest = next((first for first, last in self._builds_on.runs() if first < floor <= last), None)
        if oldest and not self._doubtful.before(floor):
            headline = f"declares CUDA {self._entry.floor} but builds from {oldest}"
            yield self._judgement("floor-too-high", headline, None, "")

    def _hole_in_range(self, holes: ReleaseSet) -> Judgement:
        headline = f"fails on CUDA {holes}, inside its declared range"
        cause = main_cause(self._certain_requirements, holes)
        judgement = self._judgement("hole-in-range", headline, cause, "make the code build there too")
        cause_ids: list[str] = []
        for hole in holes:
            cause_ids += _cause_ids(self._certain_requirements, releases.only(hole), f" on {hole}")
        return judgement.with_fields(cause_ids=tuple(cause_ids))

    def _ceiling_in_range(self, failing: ReleaseSet) -> Judgement:
        entry = self._entry
        ceiling = self._likely_builds_on.newest
        causes = [requirement for requirement in self._certain_requirements if failing.oldest in requirement.fails_on]
        cause = main_cause(causes, failing)
        format_has_max_cuda = entry.at[:1] == ("kernels",)
        fix = f'port the code, or set max_cuda to "{ceiling}"' if format_has_max_cuda else "port the code"
        judgement = self._judgement("ceiling-in-range", f"does not build after CUDA {ceiling}", cause, fix)
        cause_ids = _cause_ids(self._certain_requirements, failing, f" from {failing.oldest}")
        judgement = judgement.with_fields(cause_ids=cause_ids)
        if cause.kind is Cause.TARGET and not entry.ceiling:
            return judgement.with_fields(severity=Severity.WARNING, fix="build for a newer target, or ignore this rule")
        return judgement

    def _possibly_fails(self, at_risk: ReleaseSet) -> Judgement:
        cause = main_cause(self._doubts, at_risk)
        judgement = self._judgement("possibly-fails", f"may fail on CUDA {at_risk}", cause, "")
        return judgement.with_fields(cause_ids=_cause_ids(self._doubts, at_risk, ""))

    def judgements(self) -> Iterator[Judgement]:
        entry = self._entry
        likely_builds_on = self._likely_builds_on
        if not likely_builds_on:
            yield self._builds_nowhere()
            return
        declared = entry.declared_range if entry.floor else targets.available(entry.arch).since(likely_builds_on.oldest)
        if not declared:
            return
        failing = declared - self._builds_on
        if usable := likely_builds_on.since(declared.oldest):
            if failing.before(usable.oldest):
                yield self._floor_too_low(declared, usable.oldest)
            elif entry.floor:
                yield from self._floor_too_high(declared)
            failing = failing.since(usable.oldest)
        if holes := failing.before(likely_builds_on.newest):
            yield self._hole_in_range(holes)
        if above_ceiling := failing.after(likely_builds_on.newest):
            yield self._ceiling_in_range(above_ceiling)
        if at_risk := self._doubtful & declared:
            yield self._possibly_fails(at_risk)


def judge(entry: Entry, requirements: Sequence[Requirement]) -> list[Judgement]:
    """Returns what is wrong with the entry's declared range.

    The diagnostics lack `declared_at`, because looking it up costs time, and most entries have no diagnostic.
    """
    return list(_RangeChecker(entry, requirements).judgements())
