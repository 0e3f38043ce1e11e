"""Which folders hold a file of each name that a compiler looked for. A new one may shadow the one that it read.

The lock goes by this rule, since it has no compiler to ask. So do the cache records of earlier releases.
"""

from __future__ import annotations

import json
import os
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from kbuild.system import files

# nvcc includes it with `-include`, which looks in the working directory first.
_IMPLICIT = "cuda_runtime.h"


class Search(NamedTuple):
    """How one compile looked for its headers."""

    root: str  # its working directory
    dirs: Sequence[str]  # those that its flags add; absolute
    inputs: Collection[str]  # the project's files that it read, relative to `root`
    is_computed: bool  # does some `#include` name a macro?
    looks_in_root: bool = True

    def own(self) -> tuple[list[str], list[str]]:
        """The project's folders that were searched, and the names by which its files may have been found in them."""
        paths = [os.path.normpath(os.path.join(self.root, name)) for name in self.inputs]
        folders = list(dict.fromkeys([*self.dirs, *map(os.path.dirname, paths), *[self.root] * self.looks_in_root]))
        names = {path[len(folder) + 1 :] for path in paths for folder in folders if path.startswith(folder + os.sep)}
        if self.is_computed:
            # A name that climbs out of its folder. Scanning finds those that are spelled out.
            climbing = (parts for name in self.inputs if ".." in (parts := name.split("/")))
            names |= {"/".join(parts[n:]) for parts in climbing for n in range(len(parts))}
        return folders, sorted(names)


class Shadowing:
    def __init__(self) -> None:
        self._listings: dict[str, frozenset[str]] = {}
        self._holdings: dict[tuple[str, tuple[str, ...]], list[str]] = {}

    def _held_by(self, folder: str, names: Iterable[str]) -> list[str]:
        if folder not in self._listings:
            self._listings[folder] = frozenset(("..", *(name for name, _ in files.listing(folder))))
        listing = self._listings[folder]
        return [
            name for name in names if name.partition("/")[0] in listing and os.path.isfile(os.path.join(folder, name))
        ]

    def digest(self, search: Search, system_dirs: Sequence[str], system_names: tuple[str, ...]) -> str:
        """It changes when any folder gains or loses a file of one of the names."""
        folders, names = search.own()
        found = []
        for folder in (*folders, *system_dirs):
            if (folder, system_names) not in self._holdings:
                self._holdings[folder, system_names] = self._held_by(folder, system_names)
            found.append([*self._holdings[folder, system_names], *self._held_by(folder, names)])
        return files.digest(json.dumps(found).encode())

    def rivals(self, search: Search, system_names: Sequence[str], known: Iterable[str] = ()) -> list[str]:
        """The project's files, other than `known`, that a compiler here could have read in the place of one it did.

        It needs no toolkit, and no record of the other machine's folders.
        """
        folders, names = search.own()
        wanted = [(folder, names) for folder in folders]
        wanted += ((folder, list(system_names)) for folder in (folders if search.is_computed else search.dirs))
        wanted += [(search.root, [_IMPLICIT])] * search.looks_in_root
        found = (files.joined(folder, name) for folder, listed in wanted for name in self._held_by(folder, listed))
        accounted = {files.joined(search.root, name) for name in known}
        return [path for path in found if path not in accounted]
