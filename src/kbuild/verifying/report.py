"""Puts the findings of a `verify` run together into a report."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from kbuild.checking import lock_verdicts
from kbuild.checking.results import EntryResult, Report
from kbuild.checking.rules import suppress
from kbuild.checking.rules.diagnostic import Diagnostic
from kbuild.cuda.releases import Release
from kbuild.project.config import Config
from kbuild.project.lock import file
from kbuild.project.manifest.dispatch import out_of_range
from kbuild.project.manifest.document import Document
from kbuild.verifying import lock_findings
from kbuild.verifying.case import Case
from kbuild.verifying.conclude import Conclusions, listed
from kbuild.verifying.locking import Locking
from kbuild.verifying.trials import Verdict

_MOST_NAMED = 5


def _result(case: Case) -> EntryResult:
    builds_on, doubtful = case.support()
    static = case.static.result
    is_settled = case.requirements() != case.static.requirements
    proved = case.where(Verdict.BUILDS, Verdict.FAILS)
    return static._replace(builds_on=builds_on, certain=not doubtful if is_settled else static.certain, proved=proved)


def _not_installed(cases: Sequence[Case]) -> list[Release]:
    return sorted(
        {
            release
            for case in cases
            for release, trial in case.trials.items()
            if trial.lacks_toolkit and not out_of_range(case.entry, release)
        }
    )


def _over_budget(cases: Sequence[Case]) -> Iterator[Diagnostic]:
    """Reports the trials that the budget did not reach, in one line for the whole run."""
    if left := [case for case in cases if case.left]:
        count = sum(len(case.left) for case in left)
        named = [f"{case.entry.name} on {listed(sorted(case.left))}" for case in left[:_MOST_NAMED]]
        others = f"; and those of {len(left) - _MOST_NAMED:,} more entries" if left[_MOST_NAMED:] else ""
        headline = f"the budget did not reach {count:,} of the trials: {'; '.join(named)}{others}"
        fix = "run it again, which goes on from the cache; `--format json` lists them all"
        yield Diagnostic.of("over-budget", headline, left[0].entry.manifest, None, None, fix=fix)


def _findings(
    case: Case, document: Document | None, missing: Sequence[Release], locking: Locking | None
) -> Iterator[Diagnostic]:
    conclusions = Conclusions(case, document)
    if locking:
        yield from case.static.diagnostics
        yield from lock_findings.gaps(case, locking, document, missing)
        yield from conclusions.of_the_run()
        yield from lock_findings.untried(case, locking)
    else:
        yield from conclusions.failures()
        yield from conclusions.from_the_tables()
        yield from conclusions.disagreements()
        yield from conclusions.gaps(missing)
        yield from conclusions.of_the_run()


def report(
    cases: Sequence[Case],
    documents: Mapping[str, Document],
    config: Config,
    locking: Locking | None = None,
    *,
    audited: bool = False,
) -> Report:
    """Reports on the cases. `audited` adds where the lock files disagree with this run."""
    missing = _not_installed(cases)
    found: list[Diagnostic] = []
    for case in cases:
        findings = _findings(case, documents.get(case.entry.manifest), missing, locking)
        found += [diagnostic for diagnostic in findings if diagnostic.code not in case.entry.ignore]
        if locking and audited:
            found += lock_findings.disagreements(case.entry, locking)
    found += _over_budget(cases)
    if locking and audited:
        for manifest in {file.path_for(path): path for path in documents}.values():
            found += lock_verdicts.damage(manifest, locking.locks.beside(manifest))
    found = suppress.with_severities(suppress.apply_config_ignores(config, found, ()), config.rules)
    return Report([case.static.result if locking else _result(case) for case in cases], found)
