"""Entries for sources that have no manifest."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence

from kbuild.cuda import targets
from kbuild.errors import SelectionError, did_you_mean
from kbuild.manifest import selection
from kbuild.manifest.model import COMMAND_LINE, Bound, Entry, Flags, Source
from kbuild.system import files

_SUFFIXES = (".cu", ".ptx")


def sources_in(paths: Sequence[str]) -> Iterator[str]:
    """Absolute paths: the files named, and the CUDA sources under the folders named."""
    for path in paths:
        if not os.path.exists(path):
            raise selection.no_such_file(path)
        if not os.path.isdir(path):
            yield os.path.abspath(path)
        for folder, children, names in os.walk(path):
            is_made = {"pyvenv.cfg", "CACHEDIR.TAG", "CMakeCache.txt"}.intersection(names) and folder != path
            children[:] = sorted(child for child in children if child[0] != "." and not is_made)
            yield from (
                os.path.abspath(os.path.join(folder, n)) for n in sorted(names) if n.endswith(_SUFFIXES) and not is_made
            )


def known_targets(typed: Sequence[str]) -> list[str]:
    arches = selection.valid_arches(typed)
    for arch in arches:
        if not targets.is_known(arch):
            raise SelectionError(f"no known release has the target {arch}{did_you_mean(arch, targets.known())}")
    return arches


def entries(
    paths: Sequence[str], arches: Sequence[str], flags: Sequence[str], include_dirs: Sequence[str], floor: str | None
) -> list[Entry]:
    sources = list(dict.fromkeys(sources_in(paths)))
    if not sources:
        raise SelectionError(f"no {' or '.join(_SUFFIXES)} file is in {', '.join(paths)}")
    manifest, bound = os.path.join(os.getcwd(), COMMAND_LINE), Bound.of(floor, ()) if floor else None
    return [
        Entry(
            manifest,
            f"{files.shown(path)} for {arch}",
            arch,
            (Source(os.path.relpath(path)),),
            Flags().plus(flags),
            tuple(include_dirs),
            bound,
        )
        for path in sources
        for arch in known_targets(arches)
    ]
