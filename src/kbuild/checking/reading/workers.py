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

from kbuild.checking.analysis.findings import Findings
from kbuild.checking.reading import progress, redact
from kbuild.checking.reading.budget import Budget
from kbuild.checking.reading.units import Unit
from kbuild.errors import KbuildError
from kbuild.project.sources.reader import Reader, Seen
from kbuild.system.limits import usable_cores
from kbuild.system.privacy import Boundary

_UNITS_PER_BATCH = 48
_SECONDS_PER_BATCH = 0.1
_UNITS_PER_WORKER = 12
# Sharing a source out repeats some of its work, so it is done only for those that a budget puts first.
_SOURCES_SHARED_OUT = 4


class _Task(NamedTuple):
    units: Sequence[Unit]  # of one source
    is_whole: bool = True


class _Batch(NamedTuple):
    found: list[tuple[Unit, Findings]]
    seen: dict[str, Seen]
    seconds_per_unit: float


def analyse(unit: Unit, reader: Reader, *, thorough: bool = False) -> Findings:
    # A run that remembers every unit never needs the analysis, which takes longer to import than it does to finish.
    from kbuild.checking.analysis.unit import analyse

    found = analyse(reader, unit.path, unit.root, unit.target, unit.settings(), thorough=thorough)
    # Its cycles hold megabytes of text in few objects, so the collector, which counts objects, would come too late.
    gc.collect(0)
    return redact.findings(found, Boundary(unit.quotable), reader)


def _analyse_task(task: _Task, reader: Reader) -> list[tuple[Unit, Findings]]:
    """A source that is done is let go, so that the headers stay in memory."""
    found = [(unit, analyse(unit, reader)) for unit in task.units]
    if task.is_whole:
        reader.let_go(task.units[0].path)
        gc.collect(1)
    return found


def _analyse_batch(tasks: Sequence[_Task]) -> _Batch:
    reader, started = _worker_reader(), time.perf_counter()
    gc.set_threshold(200_000, 20, 20)
    found = [pair for task in tasks for pair in _analyse_task(task, reader)]
    seen = {path: reader.seen[path] for _, findings in found for path in findings.dependencies}
    return _Batch(found, seen, (time.perf_counter() - started) / len(found))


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


def _take(pending: deque[_Task], units: int) -> Iterator[_Task]:
    while pending and units > 0:
        units -= len(pending[0].units)
        yield pending.popleft()


def _in_workers(
    tasks: Sequence[_Task], workers: int, reader: Reader, budget: Budget
) -> Iterator[tuple[Unit, Findings]]:
    """A batch is sized to take a moment, so that progress moves and little is lost at the deadline."""
    import multiprocessing
    from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Future, ProcessPoolExecutor, wait

    context = multiprocessing.get_context("fork" if _can_fork() else "spawn")
    pending, size, others = deque(tasks), 1, set(multiprocessing.active_children())
    running: set[Future[_Batch]] = set()
    with ProcessPoolExecutor(workers, context, _end_with, (os.getpid(),)) as pool:
        try:
            while (pending or running) and budget.seconds_left != 0:
                while pending and len(running) <= workers:
                    running.add(pool.submit(_analyse_batch, list(_take(pending, size))))
                done, running = wait(running, budget.seconds_left, FIRST_COMPLETED)
                for batch in (future.result() for future in done):
                    size = min(int(_SECONDS_PER_BATCH / batch.seconds_per_unit) + 1, 2 * size, _UNITS_PER_BATCH)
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


def analyse_all(units: Sequence[Unit], reader: Reader, budget: Budget) -> dict[Unit, Findings]:
    """Analyses the units in their order, source by source. Those that are not done by the deadline are left out."""
    by_source: dict[str, list[Unit]] = defaultdict(list)
    for unit in dict.fromkeys(units):
        by_source[unit.path].append(unit)
    tasks, jobs = [_Task(listed) for listed in by_source.values()], budget.jobs or usable_cores()
    state = progress.Progress(sum(len(task.units) for task in tasks))
    workers = min(jobs, len(tasks), state.total // _UNITS_PER_WORKER)
    if tasks and budget.deadline is not None:
        # Target by target, a slow source uses every core, and what was read of it by the deadline is kept.
        first = tasks[:_SOURCES_SHARED_OUT]
        tasks[: len(first)] = [_Task([unit], is_whole=False) for task in first for unit in task.units]
        # Only another process can be stopped in the middle of a unit.
        results = _in_workers(tasks, min(jobs, len(tasks)), reader, budget)
    elif workers > 1 and _can_fork():
        results = _in_workers(tasks, workers, reader, budget)
    else:
        results = (pair for task in tasks for pair in _analyse_task(task, reader))
    found = {}
    with progress.watcher.get()(state):
        for unit, findings in results:
            found[unit] = findings
            state.done += 1
    return found
