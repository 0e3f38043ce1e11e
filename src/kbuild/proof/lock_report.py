"""What `verify --lock` and `verify --locked` say: as `check` would with the new proofs, and what is amiss with them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from kbuild.checker import lock_verdicts
from kbuild.checker.assess import assess_all
from kbuild.checker.results import Report
from kbuild.config import Config
from kbuild.cuda import flags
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
    if wrong := written.built & found.failing:
        yield f"it fails on CUDA {wrong}, and {file.NAME} says that it builds"
    if wrong := written.failing & found.built:
        yield f"it builds on CUDA {wrong}, and {file.NAME} says that it fails"
    had, has = written.basis, found.basis
    lacks_a_header = set(has.also) - set(had.also)
    lacks_a_kernel = has.needs and not had.needs
    if lacks_a_header or lacks_a_kernel or (found.read and not written.read):
        yield f"{file.NAME} leaves out a header or a kernel that it rests on, or a finding"


def _audited(entry: Entry, locking: Locking) -> Iterator[Diagnostic]:
    written, found = locking.locks.standing(entry).fresh, locking.proofs.get(entry)
    if written is None:
        headline = f"{entry.name} has no fresh proof in {file.NAME}"
        yield Diagnostic.of("not-locked", headline, entry.manifest, entry.name, None, fix="run `kbuild verify --lock`")
    elif found and (cause := "; ".join(_contradictions(written, found))):
        fix = "delete its line, and run `kbuild verify --lock`"
        yield Diagnostic.of(
            "lock-disagreement", f"the proof of {entry.name} is wrong", entry.manifest, entry.name, None, cause, fix
        )


def _untried(case: Case, locking: Locking) -> Iterator[Diagnostic]:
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


def _gaps(case: Case, locking: Locking, document: Document | None, missing: Sequence[Release]) -> Iterator[Diagnostic]:
    """Reports the trials that gave no verdict. NVRTC can do no more than stand in, so that is no gap by itself."""
    counted = Case(case.static)
    counted.trials = dict(case.trials)
    for release, trial in case.trials.items():
        is_asked_for = release in locking.scope.named and trial.verdict is Verdict.UNPROVED
        if case.entry in locking.proofs and release not in flags.with_nvcc() and not is_asked_for:
            del counted.trials[release]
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
        own += [*Conclusions(case, document).of_the_run(), *_untried(case, locking)]
        found += [one for one in own if one.code not in case.entry.ignore]
        if audited:
            found += _audited(case.entry, locking)
    found += over_budget(cases)
    if audited:
        for manifest in {file.path_for(path): path for path in documents}.values():
            found += lock_verdicts.damage(manifest, locking.locks.beside(manifest))
    found = suppress.with_severities(suppress.apply_config_ignores(config, found, ()), config.rules)
    return cases, Report([case.static.result for case in cases], found)
