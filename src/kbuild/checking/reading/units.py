"""Splits entries into units, which are the items that the analysis works on.

A unit is one source file with the target and the flags that an entry compiles it with. Entries that compile a source
in the same way share one unit.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from typing import NamedTuple

from kbuild.checking.analysis.settings import Compiler, Settings, from_flags
from kbuild.cuda import commandline, releases, targets
from kbuild.cuda.releases import NONE, ReleaseSet
from kbuild.project.dependencies.dependency import Dependency
from kbuild.project.manifest.model import Entry, Flags
from kbuild.project.sources.reader import Reader
from kbuild.system import files
from kbuild.system.privacy import Boundary

# Each distinct command line, with the releases that get it.
Variants = tuple[tuple[tuple[str, ...], ReleaseSet], ...]


class Unit(NamedTuple):
    """Describes one source file, and how it is compiled."""

    path: str
    root: str
    target: str
    variants: Variants
    include_dirs: tuple[str, ...]
    compiler: Compiler
    dependencies: tuple[Dependency, ...]
    quotable: tuple[str, ...]  # the folders whose text its findings may quote
    every_cause: bool = False  # its findings list each place, even where another rules out the same releases

    @property
    def key(self) -> str:
        """Returns the key under which the unit's findings are cached."""
        dependencies = tuple(dependency._replace(models=()) for dependency in self.dependencies)
        description = repr(self._replace(dependencies=dependencies))
        return files.digest(description.encode(errors="surrogatepass"))[:24]

    def settings(self) -> list[tuple[Settings, ReleaseSet]]:
        """Returns the distinct analysis settings that the command lines give, each with the releases that get it."""
        releases_by_settings: dict[Settings, ReleaseSet] = defaultdict(lambda: NONE)
        for words, live_on in self.variants:
            goes_to_host = self.compiler is Compiler.NVCC and commandline.parse(words).is_host_code(self.path)
            compiler = Compiler.HOST_THROUGH_NVCC if goes_to_host else self.compiler
            settings = from_flags(words, self.root, self.include_dirs, compiler, self.dependencies)
            releases_by_settings[settings] |= live_on
        return list(releases_by_settings.items())


@functools.lru_cache(maxsize=4096)
def _command_lines(flags: Flags, arch: str) -> Variants:
    variants: dict[tuple[str, ...], ReleaseSet] = defaultdict(lambda: NONE)
    for release in targets.available(arch):
        variants[flags.on(release)] |= releases.only(release)
    return tuple(variants.items())


class UnitFactory:
    """Makes the units of the entries of one run."""

    def __init__(self, reader: Reader, *, every_cause: bool = False) -> None:
        self._reader = reader
        self._every_cause = every_cause
        self._boundaries: dict[tuple[str, tuple[str, ...]], Boundary] = {}

    def _boundary(self, entry: Entry) -> Boundary:
        key = (entry.manifest, entry.quotable_dirs)
        if key not in self._boundaries:
            self._boundaries[key] = Boundary.around(*key)
        return self._boundaries[key]

    def _expand_options_files(self, entry: Entry) -> tuple[Variants, set[str]]:
        """Returns the entry's command lines with their options files expanded, and the paths of those files."""
        options_files = set()

        def read(name: str) -> str | None:
            path = entry.locate(name)
            options_files.add(path)
            return self._reader.options(path, self._boundary(entry))

        variants = _command_lines(entry.flags, entry.arch)
        expanded = tuple((commandline.expanded(words, read, as_nvcc=True), live_on) for words, live_on in variants)
        return expanded, options_files

    def command_lines(self, entry: Entry) -> Variants:
        """Returns the entry's distinct command lines, with their options files expanded."""
        variants, _ = self._expand_options_files(entry)
        return variants

    def named_files(self, entry: Entry) -> set[str]:
        """Returns the paths of the entry's sources and options files."""
        _, options_files = self._expand_options_files(entry)
        return options_files | {entry.locate(source.path) for source in entry.sources}

    def units_of(self, entry: Entry) -> list[Unit]:
        """Returns a unit for each of the entry's sources, or no units if its target is unknown."""
        if not targets.is_known(entry.arch):
            return []
        target = entry.virtual_arch if targets.is_known(entry.virtual_arch) else entry.arch
        available = targets.available(target)
        # A host library is trusted, so the verdict is the same whether or not it is installed.
        dependencies = tuple(
            dependency.without_installation() if dependency.is_host else dependency for dependency in entry.dependencies
        )
        variants = tuple(
            (words, live_on & available) for words, live_on in self.command_lines(entry) if live_on & available
        )
        template = Unit(
            path="",
            root=entry.root,
            target=target,
            variants=variants,
            include_dirs=entry.include_dirs,
            compiler=Compiler.HOST if entry.by_host else Compiler.NVCC,
            dependencies=dependencies,
            quotable=self._boundary(entry).folders,
            every_cause=self._every_cause,
        )
        units = []
        for source in entry.sources:
            unit = template._replace(path=entry.locate(source.path))
            if source.nvrtc_options is not None:
                unit = unit._replace(variants=((source.nvrtc_options, available),), compiler=Compiler.NVRTC)
            units.append(unit)
        return units
