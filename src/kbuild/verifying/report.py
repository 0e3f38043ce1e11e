"""Puts the findings of a `verify` run together into a report."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from kbuild.checking import lock_verdicts
from kbuild.checking.entry_result import EntryResult
from kbuild.checking.results import Report
from kbuild.checking.rules import suppress
from kbuild.checking.rules.diagnostic import Diagnostic
from kbuild.cuda.releases import Release
from kbuild.project.config import Config
from kbuild.project.lock import file
from kbuild.project.manifest.dispatch import out_of_range
from kbuild.project.manifest.document import Document
from kbuild.verifying import lock_findings
from kbuild.verifying.case import Case
from kbuild.verifying.conclude import CaseReporter, join_releases
from kbuild.verifying.locking import LockRun
from kbuild.verifying.trials import Verdict

_MAX_NAMED_ENTRIES = 5


def _entry_result(case: Case) -> EntryResult:
    """Returns the result of the static analysis, corrected by the trials."""
    builds_on, doubtful = case.support()
    proved = case.releases_with(Verdict.BUILDS, Verdict.FAILS)
    result = case.assessment.result._replace(builds_on=builds_on, proved=proved)
    if case.requirements() != case.assessment.requirements:
        result = result._replace(certain=not doubtful)
    return result


def _missing_toolkits(cases: Sequence[Case]) -> list[Release]:
    """Returns the declared releases that could not be tried because they are not installed."""
    missing = set()
    for case in cases:
        for release, trial in case.trials.items():
            if trial.lacks_toolkit and not out_of_range(case.entry, release):
                missing.add(release)
    return sorted(missing)


def _report_over_budget(cases: Sequence[Case]) -> Iterator[Diagnostic]:
    """Reports the trials that the budget did not reach, in one diagnostic for the whole run."""
    unfinished_cases = [case for case in cases if case.over_budget]
    if not unfinished_cases:
        return
    trial_count = sum(len(case.over_budget) for case in unfinished_cases)
    examples = "; ".join(
        f"{case.entry.name} on {join_releases(sorted(case.over_budget))}"
        for case in unfinished_cases[:_MAX_NAMED_ENTRIES]
    )
    headline = f"the budget did not reach {trial_count:,} of the trials: {examples}"
    if len(unfinished_cases) > _MAX_NAMED_ENTRIES:
        headline += f"; and those of {len(unfinished_cases) - _MAX_NAMED_ENTRIES:,} more entries"
    fix = "run it again, which goes on from the cache; `--format json` lists them all"
    yield Diagnostic.create("over-budget", headline, unfinished_cases[0].entry.manifest, None, None, fix=fix)


def _case_diagnostics(
    case: Case, document: Document | None, missing_toolkits: Sequence[Release], lock_run: LockRun | None
) -> Iterator[Diagnostic]:
    reporter = CaseReporter(case, document)
    if lock_run:
        yield from case.assessment.diagnostics
        yield from lock_findings.report_unproved(case, lock_run, document, missing_toolkits)
        yield from reporter.run_warnings()
        yield from lock_findings.report_untried(case, lock_run)
    else:
        yield from reporter.failures()
        yield from reporter.predictions()
        yield from reporter.disagreements()
        yield from reporter.unproved_trials(missing_toolkits)
        yield from reporter.run_warnings()


def build_report(
    cases: Sequence[Case],
    documents: Mapping[str, Document],
    config: Config,
    lock_run: LockRun | None = None,
    *,
    is_audit: bool = False,
) -> Report:
    """Reports on the cases. `is_audit` adds where the lock files disagree with this run."""
    missing_toolkits = _missing_toolkits(cases)
    diagnostics: list[Diagnostic] = []
    for case in cases:
        for diagnostic in _case_diagnostics(case, documents.get(case.entry.manifest), missing_toolkits, lock_run):
            if diagnostic.code not in case.entry.ignore:
                diagnostics.append(diagnostic)
        if lock_run and is_audit:
            diagnostics += lock_findings.report_disagreements(case.entry, lock_run)
    diagnostics += _report_over_budget(cases)
    if lock_run and is_audit:
        manifest_by_lock = {file.path_for(manifest): manifest for manifest in documents}
        for manifest in manifest_by_lock.values():
            diagnostics += lock_verdicts.report_damage(manifest, lock_run.locks.lock_for(manifest))
    diagnostics = suppress.with_severities(suppress.apply_config_ignores(config, diagnostics, ()), config.rules)
    results = [case.assessment.result if lock_run else _entry_result(case) for case in cases]
    return Report(results, diagnostics)
