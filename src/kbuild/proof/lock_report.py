"""What `verify --lock` and `verify --locked` say: as `check` would with the new proofs, and what is amiss with them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from kbuild.checker import lock_verdicts
from kbuild.checker.assess import assess_all
from kbuild.checker.results import Report
from kbuild.config import Config
from kbuild.cuda import flags, targets
from kbuild.cuda.releases import Release
from kbuild.lock import file
from kbuild.lock.record import Recorded
from kbuild.manifest.document import Document
from kbuild.manifest.model import Entry
from kbuild.proof.case import Case
from kbuild.proof.conclude import Conclusions, not_installed, over_budget
from kbuild.proof.locking import Locking
from kbuild.proof.trials import Verdict
from kbuild.rules import suppress
from kbuild.rules.catalog import Severity
from kbuild.rules.diagnostic import Diagnostic


def _contradictions(written: Recorded, found: Recorded) -> Iterator[str]:
    if wrong := written.building & found.failing:
        yield f"it fails on CUDA {wrong}, and {file.NAME} says that it builds"
    if wrong := written.failing & found.building:
        yield f"it builds on CUDA {wrong}, and {file.NAME} says that it fails"
    had, has = written.basis, found.basis
    lacks_a_header = not written.is_of_the_first_method and set(has.also) - set(had.also)
    lacks_a_kernel = not written.is_of_the_first_method and has.needs and not had.needs
    if lacks_a_header or lacks_a_kernel or (found.read and not written.read):
        yield f"{file.NAME} leaves out a header or a kernel that it rests on, or a finding"


def _audited(entry: Entry, locking: Locking) -> Iterator[Diagnostic]:
    written, found = locking.written(entry).fresh, locking.proofs.get(entry)
    if written is None:
        headline = f"{entry.name} has no fresh proof in {file.NAME}"
        yield Diagnostic.of("not-locked", headline, entry.manifest, entry.name, None, fix="run `kbuild verify --lock`")
    elif found and (cause := "; ".join(_contradictions(written, found))):
        fix = "delete its line, and run `kbuild verify --lock`"
        yield Diagnostic.of(
            "lock-disagreement", f"the proof of {entry.name} is wrong", entry.manifest, entry.name, None, cause, fix
        )


def _floor_without_nvcc(entry: Entry, proof: Recorded | None) -> Iterator[Diagnostic]:
    declared = entry.declared_range & targets.available(entry.arch)
    if proof and declared and declared.oldest in (proof.inferred | proof.partly) - flags.with_nvcc():
        cause = f"no nvcc {declared.oldest} is at hand, and a later one built the same code"
        found = Diagnostic.of(
            "unproved", f"the floor of {entry.name} is inferred", entry.manifest, entry.name, None, cause
        )
        yield found._replace(severity=Severity.NOTE)


def _gaps(case: Case, locking: Locking, document: Document | None, missing: Sequence[Release]) -> Iterator[Diagnostic]:
    """A release that has no nvcc is no gap in the run, unless it was asked for and nothing of it was compiled."""
    counted = Case(case.static)
    counted.trials = {
        release: trial
        for release, trial in case.trials.items()
        if release in flags.with_nvcc() or (release in locking.search.only and trial.verdict is Verdict.UNPROVED)
    }
    return Conclusions(counted, document).gaps(missing, partial_is_enough=False)


def report(
    entries: Sequence[Entry], documents: Mapping[str, Document], locking: Locking, config: Config, *, audited: bool
) -> tuple[list[Case], Report]:
    cases = [Case(assessment) for assessment in assess_all(entries, documents, standing_of=locking.standing)]
    for case in cases:
        case.trials, case.saved = locking.trials.get(case.entry, {}), locking.saved.get(case.entry, [])
        case.left = locking.left.get(case.entry, set())
    missing, found = not_installed(cases), []
    for case in cases:
        document = documents.get(case.entry.manifest)
        own = [*case.static.diagnostics, *_gaps(case, locking, document, missing)]
        own += [
            *Conclusions(case, document).of_the_run(),
            *_floor_without_nvcc(case.entry, locking.proofs.get(case.entry)),
        ]
        found += [one for one in own if one.code not in case.entry.ignore]
        if audited:
            found += _audited(case.entry, locking)
    found += over_budget(cases)
    if audited:
        for manifest in {file.path_for(path): path for path in documents}.values():
            found += lock_verdicts.damage(manifest, locking.locks.beside(manifest))
    found = suppress.with_severities(suppress.apply_config_ignores(config, found, ()), config.rules)
    return cases, Report([case.static.result for case in cases], found)
