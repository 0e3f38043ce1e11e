"""Gets jobs' results from the caches or the compilers, for `compile`, `verify`, the JIT and the launcher alike."""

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
from kbuild.compiling.engines.local import Engines
from kbuild.compiling.engines.step_sender import StepSender
from kbuild.compiling.job import Job, Outcome
from kbuild.compiling.keys.inputs import GatherResult, Inputs
from kbuild.compiling.options import Options
from kbuild.compiling.results import Product
from kbuild.nvcc.rungs import costliest
from kbuild.nvcc.toolkits.engines import Engine
from kbuild.system import progress
from kbuild.system.limits import usable_cores
from kbuild.system.locks import work_locked
from kbuild.system.processes import Processes

if TYPE_CHECKING:
    from kbuild.compiling.engines.cluster import Cluster

_ATTEMPTS = 3
# A host binding's source is small, but its headers take as long to compile as this many bytes of kernel source.
_COST_OF_A_BINDING = 1 << 20


def _cost(job: Job) -> int:
    """Estimates how long a job takes, in bytes of kernel source."""
    with contextlib.suppress(OSError):
        size = os.path.getsize(os.path.join(job.root, job.source))
        return size + _COST_OF_A_BINDING if job.engine is Engine.HOST else size
    return 0


def _in_start_order(jobs: Sequence[Job], inputs: Inputs) -> list[Job]:
    """Sorts the jobs from the longest to the shortest, so that no long job is left running alone at the end.

    Copies of a package have equal jobs in different folders. The duplicates go last, so that they hit the cache.
    """
    jobs_by_key: dict[str, list[Job]] = defaultdict(list)
    for job in sorted(jobs, key=_cost, reverse=True):
        jobs_by_key[inputs.describe(job).key].append(job)
    originals = [group[0] for group in jobs_by_key.values()]
    duplicates = [job for group in jobs_by_key.values() for job in group[1:]]
    return originals + duplicates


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
        if isinstance(cached := caches.look_up(job), Product):
            deliver(cached)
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
        self._slots = options.jobs or usable_cores()
        processes = options.processes or Processes(options.timeout)
        address = compilers.environment.get("KBUILD_CLUSTER")
        sender = StepSender(address, compilers, processes) if address else None
        self._engines = Engines(compilers, self._slots, processes, sender)
        self._cluster: Cluster | None = None

    def _run_engine(self, job: Job, inputs: Inputs) -> Outcome:
        """Runs the job on the cluster if that is possible, and otherwise on this machine."""
        if self._cluster and (outcome := self._cluster.run(job, inputs)):
            return outcome
        return self._engines.run(job, self._caches.steps)

    def _compile(self, job: Job) -> Product:
        """Compiles the job and stores its result. It tries again if an input changes during the compile."""
        inputs = self._inputs
        rungs = []
        consulted_paths: list[str] = []
        for attempt in range(1, _ATTEMPTS + 1):
            before = inputs.snapshot(job, consulted_paths)
            outcome = self._run_engine(job, inputs)
            rungs.append(outcome.rung)
            outcome = outcome._replace(rung=costliest(rungs))
            gathered = inputs.gather(job, outcome)
            present, absent = inputs.consulted_paths(job, outcome, gathered.evidence)
            if outcome.transient or not inputs.changed_during_compile(job, before, present, absent):
                return self._caches.keep(job, inputs, outcome, gathered)
            if attempt < _ATTEMPTS:
                # A file changed meanwhile. Drop the remembered digests, and snapshot every path that this compile used.
                inputs = Inputs(self._compilers)
                consulted_paths = [*present, *absent]
        return self._caches.keep(job, inputs, outcome, GatherResult(None, "its inputs kept changing while it compiled"))

    def _make(self, job: Job, lookup: Future[Product | None] | None) -> Product:
        """Returns the result of `lookup`, the pending search of the shared cache, or else compiles the job."""
        if self._caches.remote and lookup and (remote_hit := self._caches.remote.wait_for(lookup)):
            return remote_hit
        if self._options.is_out_of_time:
            return Product(job, False, b"", "", False, self._inputs.describe(job), transient=True, never_started=True)
        deadline = time.monotonic() + self._options.timeout
        lock = self._caches.store.lock_path(self._inputs.describe(job).key)
        with work_locked(lock, lambda: not self._engines.processes.cancelled and time.monotonic() < deadline):
            # Another process may have compiled the job while this one waited for the lock.
            hit_or_reason = self._caches.look_up(job)
            if isinstance(hit_or_reason, Product):
                return hit_or_reason
            return self._compile(job)._replace(miss=hit_or_reason)

    def run(self, jobs: Sequence[Job], deliver: Callable[[Product], None]) -> None:
        """Runs the jobs in parallel, and calls `deliver` on this thread as soon as each result is ready."""
        options = self._options
        if not options.deadline:
            jobs = _in_start_order(jobs, self._inputs)
        with contextlib.ExitStack() as stack:
            if not options.processes:
                stack.callback(self._engines.processes.close)
            stack.callback(self._engines.close)
            self._engines.expect(jobs)
            if options.cluster:
                from kbuild.compiling.engines.cluster import Cluster

                self._cluster = Cluster(options.cluster, self._compilers, options.timeout)
                stack.callback(self._cluster.close)
                self._cluster.ask_for_job_workers(jobs)
            lookups = {}
            if remote := self._caches.connect():
                search = functools.partial(self._caches.look_up_remotely, remote)
                lookups = {job: remote.look_up(functools.partial(search, job)) for job in jobs}
            tracker = stack.enter_context(progress.track("compiling", len(jobs)))

            def make_and_report(job: Job) -> Product:
                name = os.path.basename(job.source)
                tracker.start(name)
                product = self._make(job, lookups.pop(job, None))
                tracker.finish(name)
                return product

            pool = stack.enter_context(ThreadPoolExecutor(self._cluster.window if self._cluster else self._slots))
            try:
                for future in as_completed([pool.submit(make_and_report, job) for job in jobs]):
                    deliver(future.result())
            except BaseException:
                pool.shutdown(wait=False, cancel_futures=True)
                if not options.processes:
                    self._engines.processes.cancel()
                for service in (remote, self._cluster):
                    if service:
                        service.abandon()
                raise
