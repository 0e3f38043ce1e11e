"""A unit is one source, as one entry compiles it. Entries that compile it alike share one."""

from __future__ import annotations

import functools
from collections import defaultdict
from typing import NamedTuple

from kbuild.analysis.settings import Settings, of_flags
from kbuild.cuda import commandline, releases, targets
from kbuild.cuda.releases import NONE, ReleaseSet
from kbuild.manifest.model import Entry, Flags
from kbuild.sources.reader import Reader
from kbuild.system import files

Variants = tuple[tuple[tuple[str, ...], ReleaseSet], ...]


class Unit(NamedTuple):
    path: str
    root: str
    target: str
    variants: Variants  # each distinct command line, with the releases that get it
    include_dirs: tuple[str, ...]
    nvrtc: bool

    @property
    def key(self) -> str:
        return files.digest(repr(self).encode(errors="surrogatepass"))[:24]

    def settings(self) -> list[tuple[Settings, ReleaseSet]]:
        found: dict[Settings, ReleaseSet] = defaultdict(lambda: NONE)
        for words, where in self.variants:
            found[of_flags(words, self.root, self.include_dirs, self.nvrtc)] |= where
        return list(found.items())


@functools.lru_cache(maxsize=4096)
def _command_lines(listed: Flags, arch: str) -> Variants:
    variants: dict[tuple[str, ...], ReleaseSet] = defaultdict(lambda: NONE)
    for release in targets.available(arch):
        variants[listed.on(release)] |= releases.only(release)
    return tuple(variants.items())


def command_lines(entry: Entry, reader: Reader) -> Variants:
    def read(name: str) -> str | None:
        return reader.decoded(entry.locate(name))

    variants = _command_lines(entry.flags, entry.arch)
    return tuple((commandline.expanded(words, read, as_nvcc=True), where) for words, where in variants)


def named_files(entry: Entry, reader: Reader) -> set[str]:
    """Its sources, and its files of options."""
    found = {entry.locate(source.path) for source in entry.sources}

    def read(name: str) -> str | None:
        found.add(entry.locate(name))
        return reader.decoded(entry.locate(name))

    for words, _ in _command_lines(entry.flags, entry.arch):
        commandline.expanded(words, read, as_nvcc=True)
    return found


def of_entry(entry: Entry, reader: Reader) -> list[Unit]:
    if not targets.is_known(entry.arch):
        return []
    virtual = commandline.parse(entry.gencodes[0][0]).virtual_target(entry.arch) if entry.gencodes else None
    target = virtual if virtual and not targets.available(entry.arch) - targets.available(virtual) else entry.arch
    of_nvcc = command_lines(entry, reader)
    found = []
    for source in entry.sources:
        options = source.nvrtc_options
        variants = of_nvcc if options is None else ((options, targets.available(target)),)
        found.append(
            Unit(entry.locate(source.path), entry.root, target, variants, entry.include_dirs, options is not None)
        )
    return found
