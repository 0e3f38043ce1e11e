"""Tracks the entries of one `compile` command, and the result of each."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Sequence

from kbuild.compiling.builder import Builder
from kbuild.compiling.job import Refusal, Step
from kbuild.compiling.results import BuildResult, EntryProducts, Status
from kbuild.compiling.why import LastBuilds
from kbuild.project.manifest.dispatch import lacks_target, out_of_range
from kbuild.project.manifest.model import Entry


class Batch:
    """Holds the entries and their results. Entries are identified by position, because two may share a name."""

    def __init__(self, entries: Sequence[Entry], by_name: Collection[tuple[str, str]], builder: Builder) -> None:
        self.entries = entries
        self.builder = builder
        self.results: dict[int, BuildResult] = {}
        self.last_builds = LastBuilds(builder.caches.store.root)
        self._by_name = by_name
        self._name_counts = Counter((entry.manifest, entry.name) for entry in entries)

    def record_status(self, index: int, status: Status, reason: str = "") -> BuildResult:
        """Records and returns a result that has no outputs."""
        self.results[index] = BuildResult(
            self.entries[index], status, self.builder.engine, self.builder.release, reason=reason
        )
        return self.results[index]

    def _refuse_if_invalid(self, entry: Entry) -> None:
        if lacks_target(entry, self.builder.release):
            raise Refusal(f"CUDA {self.builder.release} has no target {entry.arch}; `kbuild check` says more")
        if entry.min_cuda and not entry.floor:
            raise Refusal(f"its min_cuda, {entry.min_cuda.text!r}, is not a CUDA release")
        if self._name_counts[entry.manifest, entry.name] > 1:
            raise Refusal("another entry of its manifest has the same name")

    def plan(self, steps_of: Callable[[Entry], list[Step]]) -> dict[int, list[Step]]:
        """Returns the steps of each entry that can be built, and records the others as skipped or failed."""
        planned = {}
        self.builder.warn_of_dialects(self.entries)
        for index, entry in enumerate(self.entries):
            if reason := out_of_range(entry, self.builder.release) or entry.generation_pending_reason:
                is_named = (entry.manifest, entry.name) in self._by_name
                self.record_status(index, Status.FAILED if is_named else Status.SKIPPED, reason)
                continue
            try:
                self._refuse_if_invalid(entry)
                if steps := self.builder.require_runnable(steps_of(entry)):
                    planned[index] = steps
                else:
                    self.record_status(index, Status.SKIPPED, "has no device code")
            except Refusal as refusal:
                self.record_status(index, Status.FAILED, str(refusal))
        return planned

    def record_products(self, index: int, made: EntryProducts, paths: Sequence[str]) -> BuildResult:
        """Records and returns the result of an entry whose jobs have finished. `paths` are its output files."""
        entry = self.entries[index]
        builder = self.builder
        reasons = [
            self.last_builds.note(entry.manifest, f"{entry.name} {product.job.source}", product)
            for product in made.products
        ]
        why = "; ".join(dict.fromkeys(filter(None, reasons)))
        status = Status.CACHED if made.cached else Status.COMPILED
        built = BuildResult(
            entry, status, made.engine(builder.engine), builder.release, tuple(paths), log=made.log, why=why
        )
        if failed := made.failure:
            built = built._replace(
                status=Status.FAILED, outputs=(), reason=builder.failure_reason(entry, failed), log=failed.log
            )
        elif rung := made.rung:
            built = built._replace(rung=rung, why=f"{why}; {rung.description}" if why else "")
        self.results[index] = built
        return built
