"""What is wrong with an entry's declared range, in the light of its requirements."""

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
    diagnostic: Diagnostic
    cause: Requirement | None

    def but(self, **fields: object) -> Judgement:
        return Judgement(self.diagnostic._replace(**fields), self.cause)  # type: ignore[arg-type]


def main_cause(requirements: Sequence[Requirement], failing: ReleaseSet) -> Requirement:
    """The requirement that accounts for most of `failing`; one in the source wins a tie."""
    return max(requirements, key=lambda one: (len(one.fails_on & failing), one.location is not None))


def _marks(requirements: Sequence[Requirement], failing: ReleaseSet, suffix: str) -> tuple[str, ...]:
    """Names every cause of `failing`. Reading's words come first, since they are the same with and without a lock."""
    causes = [one for one in requirements if one.fails_on & failing]
    by_reading = [one for one in causes if one.kind not in (Cause.PROOF, Cause.UNTRIED)]
    unexplained = failing - union(one.fails_on for one in by_reading)
    named = by_reading + [one for one in causes if one.fails_on & unexplained]
    return tuple(sorted({one.subject + suffix for one in named}))


class _Judge:
    def __init__(self, entry: Entry, requirements: Sequence[Requirement]) -> None:
        self._entry = entry
        self._certain = [one for one in requirements if not one.doubt]
        self._doubts = [one for one in requirements if one.doubt]
        self._builds_on, self._doubtful = Support.of(requirements)
        # A release next to an unexplained failure is no floor or ceiling to recommend.
        self._promising = self._builds_on - union(one.fails_on for one in requirements if one.kind is Cause.UNTRIED)

    def _say(self, code: str, headline: str, cause: Requirement | None, fix: str) -> Judgement:
        entry = self._entry
        found = Diagnostic.of(code, f"{entry.name} {headline}", entry.manifest, entry.name, None, fix=fix)
        if cause:
            why = f"{cause}; {cause.doubt}" if cause.doubt else str(cause)
            found = found._replace(
                cause=why, location=cause.location, chain=cause.chain, kind=cause.kind, quotable=entry.quotable_dirs
            )
        return Judgement(found, cause)

    def _nowhere(self) -> Judgement:
        arch = self._entry.arch
        failing = targets.available(arch) - self._builds_on
        cause = main_cause(self._certain, failing)
        headline = "builds on no CUDA release that was tried" if self._builds_on else "builds on no CUDA release"
        found = self._say("builds-nowhere", headline, cause, f"guard the code, or stop building it for {arch}")
        found = found.but(marks=_marks(self._certain, failing, ""))
        left = failing - cause.fails_on
        return found.but(cause=f"{cause}; and {main_cause(self._certain, left)}") if left else found

    def _too_low(self, declared: ReleaseSet, needs: Release) -> Judgement:
        is_fixable, failing = needs in declared, declared.before(needs)
        fix = f'set min_cuda to "{needs}"' + (" (kbuild check --fix)" if is_fixable else ", and raise max_cuda")
        headline = f"declares CUDA {self._entry.floor} but needs {needs}"
        found = self._say("floor-too-low", headline, main_cause(self._certain, failing), fix)
        return found.but(needs=needs if is_fixable else None, marks=_marks(self._certain, failing, f" before {needs}"))

    def _too_high(self, declared: ReleaseSet) -> Iterator[Judgement]:
        floor = declared.oldest
        oldest = next((first for first, last in self._builds_on.runs() if first < floor <= last), None)
        if oldest and not self._doubtful.before(floor):
            yield self._say("floor-too-high", f"declares CUDA {self._entry.floor} but builds from {oldest}", None, "")

    def _hole(self, holes: ReleaseSet) -> Judgement:
        headline = f"fails on CUDA {holes}, inside its declared range"
        found = self._say("hole-in-range", headline, main_cause(self._certain, holes), "make the code build there too")
        marks = (mark for hole in holes for mark in _marks(self._certain, releases.only(hole), f" on {hole}"))
        return found.but(marks=tuple(marks))

    def _ceiling(self, failing: ReleaseSet) -> Judgement:
        entry, last = self._entry, self._promising.newest
        cause = main_cause([one for one in self._certain if failing.oldest in one.fails_on], failing)
        fix = f'port the code, or set max_cuda to "{last}"' if entry.at[:1] == ("kernels",) else "port the code"
        found = self._say("ceiling-in-range", f"does not build after CUDA {last}", cause, fix)
        found = found.but(marks=_marks(self._certain, failing, f" from {failing.oldest}"))
        if cause.kind is Cause.TARGET and not entry.ceiling:
            return found.but(severity=Severity.WARNING, fix="build for a newer target, or ignore this rule")
        return found

    def everything(self) -> Iterator[Judgement]:
        entry, promising = self._entry, self._promising
        if not promising:
            yield self._nowhere()
            return
        declared = entry.declared_range if entry.floor else targets.available(entry.arch).since(promising.oldest)
        if not declared:
            return
        failing = declared - self._builds_on
        if usable := promising.since(declared.oldest):
            if failing.before(usable.oldest):
                yield self._too_low(declared, usable.oldest)
            elif entry.floor:
                yield from self._too_high(declared)
            failing = failing.since(usable.oldest)
        if holes := failing.before(promising.newest):
            yield self._hole(holes)
        if beyond := failing.after(promising.newest):
            yield self._ceiling(beyond)
        if at_risk := self._doubtful & declared:
            found = self._say("possibly-fails", f"may fail on CUDA {at_risk}", main_cause(self._doubts, at_risk), "")
            yield found.but(marks=_marks(self._doubts, at_risk, ""))


def judge(entry: Entry, requirements: Sequence[Requirement]) -> list[Judgement]:
    """The diagnostics lack `declared_at`: looking it up costs time, and most entries have none."""
    return list(_Judge(entry, requirements).everything())
