"""Makes entries for *loose* sources, which are named on the command line and have no manifest."""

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
    """Yields the absolute paths of the files named, and of the CUDA sources under the folders named."""
    for path in paths:
        if not os.path.exists(path):
            raise arguments.no_such_file(path)
        if os.path.isdir(path):
            yield from sources_under(os.path.abspath(path), _SUFFIXES)
        else:
            yield os.path.abspath(path)


def known_targets(spellings: Sequence[str]) -> list[str]:
    """Returns the targets that the user typed, and raises SelectionError for one that no release has."""
    arches = arguments.valid_arches(spellings)
    for arch in arches:
        if not targets.is_known(arch):
            raise SelectionError(f"no known release has the target {arch}{did_you_mean(arch, targets.known())}")
    return arches


def resolve_dependencies(names: Sequence[str], resolve: Resolver) -> tuple[Dependency, ...]:
    """Resolves the names, and adds the implicit dependency. Raises SelectionError for an unknown name."""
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
    """Returns an entry for each source under the paths and each target."""
    sources = list(dict.fromkeys(sources_in(paths)))
    if not sources:
        raise SelectionError(f"no {' or '.join(_SUFFIXES)} file is in {', '.join(paths)}")
    manifest = os.path.join(os.getcwd(), COMMAND_LINE)
    bound = Bound.from_value(floor, ()) if floor else None
    uses_torch = any(dependency.name == torch.TORCH.name for dependency in dependencies)
    macros = torch.EXTENSION_MACROS if uses_torch else ()
    depends = tuple((dependency.name, ()) for dependency in dependencies if dependency.name != IMPLICIT)
    return [
        Entry(
            manifest,
            f"{files.display_path(path)} for {arch}",
            arch,
            (Source(files.relative(path, os.getcwd())),),
            Flags().plus(macros).plus(flags),
            tuple(include_dirs),
            bound,
            depends=depends,
            dependencies=dependencies,
        )
        for path in sources
        for arch in known_targets(arches)
    ]
