"""Turns an entry's trials into diagnostics."""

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

# The codes by which the static analysis says that an entry fails, or may fail.
_STATIC_FAILURE_CODES = {"possibly-fails", "floor-too-low", "hole-in-range", "ceiling-in-range", "builds-nowhere"}


def true_floor(case: Case, start: Release | None = None) -> Release | None:
    """Returns the lowest release from `start` on that builds, if every release below it failed or is certain to."""
    may_build_on = case.support().builds_on
    for release in targets.available(case.entry.arch).since(start or releases.known()[0]):
        trial = case.trials.get(release)
        if trial and trial.verdict.passed:
            return release
        has_failed = trial is not None and trial.verdict is Verdict.FAILS
        if release in may_build_on and not has_failed:
            return None
    return None


def join_releases(release_list: Sequence[Release]) -> str:
    return ", ".join(map(str, release_list))


class CaseReporter:
    """Makes the diagnostics of one case."""

    def __init__(self, case: Case, document: Document | None) -> None:
        entry = case.entry
        self._case = case
        self._entry = entry
        self._declared_at = location_of(document, entry.min_cuda.at) if document and entry.min_cuda else None
        self._trials_in_range = {
            release: trial for release, trial in sorted(case.trials.items()) if not out_of_range(entry, release)
        }

    def _diagnostic(self, code: str, headline: str, cause: str, fix: str = "") -> Diagnostic:
        entry = self._entry
        headline = f"{entry.name} {headline}"
        diagnostic = Diagnostic.create(code, headline, entry.manifest, entry.name, self._declared_at, cause, fix)
        return diagnostic._replace(declared_at=self._declared_at)

    def _failure(self, code: str, headline: str, release: Release, fix: str = "") -> Diagnostic:
        """Makes the diagnostic for a failed trial.

        ptxas names a line of a temporary file. So if the compiler named no place in the project, the location comes
        from the static analysis.
        """
        trial = self._case.trials[release]
        diagnostic = self._diagnostic(code, headline, trial.reason, fix)
        if trial.error_location:
            return diagnostic._replace(location=trial.error_location)
        requirements = self._case.assessment.requirements
        causes = (
            requirement for requirement in requirements if requirement.location and release in requirement.fails_on
        )
        cause = min(causes, key=lambda requirement: bool(requirement.doubt), default=None)
        return diagnostic._replace(location=cause.location, chain=cause.chain) if cause else diagnostic

    def _floor_too_low(self, floor: Release, lowest_built: Release) -> Diagnostic:
        """Reports a floor that fails, with the best replacement that is known: proved, predicted, or none."""
        case = self._case
        if needs := true_floor(case, floor):
            fix = f'set min_cuda to "{needs}" (kbuild verify --fix)'
            diagnostic = self._failure("floor-too-low", f"declares CUDA {floor} but needs {needs}", floor, fix)
            return diagnostic._replace(needs=needs)
        predicted = case.predicted_floor()
        if predicted and predicted > floor:
            is_untried = predicted not in case.trials or case.trials[predicted].lacks_toolkit
            if is_untried:
                fix = f'set min_cuda to "{predicted}" (kbuild check --fix); `kbuild verify --install` would prove that'
                return self._failure("floor-too-low", f"declares CUDA {floor} but needs {predicted}", floor, fix)
        fix = f"it builds on {lowest_built}; `kbuild verify --find --install` finds the floor"
        return self._failure("floor-too-low", f"declares CUDA {floor} but fails there", floor, fix)

    def failures(self) -> Iterator[Diagnostic]:
        """Reports the trials that failed inside the declared range."""
        floor = self._entry.floor
        failed = [release for release, trial in self._trials_in_range.items() if trial.verdict is Verdict.FAILS]
        if floor and floor in failed and (lowest_built := self._case.lowest_that_builds(floor)):
            yield self._floor_too_low(floor, lowest_built)
            failed = [release for release in failed if release > lowest_built]
        if failed:
            yield self._failure("fails-to-build", f"fails on CUDA {join_releases(failed)}", failed[0])

    def unproved_trials(
        self, missing_toolkits: Sequence[Release], *, partial_is_enough: bool = True
    ) -> Iterator[Diagnostic]:
        """Reports the trials that proved nothing, or only a part of the entry.

        `missing_toolkits` are those of the whole run. Every entry names them all as its cause, so that the report shows
        them as one finding.
        """
        not_installed = [release for release, trial in self._trials_in_range.items() if trial.lacks_toolkit]
        if not_installed:
            headline = f"is unproved on CUDA {join_releases(not_installed)}"
            verb = "is" if len(missing_toolkits) == 1 else "are"
            cause = f"CUDA {join_releases(missing_toolkits)} {verb} not installed"
            yield self._diagnostic("unproved", headline, cause, "run `kbuild verify --install`")
        for release, trial in self._trials_in_range.items():
            if trial.verdict is Verdict.UNPROVED and not trial.lacks_toolkit:
                yield self._diagnostic("unproved", f"is unproved on CUDA {release}", trial.reason)
            elif trial.verdict is Verdict.PARTIAL:
                diagnostic = self._diagnostic("unproved", f"is only partly proved on CUDA {release}", trial.reason)
                yield diagnostic._replace(severity=Severity.NOTE) if partial_is_enough else diagnostic
        if partial_is_enough and not self._trials_in_range:
            was_passed_over = not self._case.trials and targets.is_known(self._entry.arch)
            if not was_passed_over:
                yield self._diagnostic("unproved", "is unproved", "no release in its declared range was tried")

    def run_warnings(self) -> Iterator[Diagnostic]:
        """Reports a file that was saved during the run, and the first compiler warning of a later failure."""
        if saved_files := self._case.saved_files:
            cause = f"{files.display_path(saved_files[0])} was saved while it was being proved"
            yield self._diagnostic("unproved", "is unproved", cause, "run the command again")
        for release, trial in self._trials_in_range.items():
            if trial.warning and trial.verdict.passed:
                message, location = trial.warning
                diagnostic = self._diagnostic("compiler-warning", f"gets a warning from CUDA {release}", message)
                yield diagnostic._replace(location=location or diagnostic.location)
                break

    def predictions(self) -> Iterator[Diagnostic]:
        """Reports what the static analysis says of the releases whose trials proved nothing."""
        case = self._case
        unproved = releases.set_of(
            release for release, trial in self._trials_in_range.items() if trial.verdict is Verdict.UNPROVED
        )
        if not unproved:
            return
        requirements = case.requirements()
        static_codes = {diagnostic.code for diagnostic in case.assessment.diagnostics}
        was_corrected = requirements != case.assessment.requirements and bool(static_codes & _STATIC_FAILURE_CODES)
        judgements = declaration.judge(self._entry, requirements)
        diagnostics = [diagnostic for diagnostic, cause in judgements if cause and cause.fails_on & unproved]
        for diagnostic in diagnostics:
            if diagnostic.code in static_codes or was_corrected:
                grounds = "by the tables" if diagnostic.code in static_codes else "the emitted PTX shows it"
                yield diagnostic._replace(
                    headline=f"{diagnostic.headline} ({grounds})",
                    declared_at=self._declared_at,
                    location=diagnostic.location or self._declared_at,
                )
        if was_corrected and not diagnostics and not (case.support().doubtful & unproved):
            cause = "the emitted PTX does not hold the instruction that reading found"
            yield self._diagnostic("possibly-fails", "is cleared", cause)._replace(severity=Severity.NOTE)

    def disagreements(self) -> Iterator[Diagnostic]:
        """Reports the trials that contradict a certain verdict of the analysis, up to the first unexpected failure."""
        assessment = self._case.assessment
        builds_on, doubtful = Support.from_requirements(assessment.requirements)
        certain_to_build = builds_on - doubtful
        for release, trial in sorted(self._case.trials.items()):
            if release not in releases.known():
                continue
            if trial.verdict is Verdict.BUILDS and release not in builds_on:
                cause = "`check` is certain that it fails there"
                yield self._diagnostic("static-disagreement", f"builds on CUDA {release}", cause)
            elif trial.verdict is Verdict.FAILS and release in certain_to_build and assessment.findings:
                cause = "`check` sees nothing that would"
                yield self._diagnostic("static-disagreement", f"fails on CUDA {release}", cause)
                return
