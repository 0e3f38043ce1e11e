"""Lists the files that the compilers of a trial read, in the form that a lock needs."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from kbuild.compiling.builder import Builder
from kbuild.compiling.results import Product
from kbuild.project.dependencies.dependency import Dependency
from kbuild.project.lock import fingerprint, outside_names
from kbuild.project.manifest.model import Entry
from kbuild.system import files


class Reads(NamedTuple):
    """Holds the files that some compiles read."""

    paths: frozenset[str] = frozenset()  # in the project, and in the folders that it names
    outside: frozenset[str] = frozenset()  # the names of headers from outside the project, as in `Basis.outside`
    has_gaps: bool = False  # a compiler stopped before it could say, or looked for a header that a macro names


def merge_reads(all_reads: Iterable[Reads]) -> Reads:
    parts = list(all_reads)
    return Reads(
        frozenset[str]().union(*(reads.paths for reads in parts)),
        frozenset[str]().union(*(reads.outside for reads in parts)),
        any(reads.has_gaps for reads in parts),
    )


def _include_names(paths: Sequence[str], search_dirs: Sequence[str]) -> set[str]:
    """Returns every name by which an `#include` could find one of the paths in one of the search folders."""
    names: set[str] = set()
    for folder in search_dirs:
        prefix = folder + os.sep
        names.update(path[len(prefix) :] for path in paths if path.startswith(prefix))
    return names


def _nested_dir_prefixes(search_dirs: Sequence[str]) -> tuple[str, ...]:
    """Returns the relative path, with a final slash, from each search folder to each search folder inside it."""
    return tuple(
        files.relative(inner, outer) + "/"
        for inner, outer in itertools.permutations(search_dirs, 2)
        if inner != outer and files.is_within(inner, outer)
    )


class ReadCollector:
    """Works out which files were read for each product of one builder."""

    def __init__(self, builder: Builder) -> None:
        self._builder = builder
        self._outside_cache: dict[tuple[object, tuple[Dependency, ...], tuple[str, ...]], Reads] = {}

    def _shadowable_names(self, paths: list[str], names: Iterable[str]) -> set[str]:
        """Drops the names that were found only beside the file that includes them, where nothing can shadow them."""
        scanner = self._builder.inputs.scanner
        read_paths = set(paths)
        sibling_paths = set()
        searched_names = set()
        for path in paths:
            for name, is_quoted in scanner.includes_of(path):
                if is_quoted and (sibling := files.joined(os.path.dirname(path), name)) in read_paths:
                    sibling_paths.add(sibling)
                else:
                    searched_names.add(name)

        def is_sibling(name: str) -> bool:
            return any(path.endswith(f"/{name}") for path in sibling_paths)

        return {name for name in names if name in searched_names or not is_sibling(name)}

    def _probed_names(self, product: Product, outside_paths: Iterable[str]) -> set[str]:
        """Returns the header names that the project's files and `outside_paths` test for with `__has_include`."""
        if not product.evidence:
            return set()
        project_paths = [files.joined(product.job.root, name) for name in product.read]
        names: set[str] = set()
        for path in (*project_paths, *outside_paths):
            names.update(self._builder.inputs.lookups_of(path).probed)
        return names

    def _system_prefixes(self, entry: Entry, product: Product) -> tuple[str, ...]:
        """Returns the path prefixes of the system's headers, whose contents a lock does not record."""
        system_dirs = set(self._builder.compilers.system_dirs(product.job))
        for dependency in entry.dependencies:
            if fingerprint.is_known_by_contents(dependency):
                system_dirs.difference_update(dependency.include_dirs)
        real_dirs = [os.path.realpath(folder) for folder in system_dirs]
        return tuple(folder + os.sep for folder in (*system_dirs, *real_dirs))

    def _outside_reads(self, entry: Entry, product: Product) -> Reads:
        """Returns what the compile read from outside the project."""
        job = product.job
        inputs = self._builder.inputs
        paths = inputs.read_outside(job, product.evidence) if product.evidence else list(product.read_outside)
        system_prefixes = self._system_prefixes(entry, product)
        non_system_paths = frozenset(path for path in paths if not path.startswith(system_prefixes))

        search_dirs = (*self._builder.compilers.system_dirs(job), *inputs.search_paths(job).dirs)
        names = _include_names(paths, search_dirs) | self._probed_names(product, paths)
        # A folder within another is searched by itself, so no `#include` spells the way to it.
        nested_prefixes = _nested_dir_prefixes(search_dirs)
        unknown_names = [
            name for name in names if not name.startswith(nested_prefixes) and outside_names.to_record([name], entry)
        ]
        if not unknown_names:
            return Reads(non_system_paths)
        recorded_names = outside_names.to_record(self._shadowable_names(paths, unknown_names), entry)
        return Reads(non_system_paths, frozenset(recorded_names))

    def collect(self, entry: Entry, product: Product) -> Reads:
        """Returns what one compile of the entry read."""
        listing = product.evidence.listing if product.evidence else product.read_outside
        key = (
            (listing, *sorted(self._probed_names(product, ()))),
            entry.dependencies,
            self._builder.inputs.search_paths(product.job).dirs,
        )
        if key not in self._outside_cache:
            self._outside_cache[key] = self._outside_reads(entry, product)
        project_reads = Reads(frozenset(map(entry.locate, product.read)), has_gaps=not product.evidence)
        return merge_reads([self._outside_cache[key], project_reads])
