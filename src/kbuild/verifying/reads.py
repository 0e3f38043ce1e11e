"""What the compilers of a trial read, in the terms that a lock needs."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import NamedTuple

from kbuild.compiling.builder import Builder
from kbuild.compiling.results import Product
from kbuild.project.dependencies.dependency import Dependency
from kbuild.project.lock import fingerprint, outside_names
from kbuild.project.manifest.model import Entry
from kbuild.system import files


class Reads(NamedTuple):
    paths: frozenset[str] = frozenset()  # in the project, and in the folders that it names
    outside: frozenset[str] = frozenset()  # as `Basis` has them
    has_gaps: bool = False  # a compiler stopped before it could say, or looked for a header that a macro names


def together(listed: Iterable[Reads]) -> Reads:
    paths, outside, has_gaps = zip(Reads(), *listed, strict=True)
    return Reads(frozenset().union(*paths), frozenset().union(*outside), any(has_gaps))


class ReadsOf:
    """For the products of one builder."""

    def __init__(self, builder: Builder) -> None:
        self._builder = builder
        self._known: dict[tuple[object, tuple[Dependency, ...], tuple[str, ...]], Reads] = {}

    def _searched_names(self, paths: list[str], names: Iterable[str]) -> set[str]:
        """Less those that were only found beside the file that includes them, where nothing can shadow them."""
        scanner, read = self._builder.inputs.scanner, set(paths)
        beside, searched = set(), set()
        for path in paths:
            for name, is_quoted in scanner.includes_of(path):
                if is_quoted and (found := files.joined(os.path.dirname(path), name)) in read:
                    beside.add(found)
                else:
                    searched.add(name)
        return {name for name in names if name in searched or not any(one.endswith(f"/{name}") for one in beside)}

    def _probed_by(self, product: Product, outside: Iterable[str]) -> set[str]:
        """Returns the names that the project's files and these others test for."""
        paths = (*(files.joined(product.job.root, name) for name in product.read), *outside) if product.evidence else ()
        return {name for path in paths for name in self._builder.inputs.lookups_of(path).probed}

    def _outside(self, entry: Entry, product: Product) -> Reads:
        job, compilers, inputs = product.job, self._builder.compilers, self._builder.inputs
        paths = inputs.read_outside(job, product.evidence) if product.evidence else list(product.read_outside)
        by_contents = [one.include_dirs for one in entry.dependencies if fingerprint.is_known_by_contents(one)]
        system_dirs = set(compilers.system_dirs(job)).difference(*by_contents)
        of_the_system = tuple(spell(one) + os.sep for one in system_dirs for spell in (str, os.path.realpath))
        folders = (*compilers.system_dirs(job), *inputs.account(job).dirs)
        names = {path[len(folder) + 1 :] for path in paths for folder in folders if path.startswith(folder + os.sep)}
        # A folder within another is searched by itself, and no `#include` spells the way to it.
        inner = tuple(files.relative(a, b) + "/" for a in folders for b in folders if a != b and files.is_within(a, b))
        names |= self._probed_by(product, paths)
        unknown = [name for name in names if not name.startswith(inner) and outside_names.to_record([name], entry)]
        return Reads(
            frozenset(path for path in paths if not path.startswith(of_the_system)),
            frozenset(outside_names.to_record(self._searched_names(paths, unknown), entry) if unknown else ()),
        )

    def __call__(self, entry: Entry, product: Product) -> Reads:
        listing = product.evidence.listing if product.evidence else product.read_outside
        key = (
            (listing, *sorted(self._probed_by(product, ()))),
            entry.dependencies,
            self._builder.inputs.account(product.job).dirs,
        )
        if key not in self._known:
            self._known[key] = self._outside(entry, product)
        return together(
            [self._known[key], Reads(frozenset(map(entry.locate, product.read)), has_gaps=not product.evidence)]
        )
