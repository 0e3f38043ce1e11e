"""Looks up and stores a build's results in the local and the shared cache."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable

from kbuild.cache import stats
from kbuild.cache.item import Item, Record
from kbuild.cache.remote import Remote
from kbuild.cache.stats import Counts
from kbuild.cache.steps import StepCache
from kbuild.compiling import cache_settings, logs
from kbuild.compiling.job import Emit, Job, Outcome
from kbuild.compiling.keys.inputs import GatherResult, Inputs
from kbuild.compiling.options import Options
from kbuild.compiling.results import Product
from kbuild.nvcc import validation
from kbuild.nvcc.rungs import Rung
from kbuild.system import debug, files


class Caches:
    """Serves the cached results that are still valid, stores new ones, and counts hits and misses."""

    def __init__(self, inputs: Inputs, options: Options, *, keep_failures: bool) -> None:
        self.store = cache_settings.local(options.config)
        self.remote: Remote | None = None
        self.steps = StepCache(self.store, lambda: self.remote)
        self._inputs = inputs
        self._options = options
        self._keep_failures = keep_failures
        self._used: set[str] = set()
        self._counts = Counts()
        self._has_warned = False

    def connect(self) -> Remote | None:
        """Opens the shared cache, if there is one. A build that has only local hits never calls this."""
        self.remote = self.remote or cache_settings.remote(self._options.config, self._options.warn)
        return self.remote

    def _hit(self, job: Job, item: Item, path: str | None) -> Product:
        """Returns the product for a cache hit, and protects its files from this build's eviction."""
        record = item.record
        self._used |= {record.key, record.system, record.recipe}
        return Product(
            job,
            record.ok,
            item.output,
            record.log,
            True,
            self._inputs.describe(job),
            path,
            item.evidence,
            read=tuple(record.inputs),
            signatures=record.signatures,
            key=record.key,
            seconds_saved=record.seconds,
        )

    def _is_wanted(self, item: Item) -> bool:
        return item.record.ok or self._keep_failures

    def _migrate_legacy_result(self, job: Job) -> Product | None:
        """Finds a result that an earlier kbuild stored, and stores it again with the current key and evidence."""
        for item in filter(None, map(self.store.get, self._inputs.legacy_keys(job))):
            record = item.record
            has_binary = record.ok and job.emit is not Emit.PROOF
            if has_binary and not validation.is_complete(record.suffix, item.output):
                continue
            if not self._is_wanted(item):
                continue
            if migrated := self._inputs.migrate(job, item.evidence, item.output):
                read, gathered = migrated
                outcome = Outcome(
                    item.output or None, record.log, tuple(read), signatures=record.signatures, seconds=record.seconds
                )
                product = self.keep(job, self._inputs, outcome, gathered)
                path = product.path or self.store.path(record.key, record.suffix)
                return product._replace(cached=True, path=path, seconds_saved=record.seconds)
        return None

    def look_up(self, job: Job) -> Product | str:
        """Returns the job's result from the local cache, or else the reason for the miss, which may be empty."""
        if gap := self._inputs.gap(job):
            return gap
        stale_reason = ""
        for item in filter(None, map(self.store.get, self._inputs.keys(job).values())):
            if not self._is_wanted(item):
                continue
            stale_reason = self._inputs.stale_reason(job, item.evidence)
            if not stale_reason:
                return self._hit(job, item, self.store.path(item.record.key, item.record.suffix))
        return self._migrate_legacy_result(job) or stale_reason

    def look_up_remotely(self, remote: Remote, job: Job) -> Product | None:
        """Returns the job's result from the shared cache, if it has a valid one, and copies it to the local cache."""
        if self._inputs.gap(job):
            return None
        for key in self._inputs.keys(job).values():
            for item in remote.candidates(key):
                if self._is_wanted(item) and not self._inputs.stale_reason(job, item.evidence):
                    # It can be fetched again, so it need not survive a power cut.
                    return self._hit(job, item, self._try_write(functools.partial(self.store.put, item, sync=False)))
        return None

    def _try_write(self, write: Callable[[], str]) -> str | None:
        """Calls `write` and returns its path. If the cache cannot be written, warns once and returns None."""
        try:
            return write()
        except OSError as error:
            if not self._has_warned:
                self._has_warned = True
                self._options.warn(f"the cache {self.store.root} cannot be written: {error.strerror}")
            return None

    def _store_output_only(self, product: Product, outcome: Outcome) -> Product:
        """Stores an output without a record. It can never be a hit, but `compile` may need a path to it."""
        job = product.job
        path = None
        if product.output and job.emit is not Emit.COMMAND:
            digest = files.digest(product.output)
            self._used.add(digest)
            path = self._try_write(lambda: self.store.write(digest, job.emit.suffix, product.output))
        outside = tuple(os.path.normpath(name) for name in outcome.read or () if os.path.isabs(name))
        return product._replace(path=path, read_outside=outside)

    def keep(self, job: Job, inputs: Inputs, outcome: Outcome, gathered: GatherResult) -> Product:
        """Turns a compile's outcome into a product, and stores it in both caches if it can be cached.

        `inputs` must be the inputs that the compiler saw.
        """
        description = inputs.describe(job)
        output = outcome.output or b""
        gap = "it uses the time of day" if logs.used_the_clock(outcome.log) else gathered.gap
        product = Product(
            job,
            bool(output),
            output,
            outcome.log,
            False,
            description,
            uncacheable=gap or inputs.gap(job),
            transient=outcome.transient,
            read=tuple(name for name in outcome.read or () if not os.path.isabs(name)),
            signatures=outcome.signatures,
            control_error=outcome.control_error,
            rung=outcome.rung,
            seconds_saved=outcome.seconds_saved,
            seconds_spent=outcome.seconds - outcome.seconds_saved,
        )
        if gap or gathered.evidence is None:
            return self._store_output_only(product, outcome)
        is_unwanted_failure = not output and not self._keep_failures
        # A result from a wrapped compiler is never a hit here, but a package or a machine with no compiler can still
        # use its record. Neither uses the results of the launcher.
        is_uncacheable_call = job.call and product.uncacheable
        if is_unwanted_failure or is_uncacheable_call:
            return self._store_output_only(product, outcome)
        evidence = inputs.to_store(job, outcome.read or (), gathered.evidence)
        record = Record(
            key=inputs.keys(job)[gathered.binding],
            recipe=description.recipe,
            suffix=job.emit.suffix,
            output=files.digest(output),
            ok=product.ok,
            log=outcome.log,
            inputs=dict(evidence.inputs),
            system=files.digest(evidence.listing),
            visible="",
            signatures=outcome.signatures,
            seconds=round(outcome.seconds, 2),
        )
        item = Item(record, output, evidence.listing)
        if self.remote:
            self.remote.upload(item)
        self._used |= {record.key, record.system, record.recipe}
        path = self._try_write(lambda: self.store.put(item))
        return product._replace(path=path, evidence=evidence, key=record.key)

    def count(self, product: Product) -> None:
        """Adds a product to the cache statistics and to the debug log."""
        if product.never_started:
            return
        reason = f" ({product.miss})" if product.miss else ""
        rung = Rung.FILES if product.cached else product.rung
        if rung and rung is not Rung.PTX:
            counts = Counts(hits={rung: 1})
            message = f"hit by {rung}{reason}"
        elif product.uncacheable:
            counts = Counts(not_cached={product.uncacheable: 1})
            message = f"not cached: {product.uncacheable}"
        else:
            counts = Counts(misses=1, ptxas_spared=int(rung is Rung.PTX))
            message = f"miss{reason}"
        source = files.joined(product.job.root, product.job.source)
        counts = counts._replace(seconds_saved=product.seconds_saved, seconds_by_source={source: product.seconds_spent})
        self._counts = self._counts.plus(counts)
        debug.log(f"{product.job.source}: {message}")

    def close(self) -> None:
        """Saves the statistics, closes the shared cache, and trims the local one, keeping what this build used."""
        if self._counts != Counts():
            stats.add(self.store.root, self._counts)
        if self.remote:
            self.remote.close()
        self.store.trim(spare=self._used)
