"""What is wrong with an entry's declared range, in the light of its requirements."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from kbuild.analysis.findings import Cause, Requirement
from kbuild.cuda import targets
from kbuild.cuda.releases import ReleaseSet
from kbuild.manifest.model import Entry
from kbuild.rules.catalog import Severity
from kbuild.rules.diagnostic import Diagnostic
from kbuild.rules.support import Support


class Judgement(NamedTuple):
    diagnostic: Diagnostic
    cause: Requirement | None

    def but(self, **fields: object) -> Judgement:
        return Judgement(self.diagnostic._replace(**fields), self.cause)  # type: ignore[arg-type]


def main_cause(requirements: Sequence[Requirement], failing: ReleaseSet) -> Requirement:
    """The requirement that accounts for most of `failing`; one in the source wins a tie."""
    return max(requirements, key=lambda one: (len(one.fails_on & failing), one.location is not None))


class _Judge:
    def __init__(self, entry: Entry, requirements: Sequence[Requirement]) -> None:
        self._entry = entry
        self._certain = [one for one in requirements if not one.doubt]
        self._doubts = [one for one in requirements if one.doubt]
        self._builds_on, self._doubtful = Support.of(requirements)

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
        cause = main_cause(self._certain, targets.available(arch))
        fix = f"guard the code, or stop building it for {arch}"
        found = self._say("builds-nowhere", "builds on no CUDA release", cause, fix)
        left = targets.available(arch) - cause.fails_on
        return found.but(cause=f"{cause}; and {main_cause(self._certain, left)}") if left else found

    def _too_low(self, declared: ReleaseSet, usable: ReleaseSet) -> Judgement:
        needs, is_fixable = usable.oldest, usable.oldest in declared
        fix = f'set min_cuda to "{needs}"' + (" (kbuild check --fix)" if is_fixable else ", and raise max_cuda")
        headline = f"declares CUDA {self._entry.floor} but needs {needs}"
        found = self._say("floor-too-low", headline, main_cause(self._certain, declared.before(needs)), fix)
        return found.but(needs=needs) if is_fixable else found

    def _too_high(self, declared: ReleaseSet) -> Iterator[Judgement]:
        floor = declared.oldest
        oldest = next((first for first, last in self._builds_on.runs() if first < floor <= last), None)
        if oldest and not self._doubtful.before(floor):
            yield self._say("floor-too-high", f"declares CUDA {self._entry.floor} but builds from {oldest}", None, "")

    def _ceiling(self, failing: ReleaseSet) -> Judgement:
        entry, last = self._entry, self._builds_on.newest
        cause = main_cause([one for one in self._certain if failing.oldest in one.fails_on], failing)
        fix = f'port the code, or set max_cuda to "{last}"' if entry.at[:1] == ("kernels",) else "port the code"
        found = self._say("ceiling-in-range", f"does not build after CUDA {last}", cause, fix)
        if cause.kind is Cause.TARGET and not entry.ceiling:
            return found.but(severity=Severity.WARNING, fix="build for a newer target, or ignore this rule")
        return found

    def everything(self) -> Iterator[Judgement]:
        entry, builds_on = self._entry, self._builds_on
        if not builds_on:
            yield self._nowhere()
            return
        declared = entry.declared_range if entry.floor else targets.available(entry.arch).since(builds_on.oldest)
        if not declared:
            return
        failing = declared - builds_on
        if usable := builds_on.since(declared.oldest):
            if declared.oldest in failing:
                yield self._too_low(declared, usable)
            elif entry.floor:
                yield from self._too_high(declared)
            failing = failing.since(usable.oldest)
        if holes := failing.before(builds_on.newest):
            headline = f"fails on CUDA {holes}, inside its declared range"
            yield self._say(
                "hole-in-range", headline, main_cause(self._certain, holes), "make the code build there too"
            )
        if beyond := failing.after(builds_on.newest):
            yield self._ceiling(beyond)
        if at_risk := self._doubtful & declared:
            yield self._say("possibly-fails", f"may fail on CUDA {at_risk}", main_cause(self._doubts, at_risk), "")


def judge(entry: Entry, requirements: Sequence[Requirement]) -> list[Judgement]:
    """The diagnostics lack `declared_at`: looking it up costs time, and most entries have none."""
    return list(_Judge(entry, requirements).everything())
