"""Finds results in an imported or a shared cache, for a machine that has no compiler.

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
from kbuild.compiling.results import BuildResult, Status
from kbuild.cuda import releases
from kbuild.cuda.releases import Release
from kbuild.nvcc import validation
from kbuild.nvcc.toolkits.engines import Engine
from kbuild.project.manifest.dispatch import lacks_target, out_of_range
from kbuild.project.manifest.model import Entry
from kbuild.project.sources.includes import Scanner
from kbuild.system import files


class PrebuiltResult(NamedTuple):
    """Holds the cached items for all of an entry's jobs, and the release and engine that built them."""

    release: Release
    engine: Engine
    items: dict[Job, Item]


class _Candidate(NamedTuple):
    """Describes one way in which an entry may have been built."""

    release: Release
    engine: Engine
    recipes: dict[Job, str]  # each job's `Description.recipe`


@functools.lru_cache(maxsize=256)
def _project_evidence(listing: bytes, dirs: tuple[str, ...]) -> bytes:
    """Keeps only the evidence about the project's files, and about the folders that its flags name."""

    def belongs_to_project(path: str) -> bool:
        if not path.startswith(("<", "/")):
            return True
        return any(files.is_within(os.path.normpath(path), folder) for folder in dirs)

    return evidence.unpacked(listing).only(belongs_to_project).packed()


class PrebuiltFinder:
    """Searches the caches by recipe, which is the part of a key that can be computed without a compiler."""

    def __init__(self, options: Options) -> None:
        self.store = cache_settings.local(options.config)
        self._remote = cache_settings.remote(options.config, options.warn)
        self._scanner = Scanner()
        self._observer = Observer(os.environ, self._scanner.reader.digest)

    def close(self) -> None:
        if self._remote:
            self._remote.close()

    def _is_valid(self, item: Item, job: Job, recipe: str) -> bool:
        """Tells whether the item is a complete, successful result for the project's files as they are on disk."""
        record = item.record
        if not record.ok or record.recipe != recipe or not validation.is_complete(record.suffix, item.output):
            return False
        stored = item.evidence
        reader = self._scanner.reader
        paths = search_paths.for_job(job, os.environ, reader, None)
        if stored.visible:  # only legacy records have this field
            return migration.holds_for_the_project(job, stored, paths, closure_of(job, self._scanner, paths), reader)
        try:
            listing = _project_evidence(stored.listing, paths.dirs)
        except (ValueError, TypeError, AttributeError, RecursionError):
            return False
        return not self._observer.stored_stale_reason(stored._replace(listing=listing), Site(job.root))

    def _recipe(self, job: Job, release: Release) -> str:
        paths = search_paths.for_job(job, os.environ, self._scanner.reader, None)
        if paths.gap:
            raise Refusal(paths.gap)
        return describe(job, release, self._scanner, os.environ, paths).recipe

    def _local_item(self, job: Job, recipe: str) -> Item | None:
        key = self.store.key_of(recipe)
        item = self.store.get(key) if key else None
        return item if item and self._is_valid(item, job, recipe) else None

    def _remote_item(self, remote: Remote, job: Job, recipe: str) -> Item | None:
        """Returns the shared cache's first valid item for the recipe, and copies it to the local cache."""
        for key in remote.keys_of(recipe):
            for item in remote.candidates(key):
                if self._is_valid(item, job, recipe):
                    with contextlib.suppress(OSError):
                        self.store.put(item, sync=False)
                    return item
        return None

    def _candidates(
        self, entry: Entry, emit: Emit, engine: Engine | None, newest: Release | None, cuda: Release | None
    ) -> Iterator[_Candidate]:
        """Yields the ways in which the entry may have been built, from the most preferred to the least."""
        releases_to_try = [cuda] if cuda else reversed(releases.known())
        engines_to_try = [engine] if engine else [Engine.NVCC, Engine.NVRTC]
        for release in releases_to_try:
            if out_of_range(entry, release) or lacks_target(entry, release):
                continue
            if newest and release > newest:
                continue
            for candidate_engine in engines_to_try:
                planner = Planner(release, candidate_engine, self._scanner, os.environ, explicit=engine is not None)
                with contextlib.suppress(Refusal):
                    if jobs := [step.job for step in planner.device_steps(emit, entry)]:
                        yield _Candidate(release, candidate_engine, {job: self._recipe(job, release) for job in jobs})

    def _find_locally(self, candidates: Sequence[_Candidate]) -> PrebuiltResult | None:
        for release, engine, recipes in candidates:
            items = {job: item for job, recipe in recipes.items() if (item := self._local_item(job, recipe))}
            if len(items) == len(recipes):
                return PrebuiltResult(release, engine, items)
        return None

    def _find_remotely(self, remote: Remote, candidates: Sequence[_Candidate]) -> PrebuiltResult | None:
        # Every lookup starts before the first wait, so that they run concurrently.
        search = functools.partial(self._remote_item, remote)
        lookups = []
        for _, _, recipes in candidates:
            lookups.append({job: remote.look_up(functools.partial(search, job, recipes[job])) for job in recipes})
        for (release, engine, recipes), pending in zip(candidates, lookups, strict=True):
            items = {job: item for job, lookup in pending.items() if (item := remote.wait_for(lookup))}
            if len(items) == len(recipes):
                return PrebuiltResult(release, engine, items)
        return None

    def find(
        self, entry: Entry, emit: Emit, engine: Engine | None, cuda: Release | None, newest: Release | None = None
    ) -> PrebuiltResult | None:
        """Returns the best cached build of the entry. Any local result is preferred to one that must be fetched."""
        candidates = list(self._candidates(entry, emit, engine, newest, cuda))
        if result := self._find_locally(candidates):
            return result
        if self._remote is None:
            return None
        return self._find_remotely(self._remote, candidates)


def build(
    entries: Sequence[Entry], emit: Emit, engine: Engine | None, cuda: Release | None, out: str | None, options: Options
) -> list[BuildResult]:
    """Serves each entry from the caches, writing into `out` if it is given. An entry that no cache has fails."""
    results = []
    names = outputs.FileNames(entries, out, emit.suffix) if out else None
    with contextlib.closing(PrebuiltFinder(options)) as finder:
        for entry in entries:
            try:
                prebuilt = finder.find(entry, emit, engine, cuda)
                if prebuilt is None:
                    raise Refusal("no compiler was found, and no cache has it")
                paths = [finder.store.path(item.record.key, item.record.suffix) for item in prebuilt.items.values()]
                if names:
                    paths = names.paths_for(entry, [job.source for job in prebuilt.items])
                    for path, item in zip(paths, prebuilt.items.values(), strict=True):
                        outputs.write(path, item.output)
                elif not all(map(os.path.exists, paths)):
                    raise outputs.unwritable_cache(finder.store.root)
                results.append(BuildResult(entry, Status.CACHED, prebuilt.engine, prebuilt.release, tuple(paths)))
            except Refusal as refusal:
                if names:
                    names.clear(entry)
                results.append(BuildResult(entry, Status.FAILED, engine, cuda, reason=str(refusal)))
    return results
