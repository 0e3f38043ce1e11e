"""What `verify --lock` and `verify --locked` say: as `check` would with the new proofs, and what is amiss with them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from kbuild.checker import recorded
from kbuild.checker.assess import assess_all
from kbuild.checker.results import Report
from kbuild.config import Config
from kbuild.cuda import flags
from kbuild.lock import file
from kbuild.lock.record import Recorded
from kbuild.manifest.document import Document
from kbuild.manifest.model import Entry
from kbuild.proof.case import Case
from kbuild.proof.conclude import Conclusions, not_installed
from kbuild.proof.locking import Locking
from kbuild.proof.trials import Verdict
from kbuild.rules import suppress
from kbuild.rules.diagnostic import Diagnostic


def _contradictions(written: Recorded, found: Recorded) -> Iterator[str]:
    if wrong := written.building & found.failing:
        yield f"it fails on CUDA {wrong}, and {file.NAME} says that it builds"
    if wrong := written.failing & found.building:
        yield f"it builds on CUDA {wrong}, and {file.NAME} says that it fails"
    if set(found.also) - set(written.also) or (found.read and not written.read):
        yield f"{file.NAME} leaves out a header that it rests on, or a finding"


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


def report(
    entries: Sequence[Entry], documents: Mapping[str, Document], locking: Locking, config: Config, *, audited: bool
) -> tuple[list[Case], Report]:
    cases = [Case(assessment) for assessment in assess_all(entries, documents, standing_of=locking.standing)]
    for case in cases:
        case.trials = locking.trials.get(case.entry, {})
    missing, found = not_installed(cases), []
    for case in cases:
        # A release that has no nvcc is no gap in the run; if it is left open, the entry's own findings say so.
        with_nvcc = Case(case.static)
        with_nvcc.trials = {
            r: one for r, one in case.trials.items() if r in flags.with_nvcc() or one.verdict is Verdict.BUILDS
        }
        own = list(case.static.diagnostics)
        if with_nvcc.trials or case.entry not in locking.proofs:
            own += Conclusions(with_nvcc, documents.get(case.entry.manifest)).gaps(missing, partial_is_enough=False)
        found += [one for one in own if one.code not in case.entry.ignore]
        if audited:
            found += _audited(case.entry, locking)
    if audited:
        for manifest in {file.path_for(path): path for path in documents}.values():
            found += recorded.damage(manifest, locking.locks.beside(manifest))
    found = suppress.with_severities(suppress.apply_config_ignores(config, found, ()), config.rules)
    return cases, Report([case.static.result for case in cases], found)
