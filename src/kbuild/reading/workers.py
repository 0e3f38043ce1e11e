"""Analyses units, on all cores if there are many."""

from __future__ import annotations

import functools
import gc
import os
import signal
import sys
import threading
import time
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from kbuild.analysis.findings import Findings
from kbuild.errors import KbuildError
from kbuild.reading import progress, redact
from kbuild.reading.pace import Pace
from kbuild.reading.units import Unit
from kbuild.sources.reader import Reader, Seen
from kbuild.system.limits import usable_cores
from kbuild.system.privacy import Boundary

_SOURCES_PER_BATCH = 48
_SECONDS_PER_BATCH = 0.1
_UNITS_PER_WORKER = 12


class _Batch(NamedTuple):
    found: list[tuple[Unit, Findings]]
    seen: dict[str, Seen]
    seconds_per_source: float


def analyse(unit: Unit, reader: Reader, *, thorough: bool = False) -> Findings:
    # A run that remembers every unit never needs the analysis, which takes longer to import than it does to finish.
    from kbuild.analysis.unit import analyse

    found = analyse(reader, unit.path, unit.root, unit.target, unit.settings(), thorough=thorough)
    return redact.findings(found, Boundary(unit.quotable), reader)


def _analyse_source(units: Sequence[Unit], reader: Reader) -> list[tuple[Unit, Findings]]:
    """The units of one source, which is then let go so that the headers stay in memory."""
    found = [(unit, analyse(unit, reader)) for unit in units]
    reader.let_go(units[0].path)
    return found


def _analyse_batch(by_source: Sequence[Sequence[Unit]]) -> _Batch:
    reader, started = _worker_reader(), time.perf_counter()
    gc.set_threshold(200_000, 20, 20)
    found = [pair for units in by_source for pair in _analyse_source(units, reader)]
    seen = {path: reader.seen[path] for _, findings in found for path in findings.dependencies}
    return _Batch(found, seen, (time.perf_counter() - started) / len(by_source))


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


def _in_workers(
    by_source: list[list[Unit]], workers: int, reader: Reader, pace: Pace
) -> Iterator[tuple[Unit, Findings]]:
    """A batch is sized to take a moment, so that progress moves and little is lost at the deadline."""
    import multiprocessing
    from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Future, ProcessPoolExecutor, wait

    context = multiprocessing.get_context("fork" if _can_fork() else "spawn")
    pending, size, others = deque(by_source), 1, set(multiprocessing.active_children())
    running: set[Future[_Batch]] = set()
    with ProcessPoolExecutor(workers, context, _end_with, (os.getpid(),)) as pool:
        try:
            while (pending or running) and pace.seconds_left != 0:
                while pending and len(running) <= workers:
                    running.add(
                        pool.submit(_analyse_batch, [pending.popleft() for _ in range(min(size, len(pending)))])
                    )
                done, running = wait(running, pace.seconds_left, FIRST_COMPLETED)
                for batch in (future.result() for future in done):
                    size = min(int(_SECONDS_PER_BATCH / batch.seconds_per_source) + 1, 2 * size, _SOURCES_PER_BATCH)
                    reader.learn(batch.seen)
                    yield from batch.found
        except BrokenExecutor:
            raise KbuildError("an analysis worker was killed, perhaps for want of memory; run it again") from None
        finally:
            for worker in set(multiprocessing.active_children()) - others if running else ():
                worker.kill()


def _can_fork() -> bool:
    """Forking is what makes workers cheap to start, and it is safe only while there is one thread."""
    return sys.platform == "linux" and threading.active_count() == 1


def analyse_all(units: Sequence[Unit], reader: Reader, pace: Pace) -> dict[Unit, Findings]:
    """Analyses the units in their order, source by source. Those that are not done by the deadline are left out."""
    by_source: dict[str, list[Unit]] = defaultdict(list)
    for unit in dict.fromkeys(units):
        by_source[unit.path].append(unit)
    groups, jobs = list(by_source.values()), pace.jobs or usable_cores()
    state = progress.Progress(sum(map(len, groups)))
    workers = min(jobs, len(groups), state.total // _UNITS_PER_WORKER)
    if groups and pace.deadline is not None:
        # Only another process can be stopped in the middle of a unit.
        results = _in_workers(groups, min(jobs, len(groups)), reader, pace)
    elif workers > 1 and _can_fork():
        results = _in_workers(groups, workers, reader, pace)
    else:
        results = (pair for group in groups for pair in _analyse_source(group, reader))
    found = {}
    with progress.watcher.get()(state):
        for unit, findings in results:
            found[unit] = findings
            state.done += 1
    return found
