"""Finds what is missing from the proofs of `verify --lock`, and where a lock is wrong for `verify --locked`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from kbuild.checking.rules.catalog import Severity
from kbuild.checking.rules.diagnostic import Diagnostic
from kbuild.cuda import flags
from kbuild.cuda.releases import Release
from kbuild.project.lock import file
from kbuild.project.lock.record import Recorded
from kbuild.project.manifest.document import Document
from kbuild.project.manifest.model import Entry
from kbuild.verifying.case import Case
from kbuild.verifying.conclude import Conclusions
from kbuild.verifying.locking import Locking
from kbuild.verifying.trials import Verdict


def _contradictions(written: Recorded, found: Recorded) -> Iterator[str]:
    if wrong := written.built & found.failing:
        yield f"it fails on CUDA {wrong}, and {file.NAME} says that it builds"
    if wrong := written.failing & found.built:
        yield f"it builds on CUDA {wrong}, and {file.NAME} says that it fails"
    had, has = written.basis, found.basis
    lacks_a_header = set(has.also) - set(had.also)
    lacks_a_kernel = has.needs and not had.needs
    if lacks_a_header or lacks_a_kernel or (found.read and not written.read):
        yield f"{file.NAME} leaves out a header or a kernel that it rests on, or a finding"


def disagreements(entry: Entry, locking: Locking) -> Iterator[Diagnostic]:
    written, found = locking.locks.standing(entry).fresh, locking.proofs.get(entry)
    if written is None:
        headline = f"{entry.name} has no fresh proof in {file.NAME}"
        yield Diagnostic.of("not-locked", headline, entry.manifest, entry.name, None, fix="run `kbuild verify --lock`")
    elif found and (cause := "; ".join(_contradictions(written, found))):
        fix = "delete its line, and run `kbuild verify --lock`"
        yield Diagnostic.of(
            "lock-disagreement", f"the proof of {entry.name} is wrong", entry.manifest, entry.name, None, cause, fix
        )


def untried(case: Case, locking: Locking) -> Iterator[Diagnostic]:
    entry, declared = case.entry, case.entry.declared_releases
    if (proof := locking.proofs.get(entry)) is None:
        return
    if missing := locking.scope.not_installed(entry) - proof.tried:
        headline, cause = f"{entry.name} is untried on CUDA {missing}", "those toolkits are not installed"
        fix = "pass --install, or list the releases that you want as `releases` in [tool.kbuild]"
        yield Diagnostic.of("untried", headline, entry.manifest, entry.name, None, cause, fix)
    if declared and declared.oldest not in proof.tried | flags.with_nvcc():
        cause = f"CUDA {declared.oldest} has no nvcc that kbuild can install, so reading judges it"
        headline = f"the floor of {entry.name} is untried"
        found = Diagnostic.of("untried", headline, entry.manifest, entry.name, None, cause)
        yield found._replace(severity=Severity.NOTE)


def gaps(case: Case, locking: Locking, document: Document | None, missing: Sequence[Release]) -> Iterator[Diagnostic]:
    """Reports the trials that gave no verdict. NVRTC can do no more than stand in, so that is no gap by itself."""
    counted = Case(case.static)
    counted.trials = dict(case.trials)
    for release, trial in case.trials.items():
        is_asked_for = release in locking.scope.named and trial.verdict is Verdict.UNPROVED
        if case.entry in locking.proofs and release not in flags.with_nvcc() and not is_asked_for:
            del counted.trials[release]
    return Conclusions(counted, document).gaps(missing, partial_is_enough=False)
