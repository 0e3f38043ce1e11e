"""The manifests that one run has opened."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from kbuild.config import Config
from kbuild.external.known import Resolver
from kbuild.manifest.load import ForeignFileError, load
from kbuild.manifest.model import Manifest
from kbuild.reading import users
from kbuild.reading.pace import UNHURRIED, Pace
from kbuild.sources.includes import Scanner
from kbuild.system import files

Targets = dict[str, str]  # for each entry's name, its target


class Loaded(NamedTuple):
    manifest: Manifest
    stamp: str | None  # from before it was read


class Manifests:
    def __init__(self, config: Config, pace: Pace = UNHURRIED) -> None:
        self._pace = pace
        self._scanner = Scanner()
        self.resolve = Resolver(config.dependencies)
        self.loaded: dict[str, Loaded] = {}
        self.foreign: dict[str, ForeignFileError] = {}

    def manifest(self, path: str) -> Manifest:
        if path not in self.loaded:
            stamp = files.stamp(path)
            self.loaded[path] = Loaded(load(path, self.resolve), stamp)
        return self.loaded[path].manifest

    def is_ours(self, path: str) -> bool:
        """Loads it to find out."""
        if path not in self.foreign:
            try:
                self.manifest(path)
            except ForeignFileError as error:
                self.foreign[path] = error
        return path not in self.foreign

    def open(self, paths: Iterable[str]) -> list[str]:
        """Returns those that are ours."""
        return list(filter(self.is_ours, paths))

    def targets(self, path: str, using: str = "") -> Targets:
        """Returns those of all its entries, or of the entries that use a file."""
        entries = self.manifest(path).entries
        chosen = users.among(entries, using, self._scanner, self._pace) if using else entries
        return {entry.name: entry.arch for entry in chosen}
