"""From trials to diagnostics."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from kbuild.checking.rules import declaration
from kbuild.checking.rules.catalog import Severity
from kbuild.checking.rules.diagnostic import Diagnostic, location_of
from kbuild.checking.rules.support import Support
from kbuild.cuda import releases, targets
from kbuild.cuda.releases import Release
from kbuild.project.manifest.dispatch import out_of_range
from kbuild.project.manifest.document import Document
from kbuild.system import files
from kbuild.verifying.case import Case
from kbuild.verifying.trials import Verdict

_OF_READING = {"possibly-fails", "floor-too-low", "hole-in-range", "ceiling-in-range", "builds-nowhere"}


def true_floor(case: Case, start: Release | None = None) -> Release | None:
    """The lowest release from `start` on that builds, if every one below it failed or is certain to."""
    possible = case.support().builds_on
    for release in targets.available(case.entry.arch).since(start or releases.known()[0]):
        trial = case.trials.get(release)
        if trial and trial.verdict.passed:
            return release
        if release in possible and not (trial and trial.verdict is Verdict.FAILS):
            return None
    return None


def listed(found: Sequence[Release]) -> str:
    return ", ".join(map(str, found))


class Conclusions:
    def __init__(self, case: Case, document: Document | None) -> None:
        self._case = case
        self._entry = entry = case.entry
        self._declared_at = location_of(document, entry.min_cuda.at) if document and entry.min_cuda else None
        self._in_range = {r: trial for r, trial in sorted(case.trials.items()) if not out_of_range(entry, r)}

    def _say(self, code: str, headline: str, cause: str, fix: str = "") -> Diagnostic:
        entry, place = self._entry, self._declared_at
        found = Diagnostic.of(code, f"{entry.name} {headline}", entry.manifest, entry.name, place, cause, fix)
        return found._replace(declared_at=place)

    def _failure(self, code: str, headline: str, release: Release, fix: str = "") -> Diagnostic:
        """ptxas blames a line of a file that is gone, so there the place is the one that reading found."""
        trial = self._case.trials[release]
        found = self._say(code, headline, trial.reason, fix)
        if trial.blamed:
            return found._replace(location=trial.blamed)
        causes = (one for one in self._case.static.requirements if one.location and release in one.fails_on)
        cause = min(causes, key=lambda requirement: bool(requirement.doubt), default=None)
        return found._replace(location=cause.location, chain=cause.chain) if cause else found

    def _too_low(self, floor: Release, later: Release) -> Diagnostic:
        case = self._case
        if needs := true_floor(case, floor):
            fix = f'set min_cuda to "{needs}" (kbuild verify --fix)'
            return self._failure("floor-too-low", f"declares CUDA {floor} but needs {needs}", floor, fix)._replace(
                needs=needs
            )
        likely = case.floor_by_reading()
        if likely and likely > floor and (likely not in case.trials or case.trials[likely].lacks_toolkit):
            fix = f'set min_cuda to "{likely}" (kbuild check --fix); `kbuild verify --install` would prove that'
            return self._failure("floor-too-low", f"declares CUDA {floor} but needs {likely}", floor, fix)
        fix = f"it builds on {later}; `kbuild verify --find --install` finds the floor"
        return self._failure("floor-too-low", f"declares CUDA {floor} but fails there", floor, fix)

    def failures(self) -> Iterator[Diagnostic]:
        floor = self._entry.floor
        failed = [release for release, trial in self._in_range.items() if trial.verdict is Verdict.FAILS]
        if floor and floor in failed and (later := self._case.lowest_that_builds(floor)):
            yield self._too_low(floor, later)
            failed = [release for release in failed if release > later]
        if failed:
            yield self._failure("fails-to-build", f"fails on CUDA {listed(failed)}", failed[0])

    def gaps(self, missing: Sequence[Release], *, partial_is_enough: bool = True) -> Iterator[Diagnostic]:
        """Every entry names the whole run's missing toolkits as its cause, so that they are shown as one finding."""
        if lacking := [release for release, trial in self._in_range.items() if trial.lacks_toolkit]:
            cause = f"CUDA {listed(missing)} {'is' if len(missing) == 1 else 'are'} not installed"
            yield self._say(
                "unproved", f"is unproved on CUDA {listed(lacking)}", cause, "run `kbuild verify --install`"
            )
        for release, trial in self._in_range.items():
            if trial.verdict is Verdict.UNPROVED and not trial.lacks_toolkit:
                yield self._say("unproved", f"is unproved on CUDA {release}", trial.reason)
            elif trial.verdict is Verdict.PARTIAL:
                found = self._say("unproved", f"is only partly proved on CUDA {release}", trial.reason)
                yield found._replace(severity=Severity.NOTE) if partial_is_enough else found
        if partial_is_enough and not self._in_range and (self._case.trials or not targets.is_known(self._entry.arch)):
            yield self._say("unproved", "is unproved", "no release in its declared range was tried")

    def of_the_run(self) -> Iterator[Diagnostic]:
        if saved := self._case.saved:
            cause = f"{files.shown(saved[0])} was saved while it was being proved"
            yield self._say("unproved", "is unproved", cause, "run the command again")
        warned = ((r, one.warning) for r, one in self._in_range.items() if one.warning and one.verdict.passed)
        for release, (message, location) in list(warned)[:1]:
            found = self._say("compiler-warning", f"gets a warning from CUDA {release}", message)
            yield found._replace(location=location or found.location)

    def from_the_tables(self) -> Iterator[Diagnostic]:
        """What reading the source says of the releases that no compiler could be asked about."""
        case = self._case
        untried = releases.set_of(r for r, trial in self._in_range.items() if trial.verdict is Verdict.UNPROVED)
        if not untried:
            return
        before = {diagnostic.code for diagnostic in case.static.diagnostics}
        was_in_doubt = case.requirements() != case.static.requirements and bool(before & _OF_READING)
        judgements = declaration.judge(self._entry, case.requirements())
        judged = [diagnostic for diagnostic, cause in judgements if cause and cause.fails_on & untried]
        for diagnostic in judged:
            if diagnostic.code in before or was_in_doubt:
                how = "by the tables" if diagnostic.code in before else "the emitted PTX shows it"
                location = diagnostic.location or self._declared_at
                yield diagnostic._replace(
                    headline=f"{diagnostic.headline} ({how})", declared_at=self._declared_at, location=location
                )
        if was_in_doubt and not judged and not case.support().doubtful & untried:
            cause = "the emitted PTX does not hold the instruction that reading found"
            yield self._say("possibly-fails", "is cleared", cause)._replace(severity=Severity.NOTE)

    def disagreements(self) -> Iterator[Diagnostic]:
        builds_on, doubtful = Support.of(self._case.static.requirements)
        for release, trial in sorted(self._case.trials.items()):
            if release not in releases.known():
                continue
            if trial.verdict is Verdict.BUILDS and release not in builds_on:
                yield self._say(
                    "static-disagreement", f"builds on CUDA {release}", "`check` is certain that it fails there"
                )
            elif trial.verdict is Verdict.FAILS and release in builds_on - doubtful and self._case.static.findings:
                yield self._say("static-disagreement", f"fails on CUDA {release}", "`check` sees nothing that would")
                return
