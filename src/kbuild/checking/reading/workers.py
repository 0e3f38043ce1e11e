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
from kbuild.checking.reading import redact
from kbuild.checking.reading.budget import Budget
from kbuild.checking.reading.units import Unit
from kbuild.errors import KbuildError
from kbuild.project.sources.reader import FileRecord, Reader
from kbuild.system import progress
from kbuild.system.limits import usable_cores
from kbuild.system.privacy import Boundary

_MAX_UNITS_PER_BATCH = 48
_SECONDS_PER_BATCH = 0.1
_MIN_UNITS_PER_WORKER = 12
# Splitting a source's units among workers repeats some work, so under a budget only the first few sources are split.
_SOURCES_TO_SPLIT = 4


class _Task(NamedTuple):
    """Holds units of one source, for one worker to analyse together."""

    units: Sequence[Unit]
    finishes_source: bool = True  # no other task needs the source's text


class _BatchResult(NamedTuple):
    """Holds what a worker sends back for a batch of tasks."""

    results: list[tuple[Unit, Findings]]
    file_states: dict[str, FileRecord]
    seconds_per_unit: float


def analyse(unit: Unit, reader: Reader, *, thorough: bool = False) -> Findings:
    """Analyses one unit in this process, and returns its redacted findings."""
    # A run that finds every unit in the cache takes less time than this import does.
    from kbuild.checking.analysis.unit import analyse

    findings = analyse(
        reader, unit.path, unit.root, unit.target, unit.settings(), thorough=thorough, every_cause=unit.every_cause
    )
    # The analysis leaves reference cycles that hold megabytes of text in few objects. The garbage collector counts
    # objects, so by itself it would run too late.
    gc.collect(0)
    return redact.redact_findings(findings, Boundary(unit.quotable), reader)


def _analyse_task(task: _Task, reader: Reader) -> list[tuple[Unit, Findings]]:
    """Analyses the task's units. Then it drops a finished source's text, to leave room in memory for the headers."""
    results = [(unit, analyse(unit, reader)) for unit in task.units]
    if task.finishes_source:
        reader.evict(task.units[0].path)
        gc.collect(1)
    return results


def _analyse_in_this_process(tasks: Sequence[_Task], reader: Reader) -> Iterator[tuple[Unit, Findings]]:
    for task in tasks:
        yield from _analyse_task(task, reader)


def _analyse_batch(tasks: Sequence[_Task]) -> _BatchResult:
    """Analyses some tasks. This runs in a worker process."""
    reader = _worker_reader()
    start_time = time.perf_counter()
    gc.set_threshold(200_000, 20, 20)
    results = list(_analyse_in_this_process(tasks, reader))
    file_states = {path: reader.seen[path] for _, findings in results for path in findings.dependencies}
    return _BatchResult(results, file_states, (time.perf_counter() - start_time) / len(results))


@functools.cache
def _worker_reader() -> Reader:
    return Reader()


def _init_worker(parent_pid: int) -> None:
    """Makes this worker exit when its parent does, however the parent ends, and leaves Ctrl-C to the parent."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)

    def watch() -> None:
        while os.getppid() == parent_pid:
            time.sleep(0.2)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def _take_batch(pending: deque[_Task], unit_count: int) -> list[_Task]:
    """Removes and returns the first pending tasks, up to the one that makes `unit_count` units."""
    batch = []
    while pending and unit_count > 0:
        task = pending.popleft()
        unit_count -= len(task.units)
        batch.append(task)
    return batch


def _analyse_in_workers(
    tasks: Sequence[_Task], worker_count: int, reader: Reader, budget: Budget
) -> Iterator[tuple[Unit, Findings]]:
    """Runs the tasks in worker processes until the deadline, and yields the results as they arrive.

    Each batch is sized to take only a moment, so that the progress display moves and little is lost at the deadline.
    """
    import multiprocessing
    from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Future, ProcessPoolExecutor, wait

    context = multiprocessing.get_context("fork" if _can_fork() else "spawn")
    pending = deque(tasks)
    batch_size = 1
    unrelated_children = set(multiprocessing.active_children())
    running: set[Future[_BatchResult]] = set()
    with ProcessPoolExecutor(worker_count, context, _init_worker, (os.getpid(),)) as pool:
        try:
            while (pending or running) and budget.seconds_left != 0:
                while pending and len(running) <= worker_count:
                    running.add(pool.submit(_analyse_batch, _take_batch(pending, batch_size)))
                finished, running = wait(running, budget.seconds_left, FIRST_COMPLETED)
                for future in finished:
                    batch = future.result()
                    ideal_size = int(_SECONDS_PER_BATCH / batch.seconds_per_unit) + 1
                    batch_size = min(ideal_size, 2 * batch_size, _MAX_UNITS_PER_BATCH)
                    reader.learn(batch.file_states)
                    yield from batch.results
        except BrokenExecutor:
            raise KbuildError("an analysis worker was killed, perhaps for want of memory; run it again") from None
        finally:
            if running:
                for worker in set(multiprocessing.active_children()) - unrelated_children:
                    worker.kill()


def _can_fork() -> bool:
    """Tells whether workers can be forked. That makes them cheap to start, but is safe only with one thread."""
    return sys.platform == "linux" and threading.active_count() == 1


def _split_first_sources(tasks: list[_Task]) -> list[_Task]:
    """Gives each unit of the first few sources a task of its own.

    That lets a slow source use every core, and keeps those of its units that are done by the deadline.
    """
    split_tasks = []
    for task in tasks[:_SOURCES_TO_SPLIT]:
        split_tasks += [_Task([unit], finishes_source=False) for unit in task.units]
    return split_tasks + tasks[_SOURCES_TO_SPLIT:]


def analyse_all(units: Sequence[Unit], reader: Reader, budget: Budget) -> dict[Unit, Findings]:
    """Analyses the units in their order, source by source. Units that are not done by the deadline are left out."""
    units_by_source: dict[str, list[Unit]] = defaultdict(list)
    for unit in dict.fromkeys(units):
        units_by_source[unit.path].append(unit)
    tasks = [_Task(source_units) for source_units in units_by_source.values()]
    jobs = budget.jobs or usable_cores()
    unit_count = sum(len(task.units) for task in tasks)
    worker_count = min(jobs, len(tasks), unit_count // _MIN_UNITS_PER_WORKER)
    if tasks and budget.deadline is not None:
        tasks = _split_first_sources(tasks)
        # A deadline always needs workers, because only another process can be stopped in the middle of a unit.
        results = _analyse_in_workers(tasks, min(jobs, len(tasks)), reader, budget)
    elif worker_count > 1 and _can_fork():
        results = _analyse_in_workers(tasks, worker_count, reader, budget)
    else:
        results = _analyse_in_this_process(tasks, reader)
    findings_by_unit = {}
    with progress.track("reading", unit_count) as tracker:
        for unit, findings in results:
            findings_by_unit[unit] = findings
            tracker.finish(unit.path)
    return findings_by_unit
