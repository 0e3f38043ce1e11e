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
    """Joins the two paths. Raises Refusal if the result lies outside `folder` once links are followed."""
    path = os.path.normpath(os.path.join(folder, relative))
    if not files.is_within(os.path.realpath(os.path.dirname(path)), os.path.realpath(folder)):
        raise Refusal(f"{relative!r} would be written outside {files.display_path(folder)}")
    return path


def unwritable_cache(root: Path) -> KbuildError:
    return KbuildError(f"the cache {root} cannot be written; pass --out, or set KBUILD_CACHE_DIR")


def write(path: str, content: bytes) -> None:
    """Writes a file unless it already has this content, so that its time stays and nothing is rebuilt from it."""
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
    """Returns the real paths of the sources of these manifests, and of any other manifests in their folders."""
    folders = {os.path.dirname(path) for path in manifests}
    neighbours = (os.path.join(folder, name) for folder in folders for name in MANIFEST_NAMES)
    sources = set()
    for path in {*manifests, *neighbours}:
        with contextlib.suppress(ManifestError):
            sources |= {entry.locate(source.path) for entry in load(path).entries for source in entry.sources}
    return set(map(os.path.realpath, sources))


class FileNames:
    """Names the output files: `<name>.cubin`, or something longer where that name would clash."""

    def __init__(self, entries: Sequence[Entry], out: str, suffix: str) -> None:
        self._out = out
        self._suffix = suffix
        self._manifests_per_name = Counter(name for name, _ in {(entry.name, entry.manifest) for entry in entries})
        self._folders = package_folders(entries, out)
        self._manifests = {entry.manifest for entry in entries}
        self._inputs: set[str] = set()

    @functools.cached_property
    def _sources(self) -> set[str]:
        return _listed_sources(self._manifests)

    def protect(self, paths: Iterable[str]) -> None:
        """Marks files that the build reads, so that no output may overwrite them."""
        self._inputs.update(os.path.realpath(path) for path in paths if path.endswith(self._suffix))

    def _is_an_input(self, path: str) -> bool:
        real = os.path.realpath(path)
        # A file of any kind may be included, or named by a flag.
        if real in self._inputs:
            return True
        # Only PTX can be both a listed source and an output.
        return self._suffix == ".ptx" and os.path.lexists(path) and real in self._sources

    def _folder(self, entry: Entry) -> str:
        """Returns the folder for an entry's outputs: a subfolder for its manifest if another manifest has the name."""
        if "/" in entry.name or "\\" in entry.name or entry.name.startswith("."):
            raise Refusal(
                f"its name is not a plain file name, so it would be written outside {files.display_path(self._out)}"
            )
        if self._manifests_per_name[entry.name] == 1:
            return self._out
        return os.path.join(self._folders[entry.root], os.path.splitext(os.path.basename(entry.manifest))[0])

    def paths_for(self, entry: Entry, sources: Sequence[str]) -> list[str]:
        """Returns an output path for each source. Raises Refusal if one would leave the folder or replace an input."""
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
                raise Refusal(
                    f"its result would replace {files.display_path(path)}, which is a source; choose another --out"
                )
        return paths

    def clear(self, entry: Entry, keep: Collection[str] = ()) -> None:
        """Removes what an earlier build left under any name that the entry's outputs could have."""
        with contextlib.suppress(Refusal):
            folder = self._folder(entry)
            stems = [_stem(source.path) for source in entry.sources]
            names = [entry.name, *(f"{entry.name}.{stem}" for stem in stems)]
            if len(set(stems)) < len(stems):
                for stem in stems:
                    names += (f"{entry.name}.{index}.{stem}" for index in range(len(stems)))
            for name in names:
                path = os.path.join(folder, name + self._suffix)
                if path not in keep and os.path.lexists(path) and not self._is_an_input(path):
                    os.unlink(inside(self._out, path))
