"""The local and the shared cache as a build uses them: results that hold come out, results that are fit go in."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable

from kbuild.build import logs
from kbuild.build.job import Job, Outcome
from kbuild.build.keys.evidence import Evidence, Inputs
from kbuild.build.options import Options
from kbuild.build.results import Product
from kbuild.cache import settings, stats
from kbuild.cache.item import Item, Record
from kbuild.cache.remote import Remote
from kbuild.cache.stats import Counts
from kbuild.cache.steps import StepCache
from kbuild.ladder.rungs import Rung
from kbuild.system import debug, files


def _evidence(item: Item) -> Evidence:
    return Evidence(item.record.inputs, item.system, item.record.visible)


class Caches:
    def __init__(self, inputs: Inputs, options: Options, *, keep_failures: bool) -> None:
        self.store = settings.local(options.config)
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
        self.remote = self.remote or settings.remote(self._options.config, self._options.warn)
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
            _evidence(item),
            read=tuple(record.inputs),
            signatures=record.signatures,
            key=record.key,
            seconds_saved=record.seconds,
        )

    def _keys(self, job: Job) -> tuple[str, str]:
        key = self._inputs.describe(job).key
        return key, self._inputs.bound_key(key, job)

    def look_up(self, job: Job) -> Product | str:
        """The stored result, or else why there is none that holds."""
        objection = ""
        for key in self._keys(job):
            item = self.store.get(key)
            if (
                item
                and (item.record.ok or self._keep_failures)
                and not (objection := self._inputs.objection(job, _evidence(item)))
            ):
                return self._hit(job, item, self.store.path(key, item.record.suffix))
        return objection

    def look_up_remotely(self, remote: Remote, job: Job) -> Product | None:
        for key in self._keys(job):
            for item in remote.candidates(key):
                if (item.record.ok or self._keep_failures) and not self._inputs.objection(job, _evidence(item)):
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

    def keep(self, job: Job, inputs: Inputs, outcome: Outcome) -> Product:
        """`inputs` are those that the compiler saw."""
        description, output = inputs.describe(job), outcome.output or b""
        product = Product(job, bool(output), output, outcome.log, False, description, transient=outcome.transient)
        product = product._replace(seconds_saved=outcome.seconds_saved)
        own = tuple(name for name in outcome.read or () if not os.path.isabs(name))
        product = product._replace(
            read=own, signatures=outcome.signatures, control_error=outcome.control_error, rung=outcome.rung
        )
        is_storable = outcome.read and not outcome.transient and (output or self._keep_failures)
        evidence = inputs.evidence(job, outcome.read or ()) if is_storable else ""
        if logs.used_the_clock(outcome.log):
            evidence = "it uses the time of day"
        if isinstance(evidence, str):
            # No record will name it, so it is never a hit; but the caller may need a path.
            name = files.digest(output)
            self._used.add(name)
            path = self._stored(lambda: self.store.write(name, job.emit.suffix, output)) if output else None
            outside = tuple(os.path.normpath(name) for name in outcome.read or () if os.path.isabs(name))
            return product._replace(path=path, uncacheable=evidence, read_outside=outside)
        holds_paths = outcome.holds_paths or inputs.depends_on_paths(job, output)
        record = Record(
            key=inputs.bound_key(description.key, job) if holds_paths else description.key,
            recipe=description.recipe,
            suffix=job.emit.suffix,
            output=files.digest(output),
            ok=product.ok,
            log=outcome.log,
            inputs=evidence.inputs,
            system=files.digest(evidence.system),
            visible=evidence.visible,
            signatures=outcome.signatures,
            seconds=round(outcome.seconds, 2),
        )
        item = Item(record, output, evidence.system)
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
