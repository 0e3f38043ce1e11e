"""A unit is one source, as one entry compiles it. Entries that compile it alike share one."""

from __future__ import annotations

import functools
from collections import defaultdict
from typing import NamedTuple

from kbuild.checking.analysis.settings import Compiler, Settings, of_flags
from kbuild.cuda import commandline, releases, targets
from kbuild.cuda.releases import NONE, ReleaseSet
from kbuild.project.dependencies.dependency import Dependency
from kbuild.project.manifest.model import Entry, Flags
from kbuild.project.sources.reader import Reader
from kbuild.system import files
from kbuild.system.privacy import Boundary

Variants = tuple[tuple[tuple[str, ...], ReleaseSet], ...]


class Unit(NamedTuple):
    path: str
    root: str
    target: str
    variants: Variants  # each distinct command line, with the releases that get it
    include_dirs: tuple[str, ...]
    compiler: Compiler
    dependencies: tuple[Dependency, ...]
    quotable: tuple[str, ...]  # the folders whose text its findings may hold

    @property
    def key(self) -> str:
        plain = self._replace(dependencies=tuple(one._replace(models=()) for one in self.dependencies))
        return files.digest(repr(plain).encode(errors="surrogatepass"))[:24]

    def settings(self) -> list[tuple[Settings, ReleaseSet]]:
        found: dict[Settings, ReleaseSet] = defaultdict(lambda: NONE)
        for words, where in self.variants:
            is_passed_on = self.compiler is Compiler.NVCC and commandline.parse(words).is_host_code(self.path)
            compiler = Compiler.HOST_THROUGH_NVCC if is_passed_on else self.compiler
            found[of_flags(words, self.root, self.include_dirs, compiler, self.dependencies)] |= where
        return list(found.items())


@functools.lru_cache(maxsize=4096)
def _command_lines(listed: Flags, arch: str) -> Variants:
    variants: dict[tuple[str, ...], ReleaseSet] = defaultdict(lambda: NONE)
    for release in targets.available(arch):
        variants[listed.on(release)] |= releases.only(release)
    return tuple(variants.items())


class Units:
    """Of the entries of one run."""

    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self._boundaries: dict[tuple[str, tuple[str, ...]], Boundary] = {}

    def boundary(self, entry: Entry) -> Boundary:
        if (key := (entry.manifest, entry.quotable_dirs)) not in self._boundaries:
            self._boundaries[key] = Boundary.around(*key)
        return self._boundaries[key]

    def _expanded(self, entry: Entry) -> tuple[Variants, set[str]]:
        named = set()

        def read(name: str) -> str | None:
            named.add(path := entry.locate(name))
            return self._reader.options(path, self.boundary(entry))

        variants = _command_lines(entry.flags, entry.arch)
        return tuple((commandline.expanded(words, read, as_nvcc=True), where) for words, where in variants), named

    def command_lines(self, entry: Entry) -> Variants:
        return self._expanded(entry)[0]

    def named_files(self, entry: Entry) -> set[str]:
        """Its sources, and its files of options."""
        return self._expanded(entry)[1] | {entry.locate(source.path) for source in entry.sources}

    def of(self, entry: Entry) -> list[Unit]:
        if not targets.is_known(entry.arch):
            return []
        target = entry.virtual_arch if targets.is_known(entry.virtual_arch) else entry.arch
        available = targets.available(target)
        # A host library is trusted, so the verdict is the same whether or not it is installed.
        dependencies = tuple(one.wherever() if one.is_host else one for one in entry.dependencies)
        shared = Unit(
            "",
            entry.root,
            target,
            tuple((words, where & available) for words, where in self.command_lines(entry) if where & available),
            entry.include_dirs,
            Compiler.HOST if entry.by_host else Compiler.NVCC,
            dependencies,
            self.boundary(entry).folders,
        )
        found = []
        for source in entry.sources:
            unit = shared._replace(path=entry.locate(source.path))
            if source.nvrtc_options is not None:
                unit = unit._replace(variants=((source.nvrtc_options, available),), compiler=Compiler.NVRTC)
            found.append(unit)
        return found
