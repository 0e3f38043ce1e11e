"""Finds the files that could shadow a header: files of the same name in another folder that the compiler searches.

The lock uses this rule, since it has no compiler to ask. So do the cache records of earlier kbuild releases.
"""

from __future__ import annotations

import json
import os
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from kbuild.system import files

# nvcc includes it with `-include`, which looks in the working directory first.
_IMPLICIT_HEADER = "cuda_runtime.h"


class Search(NamedTuple):
    """Describes how one compile looked for its headers."""

    root: str  # its working directory
    dirs: Sequence[str]  # the include folders that its flags add; absolute
    inputs: Collection[str]  # the project's files that it read, relative to `root`
    is_computed: bool  # some `#include` names a macro
    looks_in_root: bool = True

    def folders_and_names(self) -> tuple[list[str], list[str]]:
        """Returns the project's folders that were searched, and the names by which the inputs may have been found."""
        paths = [os.path.normpath(os.path.join(self.root, name)) for name in self.inputs]
        folders = [*self.dirs, *map(os.path.dirname, paths)]
        if self.looks_in_root:
            folders.append(self.root)
        folders = list(dict.fromkeys(folders))
        names: set[str] = set()
        for folder in folders:
            prefix = folder + os.sep
            names.update(path[len(prefix) :] for path in paths if path.startswith(prefix))
        if self.is_computed:
            # A computed name may climb out of its folder with `..`. Scanning finds those that are spelled out.
            for name in self.inputs:
                parts = name.split("/")
                if ".." in parts:
                    names.update("/".join(parts[start:]) for start in range(len(parts)))
        return folders, sorted(names)


class Shadowing:
    """Looks for header names in folders, and lists each folder only once."""

    def __init__(self) -> None:
        self._listings: dict[str, frozenset[str]] = {}
        self._system_names_in: dict[tuple[str, tuple[str, ...]], list[str]] = {}

    def _names_in(self, folder: str, names: Iterable[str]) -> list[str]:
        """Returns those of the names that are files in the folder."""
        if folder not in self._listings:
            self._listings[folder] = frozenset(("..", *(name for name, _ in files.listing(folder))))
        listing = self._listings[folder]
        return [
            name for name in names if name.partition("/")[0] in listing and os.path.isfile(os.path.join(folder, name))
        ]

    def digest(self, search: Search, system_dirs: Sequence[str], system_names: tuple[str, ...]) -> str:
        """Returns a digest that changes when any searched folder gains or loses a file of one of the names."""
        folders, names = search.folders_and_names()
        names_per_folder = []
        for folder in (*folders, *system_dirs):
            if (folder, system_names) not in self._system_names_in:
                self._system_names_in[folder, system_names] = self._names_in(folder, system_names)
            names_per_folder.append([*self._system_names_in[folder, system_names], *self._names_in(folder, names)])
        return files.digest(json.dumps(names_per_folder).encode())

    def shadowing_files(self, search: Search, system_names: Sequence[str], known: Iterable[str] = ()) -> list[str]:
        """Returns the project's files, other than `known`, that a compiler here could read in place of an input.

        This needs no toolkit, and no record of the folders on the machine that compiled.
        """
        folders, names = search.folders_and_names()
        lookups: list[tuple[str, Sequence[str]]] = [(folder, names) for folder in folders]
        system_lookup_dirs = folders if search.is_computed else search.dirs
        lookups += ((folder, system_names) for folder in system_lookup_dirs)
        if search.looks_in_root:
            lookups.append((search.root, [_IMPLICIT_HEADER]))
        paths: list[str] = []
        for folder, wanted_names in lookups:
            paths += (files.joined(folder, name) for name in self._names_in(folder, wanted_names))
        known_paths = {files.joined(search.root, name) for name in known}
        return [path for path in paths if path not in known_paths]
