"""Turns entries into units, each analysed once, and analyses them on all cores."""

from __future__ import annotations

import functools
import gc
import hashlib
import itertools
import sys
import threading
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from kbuild import files
from kbuild.analysis.findings import Findings
from kbuild.analysis.library import Library, Seen
from kbuild.checker import progress
from kbuild.cuda import flags, releases, targets
from kbuild.cuda.releases import ReleaseSet
from kbuild.errors import SourceError
from kbuild.manifest.model import Entry, Flags

Variants = tuple[tuple[tuple[str, ...], ReleaseSet], ...]
_SOURCES_PER_BATCH = 48
_SOURCES_PER_WORKER = 12


class Unit(NamedTuple):
    path: str
    root: str
    target: str
    variants: Variants  # each distinct command line, with the releases that get it
    include_dirs: tuple[str, ...]
    nvrtc: bool

    @property
    def key(self) -> str:
        return hashlib.blake2b(repr(self).encode(errors="surrogatepass"), digest_size=12).hexdigest()


@functools.lru_cache(maxsize=4096)
def _command_lines(listed: Flags, arch: str) -> Variants:
    variants: dict[tuple[str, ...], ReleaseSet] = defaultdict(int)
    for release in releases.members(targets.available(arch)):
        variants[listed.on(release)] |= releases.only(release)
    return tuple(variants.items())


def command_lines(entry: Entry, library: Library) -> Variants:
    def read(name: str) -> str | None:
        try:
            source = library.open(entry.locate(name))
        except SourceError:
            return None
        return source.text.encode("latin-1").decode(errors="surrogateescape") if source else None

    variants = _command_lines(entry.flags, entry.arch)
    return tuple((flags.expanded(words, read, as_nvcc=True), where) for words, where in variants)


def of_entry(entry: Entry, library: Library) -> list[Unit]:
    if not targets.is_known(entry.arch):
        return []
    virtual = flags.virtual_target(entry.gencodes[0][0], entry.arch) if entry.gencodes else None
    target = virtual if virtual and not targets.available(entry.arch) & ~targets.available(virtual) else entry.arch
    variants = command_lines(entry, library)
    return [
        Unit(entry.locate(source.path), entry.root, target, variants, entry.include_dirs, False)
        if source.nvrtc_options is None
        else Unit(
            entry.locate(source.path),
            entry.root,
            target,
            _of_nvrtc(source.nvrtc_options, target),
            entry.include_dirs,
            True,
        )
        for source in entry.sources
    ]


def _of_nvrtc(options: tuple[str, ...], target: str) -> Variants:
    return ((options, targets.available(target)),)


def analyse(unit: Unit, library: Library, *, thorough: bool = False) -> Findings:
    from kbuild.analysis import settings
    from kbuild.analysis.unit import analyse

    variants: dict[settings.Settings, ReleaseSet] = defaultdict(int)
    for words, where in unit.variants:
        variants[settings.of_flags(words, unit.root, unit.include_dirs, unit.nvrtc)] |= where
    return analyse(library, unit.path, unit.root, unit.target, list(variants.items()), thorough=thorough)


def _analyse_source(units: Sequence[Unit], library: Library) -> list[Findings]:
    """The units of one source, which is then let go so that the headers stay in memory."""
    found = [analyse(unit, library) for unit in units]
    library.let_go(units[0].path)
    return found


def _analyse_batch(by_source: Sequence[Sequence[Unit]]) -> tuple[list[Findings], dict[str, Seen]]:
    library = _worker_library()
    gc.set_threshold(200_000, 20, 20)
    found = [findings for units in by_source for findings in _analyse_source(units, library)]
    return found, {path: library.seen[path] for findings in found for path in findings.dependencies}


@functools.cache
def _worker_library() -> Library:
    return Library()


def _in_workers(by_source: list[list[Unit]], workers: int, library: Library) -> Iterator[list[Findings]]:
    import multiprocessing
    from concurrent.futures import ProcessPoolExecutor

    size = min(_SOURCES_PER_BATCH, len(by_source) // (4 * workers) + 1)
    batches = [by_source[start : start + size] for start in range(0, len(by_source), size)]
    with ProcessPoolExecutor(workers, multiprocessing.get_context("fork")) as pool:
        for found, seen in pool.map(_analyse_batch, batches):
            library.learn(seen)
            yield found


def analyse_all(units: Sequence[Unit], library: Library) -> dict[Unit, Findings]:
    ordered = sorted(set(units))
    by_source = [list(group) for _, group in itertools.groupby(ordered, lambda unit: unit.path)]
    workers = min(files.usable_cores(), len(by_source) // _SOURCES_PER_WORKER)
    # Forking is what makes workers cheap to start, and it is safe only while there is one thread.
    if workers < 2 or sys.platform != "linux" or threading.active_count() > 1:
        results: Iterator[list[Findings]] = (_analyse_source(group, library) for group in by_source)
    else:
        results = _in_workers(by_source, workers, library)
    found: list[Findings] = []
    state = progress.Progress(len(ordered))
    with progress.watcher.get()(state):
        for some in results:
            found += some
            state.done = len(found)
    return dict(zip(ordered, found, strict=True))
