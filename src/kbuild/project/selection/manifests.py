"""Loads the manifests of one run, each once."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from kbuild.project.changes import ChangeFinder
from kbuild.project.config import Config
from kbuild.project.dependencies.known import Resolver
from kbuild.project.lock.fingerprint import Fingerprinter
from kbuild.project.manifest.load import ForeignFileError, load
from kbuild.project.manifest.model import Manifest
from kbuild.project.revisions import Changes
from kbuild.project.sources.includes import Scanner
from kbuild.system import files


class Loaded(NamedTuple):
    """Holds a manifest, and its file's stamp."""

    manifest: Manifest
    stamp: str | None  # from before it was read


class Listing(NamedTuple):
    """Holds all that selecting needs to know about a manifest."""

    arches: Mapping[str, str]  # each entry's target, by its name
    users: Mapping[str, set[str]]  # for each file that was asked about, the names of the entries that use it


class Manifests:
    """Loads manifests with one shared resolver of dependencies."""

    def __init__(self, config: Config) -> None:
        self.resolve = Resolver(config.dependencies)
        self.loaded: dict[str, Loaded] = {}
        self.foreign: dict[str, ForeignFileError] = {}

    def load(self, paths: Iterable[str]) -> None:
        """Loads the manifests, and notes the files among them that belong to some other tool."""
        for path in paths:
            stamp = files.stamp(path)
            try:
                self.loaded[path] = Loaded(load(path, self.resolve), stamp)
            except ForeignFileError as error:
                self.foreign[path] = error

    def listings(self, used_files: Iterable[str]) -> dict[str, Listing]:
        """Lists the entries of each loaded manifest, and those among them that may use each of the files."""
        fingerprinter = Fingerprinter(Scanner())
        finders = {file: ChangeFinder(Changes([file]), fingerprinter) for file in used_files}
        listings = {}
        for path, (manifest, _) in self.loaded.items():
            users = {}
            for file, finder in finders.items():
                # A mistyped name should be an error, though an include that names a macro could be any file.
                may_use = finder.may_use_a_change if os.path.exists(file) else finder.changed_files
                users[file] = {entry.name for entry in manifest.entries if may_use(entry)}
            listings[path] = Listing({entry.name: entry.arch for entry in manifest.entries}, users)
        return listings
