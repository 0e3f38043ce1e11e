"""Finds each max_cuda that nothing calls for any more."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from kbuild.checking.entry_result import EntryResult
from kbuild.checking.rules.diagnostic import Diagnostic, location_of
from kbuild.cuda import flags, releases, targets
from kbuild.cuda.releases import ReleaseSet
from kbuild.project.manifest.model import Entry, Manifest

CODE = "unneeded-ceiling"


def has_declared_ceiling(entry: Entry) -> bool:
    """Tells whether the entry's ceiling is a max_cuda, and not the end of a target that `all` stands for."""
    return entry.ceiling is not None and entry.max_cuda is not None and "max_cuda" in entry.max_cuda.at


def run_above(entry: Entry, candidates: ReleaseSet) -> ReleaseSet:
    """Returns the candidates that follow the entry's ceiling without a gap."""
    above = releases.everything().after(entry.ceiling) if entry.ceiling else releases.NONE
    gaps = above - (candidates & targets.available(entry.arch))
    return above.before(gaps.oldest) if gaps else above


def _unobstructed(entry: Entry, result: EntryResult) -> ReleaseSet:
    """Returns the releases above the ceiling that nothing speaks against. A doubt counts where an nvcc could try."""
    return run_above(entry, result.builds_on - (result.doubtful & flags.with_nvcc()))


def _diagnostic(manifest: Manifest, entry: Entry, free: ReleaseSet, is_proved: bool) -> Diagnostic:
    assert entry.max_cuda
    headline = f"{entry.name} has a max_cuda of {entry.ceiling}"
    action = "remove max_cuda" if free.newest == releases.known()[-1] else f'set max_cuda to "{free.newest}"'
    if is_proved:
        cause, fix = f"it builds on CUDA {free}", f"{action} (kbuild check --fix)"
    else:
        cause = f"nothing in it rules out CUDA {free}"
        fix = f"have a compiler agree (kbuild verify --lock --install), and `kbuild check --fix` will {action}"
    place = location_of(manifest.document, entry.max_cuda.at)
    diagnostic = Diagnostic.create(CODE, headline, manifest.path, entry.name, place, cause, fix)
    return diagnostic._replace(allows=free.newest if is_proved else None)


def report_unneeded(manifest: Manifest, results: Mapping[str, EntryResult]) -> Iterator[Diagnostic]:
    """Reports a max_cuda if every entry that shares it builds beyond it. `results` are by entry name."""
    sharers = defaultdict(list)
    for entry in manifest.entries:
        if entry.max_cuda and has_declared_ceiling(entry):
            sharers[entry.max_cuda.at].append(entry)
    entries: Sequence[Entry]
    for entries in sharers.values():
        if not all(entry.name in results for entry in entries):
            continue
        if free := releases.intersection(_unobstructed(entry, results[entry.name]) for entry in entries):
            is_proved = all(results[entry.name].proved & free for entry in entries)
            yield from (_diagnostic(manifest, entry, free, is_proved) for entry in entries)
