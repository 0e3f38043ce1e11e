"""Which folders hold a file of each name that a compiler looked for. A new one may shadow the one that it read."""

from __future__ import annotations

import json
import os
from collections.abc import Collection, Iterable, Sequence

from kbuild.build.job import Job
from kbuild.build.keys.account import Account
from kbuild.system import files
from kbuild.toolchain.engines import Engine


def _own(job: Job, account: Account, inputs: Iterable[str], is_computed: bool) -> tuple[list[str], list[str]]:
    """The project's folders that were searched, and the names by which its files may have been found in them."""
    paths = [os.path.normpath(os.path.join(job.root, name)) for name in inputs]
    folders = [*account.dirs, *map(os.path.dirname, paths)]
    if job.engine is not Engine.NVRTC or account.forced:
        folders.append(job.root)
    folders = list(dict.fromkeys(folders))
    names = {path[len(folder) + 1 :] for path in paths for folder in folders if path.startswith(folder + os.sep)}
    if is_computed:
        # A name that climbs out of its folder. The key covers those that are spelled out.
        names |= {
            "/".join(parts[n:]) for name in inputs if ".." in (parts := name.split("/")) for n in range(len(parts))
        }
    return folders, sorted(names)


class Visibility:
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

    def digest(
        self,
        job: Job,
        account: Account,
        inputs: Collection[str],
        is_computed: bool,
        system_dirs: Sequence[str],
        system_names: tuple[str, ...],
    ) -> str:
        folders, names = _own(job, account, inputs, is_computed)
        found = []
        for folder in (*folders, *system_dirs):
            if (folder, system_names) not in self._holdings:
                self._holdings[folder, system_names] = self._held_by(folder, system_names)
            found.append([*self._holdings[folder, system_names], *self._held_by(folder, names)])
        return files.digest(json.dumps(found).encode())

    def rivals(
        self,
        job: Job,
        account: Account,
        inputs: Collection[str],
        is_computed: bool,
        system_names: Sequence[str],
        known: Iterable[str],
    ) -> list[str]:
        """The project's files, other than `known`, that a compiler here could have read in the place of one it did.

        It needs no toolkit, and no record of the other machine's folders.
        """
        folders, names = _own(job, account, inputs, is_computed)
        found = [files.joined(folder, name) for folder in folders for name in self._held_by(folder, names)]
        searched = folders if is_computed else account.dirs
        found += (files.joined(folder, name) for folder in searched for name in self._held_by(folder, system_names))
        accounted = {files.joined(job.root, name) for name in known}
        return [path for path in found if path not in accounted]
