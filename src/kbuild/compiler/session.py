"""Gets each job's result: from the local cache, from the shared one, or by compiling it once."""

from __future__ import annotations

import contextlib
import functools
import os
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from kbuild import files
from kbuild.analysis.includes import Scanner
from kbuild.cache import settings
from kbuild.cache.item import Item, Record
from kbuild.compiler.inputs import Description, Inputs
from kbuild.compiler.job import SUFFIXES, Job, Outcome
from kbuild.compiler.kit import Kit
from kbuild.config import Config

if TYPE_CHECKING:
    from concurrent.futures import Future

    from kbuild.cache.remote import Remote
    from kbuild.compiler.cluster import Cluster
    from kbuild.compiler.engines import Engines

DEFAULT_TIMEOUT = 1800.0
_ATTEMPTS = 3


def _ignore(*_: object) -> None:
    pass


class Options(NamedTuple):
    config: Config = Config()
    jobs: int | None = None
    timeout: float = DEFAULT_TIMEOUT
    cluster: str | None = None
    warn: Callable[[str], None] = _ignore
    progress: Callable[[int, int], None] = _ignore  # done, total


class Product(NamedTuple):
    output: bytes | None  # None if it failed
    log: str
    cached: bool
    description: Description
    path: str | None = None  # in the cache, unless that cannot be written
    record: Record | None = None  # None if it was not fit to store
    miss: str = ""  # why a stored result did not hold
    transient: bool = False


class Session:
    """One build with one toolkit."""

    def __init__(
        self, kit: Kit, options: Options, scanner: Scanner | None = None, *, keep_failures: bool = False
    ) -> None:
        self.kit = kit
        self.options = options
        self.inputs = Inputs(kit, scanner)
        self.store = settings.local(options.config)
        self._keep_failures = keep_failures
        self._remote: Remote | None = None
        self._used: set[str] = set()
        self._has_grown = self._has_warned = False

    def _product(self, item: Item, description: Description, path: str | None) -> Product:
        record = item.record
        self._used |= {record.key, record.system, record.recipe}
        return Product(item.output if record.ok else None, record.log, True, description, path, record)

    def _keys(self, job: Job, description: Description) -> Iterator[str]:
        yield (key := description.key)
        yield self.inputs.bound_key(key, job)

    def look_up(self, job: Job, description: Description) -> Product | str:
        """The stored result, or else why there is none that holds."""
        objection = ""
        for key in self._keys(job, description):
            item = self.store.get(key)
            if item and (item.record.ok or self._keep_failures) and not (objection := self.inputs.objection(job, item)):
                return self._product(item, description, self.store.path(key, item.record.suffix))
        return objection

    def _look_up_remotely(self, remote: Remote, job: Job, description: Description) -> Product | None:
        for key in self._keys(job, description):
            for item in remote.candidates(key):
                if (item.record.ok or self._keep_failures) and not self.inputs.objection(job, item):
                    # It can be fetched again, so it need not survive a power cut.
                    return self._product(item, description, self._stored(lambda: self.store.put(item, sync=False)))  # noqa: B023
        return None

    def _stored(self, write: Callable[[], str]) -> str | None:
        try:
            path = write()
        except OSError as error:
            if not self._has_warned:
                self._has_warned = True
                self.options.warn(f"the cache {self.store.root} cannot be written: {error.strerror}")
            return None
        self._has_grown = True
        return path

    def _keep(self, job: Job, inputs: Inputs, description: Description, outcome: Outcome, seconds: float) -> Product:
        product = Product(outcome.output, outcome.log, False, description, transient=outcome.transient)
        output, suffix = outcome.output or b"", SUFFIXES[job.emit]
        is_storable = outcome.dependencies and not outcome.transient and (output or self._keep_failures)
        evidence = inputs.evidence(job, outcome.dependencies or ()) if is_storable else None
        if evidence is None:
            # No record will name it, so it is never a hit; but the caller may need a path.
            name = files.digest(output)
            self._used.add(name)
            return product._replace(
                path=self._stored(lambda: self.store.write(name, suffix, output)) if output else None
            )
        key = inputs.bound_key(description.key, job) if inputs.depends_on_paths(job, output) else description.key
        digests = (files.digest(output), bool(output), outcome.log, evidence.inputs, files.digest(evidence.system))
        item = Item(
            Record(key, description.recipe, suffix, *digests, evidence.visible, seconds), output, evidence.system
        )
        if self._remote:
            self._remote.upload(item)
        return self._product(item, description, self._stored(lambda: self.store.put(item)))._replace(cached=False)

    def _compile(self, job: Job, description: Description, run: Callable[[Job, Inputs], Outcome]) -> Product:
        inputs = self.inputs
        for attempt in range(_ATTEMPTS):
            started = time.time_ns()
            outcome = run(job, inputs)
            read = (*description.files, *(outcome.dependencies or ()))
            if outcome.transient or not inputs.has_moved(job, read, started):
                break
            if attempt == _ATTEMPTS - 1:
                outcome = outcome._replace(dependencies=None)
                break
            # Someone edited a file meanwhile. Digest everything afresh, and before the compiler starts.
            inputs = Inputs(self.kit)
            for path in read:
                inputs.scanner.digest(os.path.join(job.root, path))
            description = inputs.describe(job)
        return self._keep(job, inputs, description, outcome, round((time.time_ns() - started) / 1e9, 3))

    def _make(
        self,
        job: Job,
        description: Description,
        lookup: Future[Product | None] | None,
        engines: Engines,
        cluster: Cluster | None,
    ) -> Product:
        if self._remote and lookup and (found := self._remote.wait_for(lookup)):
            return found
        deadline = time.monotonic() + self.options.timeout

        def run(job: Job, inputs: Inputs) -> Outcome:
            return (cluster and cluster.run(job, inputs)) or engines.run(job)

        with files.locked(
            self.store.lock_path(description.key),
            lambda: not engines.processes.cancelled and time.monotonic() < deadline,
        ):
            stored = self.look_up(job, description)
            if isinstance(stored, Product):
                return stored
            return self._compile(job, description, run)._replace(miss=stored)

    def _cost(self, job: Job) -> int:
        """Long jobs start first, so that none is left running alone at the end."""
        with contextlib.suppress(OSError):
            return os.path.getsize(os.path.join(job.root, job.source)) + (1 << 20) * (job.engine == "host")
        return 0

    def _make_all(self, misses: dict[Job, Description], deliver: Callable[[Job, Product], None]) -> None:
        from concurrent.futures import ThreadPoolExecutor, as_completed

        from kbuild.compiler.engines import Engines, default_jobs

        slots = self.options.jobs or default_jobs()
        # Twin packages have equal jobs in different folders: the second finds the first's result in the cache.
        copies: dict[str, list[Job]] = defaultdict(list)
        for job in sorted(misses, key=self._cost, reverse=True):
            copies[misses[job].key].append(job)
        ordered = [jobs[0] for jobs in copies.values()] + [job for jobs in copies.values() for job in jobs[1:]]
        with contextlib.ExitStack() as stack:
            engines = stack.enter_context(contextlib.closing(Engines(self.kit, slots, self.options.timeout)))
            engines.expect(ordered)
            cluster = None
            if self.options.cluster:
                from kbuild.compiler.cluster import Cluster

                cluster = stack.enter_context(
                    contextlib.closing(Cluster(self.options.cluster, self.kit, self.options.timeout, ordered))
                )
            remote = self._remote = self._remote or settings.remote(self.options.config, self.options.warn)
            lookups = (
                {
                    job: remote.look_up(functools.partial(self._look_up_remotely, remote, job, misses[job]))
                    for job in ordered
                }
                if remote
                else {}
            )
            pool = stack.enter_context(ThreadPoolExecutor(cluster.window if cluster else slots))
            try:
                waiting = {
                    pool.submit(self._make, job, misses[job], lookups.pop(job, None), engines, cluster): job
                    for job in ordered
                }
                for future in as_completed(waiting):
                    deliver(waiting.pop(future), future.result())
            except BaseException:
                pool.shutdown(wait=False, cancel_futures=True)
                engines.processes.cancel()
                for part in (remote, cluster):
                    if part:
                        part.abandon()
                raise

    def run(self, jobs: Sequence[Job], deliver: Callable[[Job, Product], None]) -> None:
        """`deliver` is called on this thread, once for each distinct job, as soon as its result is there."""
        misses = {}
        for job in dict.fromkeys(jobs):
            description = self.inputs.describe(job)
            if isinstance(found := self.look_up(job, description), Product):
                deliver(job, found)
            else:
                misses[job] = description
        done = 0

        def count(job: Job, product: Product) -> None:
            nonlocal done
            done += 1
            deliver(job, product)
            self.options.progress(done, len(misses))

        if misses:
            self.options.progress(0, len(misses))
            self._make_all(misses, count)

    def close(self) -> None:
        if self._remote:
            self._remote.close()
        if self._has_grown:
            with contextlib.suppress(OSError):
                self.store.prune(self.store.max_bytes, spare=self._used)
