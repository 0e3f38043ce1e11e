"""Results for a machine that has no compiler, from an imported or a shared cache.

The newest release in the entry's range that has a result wins, and nvcc's result wins over NVRTC's. The
project's files must be exactly those that were compiled; the toolkit's cannot be checked, since there is none.
"""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from kbuild.cache import evidence
from kbuild.cache.evidence import Observer, Site
from kbuild.cache.item import Item
from kbuild.cache.remote import Remote
from kbuild.compiling import cache_settings, outputs
from kbuild.compiling.job import Emit, Job, Refusal
from kbuild.compiling.keys import migration, search_paths
from kbuild.compiling.keys.description import closure_of, describe
from kbuild.compiling.options import Options
from kbuild.compiling.plan.planner import Planner
from kbuild.compiling.results import Built, Status
from kbuild.cuda import releases
from kbuild.cuda.releases import Release
from kbuild.nvcc import validation
from kbuild.nvcc.toolkits.engines import Engine
from kbuild.project.manifest.dispatch import lacks_target, out_of_range
from kbuild.project.manifest.model import Entry
from kbuild.project.sources.includes import Scanner
from kbuild.system import files


class Prebuilt(NamedTuple):
    release: Release
    engine: Engine
    items: dict[Job, Item]


@functools.lru_cache(maxsize=256)
def _of_the_project(listing: bytes, dirs: tuple[str, ...]) -> bytes:
    """Keeps the evidence about the project's files, and about the folders that its flags name."""

    def is_here(path: str) -> bool:
        return not path.startswith(("<", "/")) or any(
            files.is_within(os.path.normpath(path), folder) for folder in dirs
        )

    return evidence.unpacked(listing).only(is_here).packed()


class Finder:
    def __init__(self, options: Options) -> None:
        self.store = cache_settings.local(options.config)
        self._remote = cache_settings.remote(options.config, options.warn)
        self._scanner = Scanner()
        self._observer = Observer(os.environ, self._scanner.reader.digest)

    def close(self) -> None:
        if self._remote:
            self._remote.close()

    def _holds(self, item: Item, job: Job, recipe: str) -> bool:
        if (
            not item.record.ok
            or item.record.recipe != recipe
            or not validation.is_whole(item.record.suffix, item.output)
        ):
            return False
        stored, reader = item.evidence, self._scanner.reader
        found = search_paths.of(job, os.environ, reader, None)
        if stored.visible:
            return migration.holds_for_the_project(job, stored, found, closure_of(job, self._scanner, found), reader)
        try:
            own = _of_the_project(stored.listing, found.dirs)
        except (ValueError, TypeError, AttributeError, RecursionError):
            return False
        return not self._observer.stored_stale_reason(stored._replace(listing=own), Site(job.root))

    def _recipe(self, job: Job, release: Release) -> str:
        found = search_paths.of(job, os.environ, self._scanner.reader, None)
        if found.gap:
            raise Refusal(found.gap)
        return describe(job, release, self._scanner, os.environ, found).recipe

    def _locally(self, job: Job, recipe: str) -> Item | None:
        item = self.store.get(key) if (key := self.store.key_of(recipe)) else None
        return item if item and self._holds(item, job, recipe) else None

    def _remotely(self, remote: Remote, job: Job, recipe: str) -> Item | None:
        items = (item for key in remote.keys_of(recipe) for item in remote.candidates(key))
        found = next((item for item in items if self._holds(item, job, recipe)), None)
        if found:
            with contextlib.suppress(OSError):
                self.store.put(found, sync=False)
        return found

    def _ways(
        self, entry: Entry, emit: Emit, engine: Engine | None, newest: Release | None, cuda: Release | None
    ) -> Iterator[tuple[Release, Engine, dict[Job, str]]]:
        for release in [cuda] if cuda else reversed(releases.known()):
            if out_of_range(entry, release) or lacks_target(entry, release) or (newest and release > newest):
                continue
            for name in (engine,) if engine else (Engine.NVCC, Engine.NVRTC):
                planner = Planner(release, name, self._scanner, os.environ, explicit=engine is not None)
                with contextlib.suppress(Refusal):
                    jobs = [step.job for step in planner.device_steps(emit, entry)]
                    yield release, name, {job: self._recipe(job, release) for job in jobs}

    def find(
        self, entry: Entry, emit: Emit, engine: Engine | None, cuda: Release | None, newest: Release | None = None
    ) -> Prebuilt | None:
        """What is already on this machine goes before what would have to be fetched."""
        ways = [way for way in self._ways(entry, emit, engine, newest, cuda) if way[2]]
        for release, name, recipes in ways:
            items = {job: item for job, recipe in recipes.items() if (item := self._locally(job, recipe))}
            if len(items) == len(recipes):
                return Prebuilt(release, name, items)
        if (remote := self._remote) is None:
            return None
        lookups = [
            {
                job: remote.look_up(functools.partial(self._remotely, remote, job, recipe))
                for job, recipe in recipes.items()
            }
            for _, _, recipes in ways
        ]
        for (release, name, recipes), pending in zip(ways, lookups, strict=True):
            items = {job: item for job, lookup in pending.items() if (item := remote.wait_for(lookup))}
            if len(items) == len(recipes):
                return Prebuilt(release, name, items)
        return None


def build(
    entries: Sequence[Entry], emit: Emit, engine: Engine | None, cuda: Release | None, out: str | None, options: Options
) -> list[Built]:
    results = []
    names = outputs.FileNames(entries, out, emit.suffix) if out else None
    with contextlib.closing(Finder(options)) as finder:
        for entry in entries:
            try:
                found = finder.find(entry, emit, engine, cuda)
                if found is None:
                    raise Refusal("no compiler was found, and no cache has it")
                paths = [finder.store.path(item.record.key, item.record.suffix) for item in found.items.values()]
                if names:
                    paths = names.of(entry, [job.source for job in found.items])
                    for path, item in zip(paths, found.items.values(), strict=True):
                        outputs.write(path, item.output)
                elif not all(map(os.path.exists, paths)):
                    raise outputs.unwritable_cache(finder.store.root)
                results.append(Built(entry, Status.CACHED, found.engine, found.release, tuple(paths)))
            except Refusal as refusal:
                if names:
                    names.clear(entry)
                results.append(Built(entry, Status.FAILED, engine, cuda, reason=str(refusal)))
    return results
