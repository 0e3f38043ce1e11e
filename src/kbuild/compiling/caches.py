"""The local and the shared cache as a build uses them: results that hold come out, results that are fit go in."""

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
from kbuild.compiling.keys.inputs import Gathered, Inputs
from kbuild.compiling.options import Options
from kbuild.compiling.results import Product
from kbuild.nvcc import validation
from kbuild.nvcc.rungs import Rung
from kbuild.system import debug, files


class Caches:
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
        """A build of local hits alone never opens the shared cache."""
        self.remote = self.remote or cache_settings.remote(self._options.config, self._options.warn)
        return self.remote

    def _hit(self, job: Job, item: Item, path: str | None) -> Product:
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

    def _keys(self, job: Job) -> tuple[str, str]:
        return self._inputs.describe(job).key, self._inputs.bound_key(job)

    def _is_wanted(self, item: Item) -> bool:
        return item.record.ok or self._keep_failures

    def _migrated(self, job: Job) -> Product | None:
        """Takes over a result that an earlier release stored, under today's key and with today's evidence."""
        for item in filter(None, map(self.store.get, self._inputs.first_keys(job))):
            record = item.record
            is_whole = not record.ok or job.emit is Emit.PROOF or validation.is_whole(record.suffix, item.output)
            found = self._is_wanted(item) and is_whole and self._inputs.migrated(job, item.evidence, item.output)
            if found:
                outcome = Outcome(item.output or None, record.log, tuple(found[0]), False, record.signatures)
                product = self.keep(job, self._inputs, outcome._replace(seconds=record.seconds), found[1])
                path = product.path or self.store.path(record.key, record.suffix)
                return product._replace(cached=True, path=path, seconds_saved=record.seconds)
        return None

    def look_up(self, job: Job) -> Product | str:
        """Returns the stored result, or else why there is none that holds."""
        if reason := self._inputs.gap(job):
            return reason
        for item in filter(None, map(self.store.get, self._keys(job))):
            if self._is_wanted(item) and not (reason := self._inputs.stale_reason(job, item.evidence)):
                return self._hit(job, item, self.store.path(item.record.key, item.record.suffix))
        return self._migrated(job) or reason

    def look_up_remotely(self, remote: Remote, job: Job) -> Product | None:
        if self._inputs.gap(job):
            return None
        for key in self._keys(job):
            for item in remote.candidates(key):
                if self._is_wanted(item) and not self._inputs.stale_reason(job, item.evidence):
                    # It can be fetched again, so it need not survive a power cut.
                    return self._hit(job, item, self._stored(functools.partial(self.store.put, item, sync=False)))
        return None

    def _stored(self, write: Callable[[], str]) -> str | None:
        try:
            return write()
        except OSError as error:
            if not self._has_warned:
                self._has_warned = True
                self._options.warn(f"the cache {self.store.root} cannot be written: {error.strerror}")
            return None

    def _without_a_record(self, product: Product, outcome: Outcome) -> Product:
        """It is never a hit, but `compile` may need a path."""
        job, output, path = product.job, product.output, None
        if output and job.emit is not Emit.COMMAND:
            self._used.add(name := files.digest(output))
            path = self._stored(lambda: self.store.write(name, job.emit.suffix, output))
        outside = tuple(os.path.normpath(name) for name in outcome.read or () if os.path.isabs(name))
        return product._replace(path=path, read_outside=outside)

    def keep(self, job: Job, inputs: Inputs, outcome: Outcome, gathered: Gathered) -> Product:
        """`inputs` are those that the compiler saw."""
        description, output = inputs.describe(job), outcome.output or b""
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
        )
        # A wrapper's result is no hit here. It is still of use to a machine that has no compiler, and to a package.
        is_of_use = (output or self._keep_failures) and not (job.call and product.uncacheable)
        if gap or gathered.evidence is None or not is_of_use:
            return self._without_a_record(product, outcome)
        evidence = inputs.to_store(job, outcome.read or (), gathered.evidence)
        record = Record(
            key=inputs.bound_key(job) if gathered.holds_paths else description.key,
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
        return product._replace(path=self._stored(lambda: self.store.put(item)), evidence=evidence, key=record.key)

    def count(self, product: Product) -> None:
        if product.is_left:
            return
        if rung := Rung.FILES if product.cached else product.rung:
            counts = Counts(hits={rung: 1})
        else:
            counts = Counts(not_cached={product.uncacheable: 1}) if product.uncacheable else Counts(misses=1)
        self._counts = self._counts.plus(counts._replace(seconds_saved=product.seconds_saved))
        debug.log(
            f"{product.job.source}: {f'hit by {rung}' if rung else product.uncacheable or product.miss or 'miss'}"
        )

    def close(self) -> None:
        if self._counts != Counts():
            stats.add(self.store.root, self._counts)
        if self.remote:
            self.remote.close()
        self.store.trim(spare=self._used)
