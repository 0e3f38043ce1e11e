"""FileNames and writes the files of a build. Nothing that a manifest says can lead outside the output folder."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from kbuild.build.job import Refusal
from kbuild.errors import KbuildError
from kbuild.manifest.model import Entry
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


def package_folders(entries: Sequence[Entry], out: str) -> dict[str, str]:
    """For each manifest's folder, its mirror under `out`."""
    roots = {entry.root for entry in entries}
    common = os.path.commonpath(list(roots))
    return {root: os.path.normpath(os.path.join(out, os.path.relpath(root, common))) for root in roots}


class FileNames:
    """`<name>.cubin`, and something longer only where that would clash."""

    def __init__(self, entries: Sequence[Entry], out: str) -> None:
        self._out = out
        self._uses = Counter(name for name, _ in {(entry.name, entry.manifest) for entry in entries})
        self._folders = package_folders(entries, out)

    def of(self, entry: Entry, sources: Sequence[str], suffix: str) -> list[str]:
        if "/" in entry.name or "\\" in entry.name or entry.name.startswith("."):
            raise Refusal(f"its name is not a plain file name, so it would be written outside {files.shown(self._out)}")
        stems = [os.path.splitext(os.path.basename(source))[0] for source in sources]
        stems = stems if len(set(stems)) == len(stems) else [f"{index}.{stem}" for index, stem in enumerate(stems)]
        names = [f"{entry.name}{suffix}"] if len(sources) == 1 else [f"{entry.name}.{stem}{suffix}" for stem in stems]
        if self._uses[entry.name] == 1:
            return [os.path.join(self._out, name) for name in names]
        folder = os.path.join(self._folders[entry.root], os.path.splitext(os.path.basename(entry.manifest))[0])
        return [inside(self._out, os.path.join(folder, name)) for name in names]
