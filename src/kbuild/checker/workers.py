"""Analyses units, on all cores if there are many."""

from __future__ import annotations

import functools
import gc
import itertools
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator, Sequence

from kbuild.analysis.findings import Findings
from kbuild.checker import progress, redact
from kbuild.checker.units import Unit
from kbuild.errors import KbuildError
from kbuild.sources.reader import Reader, Seen
from kbuild.system.limits import usable_cores
from kbuild.system.privacy import Boundary

_SOURCES_PER_BATCH = 48
_SOURCES_PER_WORKER = 12


def analyse(unit: Unit, reader: Reader, *, thorough: bool = False) -> Findings:
    # A run that remembers every unit never needs the analysis, which takes longer to import than it does to finish.
    from kbuild.analysis.unit import analyse

    found = analyse(reader, unit.path, unit.root, unit.target, unit.settings(), thorough=thorough)
    return redact.findings(found, Boundary(unit.quotable), reader)


def _analyse_source(units: Sequence[Unit], reader: Reader) -> list[Findings]:
    """The units of one source, which is then let go so that the headers stay in memory."""
    found = [analyse(unit, reader) for unit in units]
    reader.let_go(units[0].path)
    return found


def _analyse_batch(by_source: Sequence[Sequence[Unit]]) -> tuple[list[Findings], dict[str, Seen]]:
    reader = _worker_reader()
    gc.set_threshold(200_000, 20, 20)
    found = [findings for units in by_source for findings in _analyse_source(units, reader)]
    return found, {path: reader.seen[path] for findings in found for path in findings.dependencies}


@functools.cache
def _worker_reader() -> Reader:
    return Reader()


def _end_with(parent: int) -> None:
    """A worker outlives no parent, however that ends, and leaves an interrupt to it."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def _in_workers(by_source: list[list[Unit]], workers: int, reader: Reader) -> Iterator[list[Findings]]:
    import multiprocessing
    from concurrent.futures import BrokenExecutor, ProcessPoolExecutor

    size = min(_SOURCES_PER_BATCH, len(by_source) // (4 * workers) + 1)
    batches = [by_source[start : start + size] for start in range(0, len(by_source), size)]
    others = set(multiprocessing.active_children())
    with ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _end_with, (os.getpid(),)) as pool:
        try:
            for found, seen in pool.map(_analyse_batch, batches):
                reader.learn(seen)
                yield found
        except BrokenExecutor:
            raise KbuildError("an analysis worker was killed, perhaps for want of memory; run it again") from None
        except BaseException:
            for worker in set(multiprocessing.active_children()) - others:
                worker.kill()
            raise


def analyse_all(units: Sequence[Unit], reader: Reader) -> dict[Unit, Findings]:
    ordered = sorted(dict.fromkeys(units), key=lambda unit: (unit.path, unit.target))
    by_source = [list(group) for _, group in itertools.groupby(ordered, lambda unit: unit.path)]
    workers = min(usable_cores(), len(by_source) // _SOURCES_PER_WORKER)
    # Forking is what makes workers cheap to start, and it is safe only while there is one thread.
    if workers < 2 or sys.platform != "linux" or threading.active_count() > 1:
        results: Iterator[list[Findings]] = (_analyse_source(group, reader) for group in by_source)
    else:
        results = _in_workers(by_source, workers, reader)
    found: list[Findings] = []
    state = progress.Progress(len(ordered))
    with progress.watcher.get()(state):
        for some in results:
            found += some
            state.done = len(found)
    return dict(zip(ordered, found, strict=True))
