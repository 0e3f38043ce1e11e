"""Finds what is missing from the proofs of `verify --lock`, and where a lock is wrong for `verify --locked`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from kbuild.checking.rules.catalog import Severity
from kbuild.checking.rules.diagnostic import Diagnostic
from kbuild.cuda import flags
from kbuild.cuda.releases import Release
from kbuild.project.lock import file
from kbuild.project.lock.record import LockRecord
from kbuild.project.manifest.document import Document
from kbuild.project.manifest.model import Entry
from kbuild.verifying.case import Case
from kbuild.verifying.conclude import CaseReporter
from kbuild.verifying.locking import LockRun
from kbuild.verifying.trials import Verdict


def _contradictions(recorded: LockRecord, actual: LockRecord) -> Iterator[str]:
    """Describes each way in which this run's proof contradicts the one in the file."""
    if unexpected_failures := recorded.built & actual.failing:
        yield f"it fails on CUDA {unexpected_failures}, and {file.NAME} says that it builds"
    if unexpected_passes := recorded.failing & actual.built:
        yield f"it builds on CUDA {unexpected_passes}, and {file.NAME} says that it fails"
    lacks_a_header = set(actual.basis.also) - set(recorded.basis.also)
    lacks_a_kernel = actual.basis.needs and not recorded.basis.needs
    lacks_a_finding = actual.read and not recorded.read
    if lacks_a_header or lacks_a_kernel or lacks_a_finding:
        yield f"{file.NAME} leaves out a header or a kernel that it rests on, or a finding"


def report_disagreements(entry: Entry, lock_run: LockRun) -> Iterator[Diagnostic]:
    """Reports an entry whose proof in the lock file is missing, stale or wrong."""
    recorded = lock_run.locks.status(entry).fresh
    actual = lock_run.proofs.get(entry)
    if recorded is None:
        headline = f"{entry.name} has no fresh proof in {file.NAME}"
        yield Diagnostic.create(
            "not-locked", headline, entry.manifest, entry.name, None, fix="run `kbuild verify --lock`"
        )
    elif actual and (cause := "; ".join(_contradictions(recorded, actual))):
        headline = f"the proof of {entry.name} is wrong"
        fix = "delete its line, and run `kbuild verify --lock`"
        yield Diagnostic.create("lock-disagreement", headline, entry.manifest, entry.name, None, cause, fix)


def report_untried(case: Case, lock_run: LockRun) -> Iterator[Diagnostic]:
    """Reports the declared releases that the entry's proof leaves out for want of an nvcc."""
    entry = case.entry
    proof = lock_run.proofs.get(entry)
    if proof is None:
        return
    if not_installed := lock_run.scope.not_installed(entry) - proof.tried:
        headline = f"{entry.name} is untried on CUDA {not_installed}"
        cause = "those toolkits are not installed"
        fix = "pass --install, or list the releases that you want as `releases` in [tool.kbuild]"
        yield Diagnostic.create("untried", headline, entry.manifest, entry.name, None, cause, fix)
    declared = entry.declared_releases
    if declared and declared.oldest not in (proof.tried | flags.with_nvcc()):
        headline = f"the floor of {entry.name} is untried"
        cause = f"CUDA {declared.oldest} has no nvcc that kbuild can install, so reading judges it"
        diagnostic = Diagnostic.create("untried", headline, entry.manifest, entry.name, None, cause)
        yield diagnostic._replace(severity=Severity.NOTE)


def report_unproved(
    case: Case, lock_run: LockRun, document: Document | None, missing_toolkits: Sequence[Release]
) -> Iterator[Diagnostic]:
    """Reports the trials that gave no verdict.

    A release without an nvcc can never be proved in full. So if the entry has a proof, such a release is reported only
    if the user named it and nothing could be proved on it.
    """
    reportable_case = Case(case.assessment)
    for release, trial in case.trials.items():
        is_expected_gap = case.entry in lock_run.proofs and release not in flags.with_nvcc()
        is_unmet_request = release in lock_run.scope.requested and trial.verdict is Verdict.UNPROVED
        if is_unmet_request or not is_expected_gap:
            reportable_case.trials[release] = trial
    return CaseReporter(reportable_case, document).unproved_trials(missing_toolkits, partial_is_enough=False)
