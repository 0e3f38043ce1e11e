"""Names and writes the files of a build. Nothing that a manifest says can lead outside the output folder."""

from __future__ import annotations

import contextlib
import functools
import os
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

from kbuild.compiling.job import Refusal
from kbuild.errors import KbuildError, ManifestError
from kbuild.project.manifest.load import load
from kbuild.project.manifest.model import Entry
from kbuild.project.manifest.search import MANIFEST_NAMES
from kbuild.system import files


def inside(folder: str, relative: str) -> str:
    path = os.path.normpath(os.path.join(folder, relative))
    if not files.is_within(os.path.realpath(os.path.dirname(path)), os.path.realpath(folder)):
        raise Refusal(f"{relative!r} would be written outside {files.shown(folder)}")
    return path


def unwritable_cache(root: Path) -> KbuildError:
    return KbuildError(f"the cache {root} cannot be written; pass --out, or set KBUILD_CACHE_DIR")


def write(path: str, content: bytes) -> None:
    """An unchanged file keeps its time, so that whatever is built from it is not rebuilt."""
    if files.digest_of(path) != files.digest(content):
        os.makedirs(os.path.dirname(path), exist_ok=True)
        files.write_atomically(path, content, sync=False)


def _stem(path: str) -> str:
    return os.path.splitext(os.path.basename(path))[0]


def package_folders(entries: Sequence[Entry], out: str) -> dict[str, str]:
    """Maps each manifest's folder to its mirror under `out`."""
    roots = {entry.root for entry in entries}
    common = os.path.commonpath(list(roots))
    return {root: os.path.normpath(os.path.join(out, os.path.relpath(root, common))) for root in roots}


def _listed_sources(manifests: Collection[str]) -> set[str]:
    """Of these manifests, and of any others beside them."""
    folders = {os.path.dirname(path) for path in manifests}
    found = set()
    for path in {*manifests, *(os.path.join(folder, name) for folder in folders for name in MANIFEST_NAMES)}:
        with contextlib.suppress(ManifestError):
            found |= {entry.locate(source.path) for entry in load(path).entries for source in entry.sources}
    return set(map(os.path.realpath, found))


class FileNames:
    """`<name>.cubin`, and something longer only where that would clash."""

    def __init__(self, entries: Sequence[Entry], out: str, suffix: str) -> None:
        self._out = out
        self._suffix = suffix
        self._uses = Counter(name for name, _ in {(entry.name, entry.manifest) for entry in entries})
        self._folders = package_folders(entries, out)
        self._manifests = {entry.manifest for entry in entries}
        self._inputs: set[str] = set()

    @functools.cached_property
    def _sources(self) -> set[str]:
        return _listed_sources(self._manifests)

    def protect(self, paths: Iterable[str]) -> None:
        """These are read by the build, so none of its results may take their place."""
        self._inputs.update(os.path.realpath(path) for path in paths if path.endswith(self._suffix))

    def _is_an_input(self, path: str) -> bool:
        real = os.path.realpath(path)
        # Only PTX is both a source and a result. Any file may be named by a flag, or included.
        return real in self._inputs or (self._suffix == ".ptx" and os.path.lexists(path) and real in self._sources)

    def _folder(self, entry: Entry) -> str:
        if "/" in entry.name or "\\" in entry.name or entry.name.startswith("."):
            raise Refusal(f"its name is not a plain file name, so it would be written outside {files.shown(self._out)}")
        if self._uses[entry.name] == 1:
            return self._out
        return os.path.join(self._folders[entry.root], os.path.splitext(os.path.basename(entry.manifest))[0])

    def of(self, entry: Entry, sources: Sequence[str]) -> list[str]:
        stems = list(map(_stem, sources))
        if len(set(stems)) < len(stems):
            stems = [f"{index}.{stem}" for index, stem in enumerate(stems)]
        names = [entry.name] if len(sources) == 1 else [f"{entry.name}.{stem}" for stem in stems]
        folder = self._folder(entry)
        paths = [os.path.join(folder, name + self._suffix) for name in names]
        for path in paths:
            if folder != self._out:
                inside(self._out, path)
            if self._is_an_input(path):
                raise Refusal(f"its result would replace {files.shown(path)}, which is a source; choose another --out")
        return paths

    def clear(self, entry: Entry, keep: Collection[str] = ()) -> None:
        """Removes what an earlier build left under any name that the entry's results could have."""
        with contextlib.suppress(Refusal):
            folder, count = self._folder(entry), len(entry.sources)
            stems = [_stem(source.path) for source in entry.sources]
            names = [entry.name, *(f"{entry.name}.{stem}" for stem in stems)]
            names += (f"{entry.name}.{n}.{stem}" for stem in stems if len(set(stems)) < count for n in range(count))
            for path in (os.path.join(folder, name + self._suffix) for name in names):
                if path not in keep and os.path.lexists(path) and not self._is_an_input(path):
                    os.unlink(inside(self._out, path))
