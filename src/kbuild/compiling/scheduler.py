"""The one path from jobs to their results, for `compile`, `verify`, the JIT and the launcher."""

from __future__ import annotations

import contextlib
import functools
import os
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from typing import TYPE_CHECKING

from kbuild.compiling.caches import Caches
from kbuild.compiling.compilers import Compilers
from kbuild.compiling.engines.local import Engines, default_jobs
from kbuild.compiling.job import Job
from kbuild.compiling.keys.inputs import Gathered, Inputs
from kbuild.compiling.options import Options
from kbuild.compiling.results import Product
from kbuild.nvcc.rungs import costliest
from kbuild.nvcc.toolkits.engines import Engine
from kbuild.system.locks import work_locked
from kbuild.system.processes import Processes

if TYPE_CHECKING:
    from kbuild.compiling.engines.cluster import Cluster

_ATTEMPTS = 3
# A binding is small, and its headers take as long as this many bytes of kernel.
_COST_OF_A_BINDING = 1 << 20


def _cost(job: Job) -> int:
    with contextlib.suppress(OSError):
        size = os.path.getsize(os.path.join(job.root, job.source))
        return size + _COST_OF_A_BINDING if job.engine is Engine.HOST else size
    return 0


def _in_order(jobs: Sequence[Job], inputs: Inputs) -> list[Job]:
    """Long jobs start first, so that none is left running alone at the end.

    Twin packages have equal jobs in different folders. Those go last, and find their twin's result in the cache.
    """
    copies: dict[str, list[Job]] = defaultdict(list)
    for job in sorted(jobs, key=_cost, reverse=True):
        copies[inputs.describe(job).key].append(job)
    return [twins[0] for twins in copies.values()] + [job for twins in copies.values() for job in twins[1:]]


def make(
    jobs: Iterable[Job],
    compilers: Compilers,
    inputs: Inputs,
    caches: Caches,
    options: Options,
    deliver: Callable[[Product], None],
) -> None:
    """Gets each job's result: from the local cache, from the shared one, or by compiling it."""
    misses = []
    for job in dict.fromkeys(jobs):
        if isinstance(found := caches.look_up(job), Product):
            deliver(found)
        else:
            misses.append(job)
    if misses:
        _Scheduler(compilers, inputs, caches, options).run(misses, deliver)


class _Scheduler:
    """Gets the results that the local cache lacks, for one batch of jobs."""

    def __init__(self, compilers: Compilers, inputs: Inputs, caches: Caches, options: Options) -> None:
        self._compilers = compilers
        self._inputs = inputs
        self._caches = caches
        self._options = options
        self._slots = options.jobs or default_jobs()
        self._engines = Engines(compilers, self._slots, options.processes or Processes(options.timeout))
        self._cluster: Cluster | None = None

    def _compile(self, job: Job) -> Product:
        inputs, rungs, looked_at = self._inputs, [], list[str]()
        for attempt in range(1, _ATTEMPTS + 1):
            before = inputs.snapshot(job, looked_at)
            outcome = (self._cluster and self._cluster.run(job, inputs)) or self._engines.run(job, self._caches.steps)
            rungs.append(outcome.rung)
            outcome = outcome._replace(rung=costliest(rungs))
            gathered = inputs.gather(job, outcome)
            present, absent = inputs.looked_at(job, outcome, gathered.evidence)
            if outcome.transient or not inputs.has_moved(job, before, present, absent):
                return self._caches.keep(job, inputs, outcome, gathered)
            if attempt < _ATTEMPTS:
                # Someone changed a file meanwhile. Look at everything afresh, and before the compiler starts.
                inputs, looked_at = Inputs(self._compilers), [*present, *absent]
        return self._caches.keep(job, inputs, outcome, Gathered(None, "its inputs kept changing while it compiled"))

    def _make(self, job: Job, lookup: Future[Product | None] | None) -> Product:
        if self._caches.remote and lookup and (found := self._caches.remote.wait_for(lookup)):
            return found
        if self._options.is_out_of_time:
            return Product(job, False, b"", "", False, self._inputs.describe(job), transient=True, is_left=True)
        deadline = time.monotonic() + self._options.timeout
        lock = self._caches.store.lock_path(self._inputs.describe(job).key)
        with work_locked(lock, lambda: not self._engines.processes.cancelled and time.monotonic() < deadline):
            stored = self._caches.look_up(job)
            return stored if isinstance(stored, Product) else self._compile(job)._replace(miss=stored)

    def run(self, jobs: Sequence[Job], deliver: Callable[[Product], None]) -> None:
        """`deliver` is called on this thread, as soon as each result is there."""
        options = self._options
        jobs = jobs if options.deadline else _in_order(jobs, self._inputs)
        options.progress(0, len(jobs))
        with contextlib.ExitStack() as stack:
            if not options.processes:
                stack.callback(self._engines.processes.close)
            stack.callback(self._engines.close)
            self._engines.expect(jobs)
            if options.cluster:
                from kbuild.compiling.engines.cluster import Cluster

                self._cluster = Cluster(options.cluster, self._compilers, options.timeout, jobs)
                stack.callback(self._cluster.close)
            lookups = {}
            if remote := self._caches.connect():
                search = functools.partial(self._caches.look_up_remotely, remote)
                lookups = {job: remote.look_up(functools.partial(search, job)) for job in jobs}
            pool = stack.enter_context(ThreadPoolExecutor(self._cluster.window if self._cluster else self._slots))
            try:
                futures = as_completed([pool.submit(self._make, job, lookups.pop(job, None)) for job in jobs])
                for done, future in enumerate(futures, 1):
                    deliver(future.result())
                    options.progress(done, len(jobs))
            except BaseException:
                pool.shutdown(wait=False, cancel_futures=True)
                if not options.processes:
                    self._engines.processes.cancel()
                for part in (remote, self._cluster):
                    if part:
                        part.abandon()
                raise
