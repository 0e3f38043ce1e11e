"""Entries for sources that have no manifest."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence

from kbuild.cuda import targets
from kbuild.errors import SelectionError, did_you_mean
from kbuild.project.dependencies import torch
from kbuild.project.dependencies.dependency import Dependency
from kbuild.project.dependencies.known import IMPLICIT, NAMES, Resolver
from kbuild.project.manifest.model import COMMAND_LINE, Bound, Entry, Flags, Source
from kbuild.project.selection import arguments
from kbuild.project.sources.tree import sources_under
from kbuild.system import files

_SUFFIXES = (".cu", ".ptx")


def sources_in(paths: Sequence[str]) -> Iterator[str]:
    """Absolute paths: the files named, and the CUDA sources under the folders named."""
    for path in paths:
        if not os.path.exists(path):
            raise arguments.no_such_file(path)
        if os.path.isdir(path):
            yield from sources_under(os.path.abspath(path), _SUFFIXES)
        else:
            yield os.path.abspath(path)


def known_targets(typed: Sequence[str]) -> list[str]:
    arches = arguments.valid_arches(typed)
    for arch in arches:
        if not targets.is_known(arch):
            raise SelectionError(f"no known release has the target {arch}{did_you_mean(arch, targets.known())}")
    return arches


def dependencies_of(names: Sequence[str], resolve: Resolver) -> tuple[Dependency, ...]:
    for name in names:
        if resolve(name) is None:
            raise SelectionError(f"there is no dependency {name!r}{did_you_mean(name, [*NAMES, *resolve.mapped])}")
    return tuple(filter(None, map(resolve, dict.fromkeys((*names, IMPLICIT)))))


def entries(
    paths: Sequence[str],
    arches: Sequence[str],
    flags: Sequence[str],
    include_dirs: Sequence[str],
    floor: str | None,
    dependencies: tuple[Dependency, ...],
) -> list[Entry]:
    sources = list(dict.fromkeys(sources_in(paths)))
    if not sources:
        raise SelectionError(f"no {' or '.join(_SUFFIXES)} file is in {', '.join(paths)}")
    manifest, bound = os.path.join(os.getcwd(), COMMAND_LINE), Bound.of(floor, ()) if floor else None
    macros = torch.EXTENSION_MACROS if any(one.name == torch.TORCH.name for one in dependencies) else ()
    return [
        Entry(
            manifest,
            f"{files.shown(path)} for {arch}",
            arch,
            (Source(files.relative(path, os.getcwd())),),
            Flags().plus(macros).plus(flags),
            tuple(include_dirs),
            bound,
            depends=tuple((one.name, ()) for one in dependencies if one.name != IMPLICIT),
            dependencies=dependencies,
        )
        for path in sources
        for arch in known_targets(arches)
    ]
