"""The entries of one `compile`, and what has become of each."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Sequence

from kbuild.compiling.builder import Builder
from kbuild.compiling.job import Refusal, Step
from kbuild.compiling.results import Built, Made, Status
from kbuild.compiling.why import LastBuilds
from kbuild.project.manifest.dispatch import lacks_target, out_of_range
from kbuild.project.manifest.model import Entry


class Batch:
    """Entries are known by their position, because two may have one name."""

    def __init__(self, entries: Sequence[Entry], by_name: Collection[tuple[str, str]], builder: Builder) -> None:
        self.entries = entries
        self.builder = builder
        self.results: dict[int, Built] = {}
        self.last_builds = LastBuilds(builder.caches.store.root)
        self._by_name = by_name
        self._repeats = Counter((entry.manifest, entry.name) for entry in entries)

    def settle(self, index: int, status: Status, reason: str = "") -> Built:
        self.results[index] = Built(
            self.entries[index], status, self.builder.engine, self.builder.release, reason=reason
        )
        return self.results[index]

    def _refuse_if_unsound(self, entry: Entry) -> None:
        if lacks_target(entry, self.builder.release):
            raise Refusal(f"CUDA {self.builder.release} has no target {entry.arch}; `kbuild check` says more")
        if entry.min_cuda and not entry.floor:
            raise Refusal(f"its min_cuda, {entry.min_cuda.text!r}, is not a CUDA release")
        if self._repeats[entry.manifest, entry.name] > 1:
            raise Refusal("another entry of its manifest has the same name")

    def plan(self, steps_of: Callable[[Entry], list[Step]]) -> dict[int, list[Step]]:
        """The steps of the entries that can be built; the others are settled."""
        planned = {}
        self.builder.warn_of_dialects(self.entries)
        for index, entry in enumerate(self.entries):
            if reason := out_of_range(entry, self.builder.release) or entry.awaited:
                is_named = (entry.manifest, entry.name) in self._by_name
                self.settle(index, Status.FAILED if is_named else Status.SKIPPED, reason)
                continue
            try:
                self._refuse_if_unsound(entry)
                if steps := self.builder.runnable(steps_of(entry)):
                    planned[index] = steps
                else:
                    self.settle(index, Status.SKIPPED, "has no device code")
            except Refusal as refusal:
                self.settle(index, Status.FAILED, str(refusal))
        return planned

    def conclude(self, index: int, made: Made, paths: Sequence[str]) -> Built:
        entry, builder = self.entries[index], self.builder
        why = "; ".join(
            dict.fromkeys(filter(None, (self.last_builds.note(entry, product) for product in made.products)))
        )
        status = Status.CACHED if made.cached else Status.COMPILED
        built = Built(entry, status, made.engine(builder.engine), builder.release, tuple(paths), log=made.log, why=why)
        if failed := made.failure:
            built = built._replace(
                status=Status.FAILED, outputs=(), reason=builder.reason(entry, failed), log=failed.log
            )
        elif rung := made.rung:
            built = built._replace(rung=rung, why=why and f"{why}; {rung.sparing}")
        self.results[index] = built
        return built
