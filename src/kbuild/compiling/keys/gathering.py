"""Turns the list of what a compiler read into evidence: each of those files, and each place where it looked for one.

A compiler lists neither the places where it found nothing nor, always, a path as it was spelled. So every name that a
file which it read could ask for is looked up again, in every folder that it searches.
"""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from kbuild.cache.evidence import Evidence, Observer, Site, is_there, spelled
from kbuild.compiling.keys.lookups import Lookups
from kbuild.project.sources.reader import Reader
from kbuild.system import files

# gcc includes it by itself, if there is one.
_PREDEFINED = "stdc-predef.h"
# The host code that nvcc generates includes these.
_OF_GENERATED_CODE = ("crt/host_runtime.h", "fatbinary_section.h")
_PRECOMPILED = (".gch", ".pch")


class Unaccounted(Exception):
    """No evidence can cover the compile. The message is the reason."""


class Search(NamedTuple):
    """How one compile looked for its headers."""

    site: Site
    source: str
    folders: Sequence[str]  # as `Evidence` spells them
    forced: Sequence[str]  # the names that are included before the source
    flags: Lookups  # of its macro definitions, which may hold a name or a test
    system_dirs: tuple[str, ...]  # whose headers are trusted to hide no test behind a macro
    uses_precompiled: bool  # does the compiler itself read the source, and so take a precompiled header?


def _identity(path: str) -> tuple[int, int] | None:
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    return status.st_dev, status.st_ino


def _tails(path: str) -> Iterator[str]:
    parts = path.strip("/").split("/")
    return ("/".join(parts[start:]) for start in range(len(parts)))


class Gatherer:
    """Gathers the evidence of one compile."""

    def __init__(
        self, search: Search, read: Iterable[str], reader: Reader, lookups_of: Callable[[str], Lookups]
    ) -> None:
        self._search = search
        self._locate = search.site.locate
        self._joined = files.joiner(search.site.root)
        self._reader = reader
        self._lookups_of = lookups_of
        self._observer = Observer({})
        self._identity = functools.cache(lambda path: _identity(self._locate(path)))
        self._real_folder = functools.cache(lambda folder: os.path.realpath(self._locate(folder)))
        self._read = {path: self._digest(path) for path in dict.fromkeys((search.source, *read))}
        self._identities = set(map(self._identity, self._read))
        self._folders = dict.fromkeys(search.folders)
        # The names that are looked for in the folders, and each one's other paths: beside a file, or in the root.
        self._names: dict[str, set[str]] = {}
        self._probed: set[str] = set()

    def _digest(self, path: str) -> str:
        if (digest := self._reader.digest(self._joined(self._locate(path)))) is None:
            raise Unaccounted(f"{self._locate(path)} cannot be read")
        return digest

    def _lookups(self, path: str) -> Lookups:
        return self._lookups_of(self._joined(self._locate(path)))

    def _is_of_the_system(self, path: str) -> bool:
        return self._real_folder(os.path.dirname(path)).startswith(self._search.system_dirs)

    def _look_for(self, name: str, beside: str | None = None) -> None:
        others = self._names.setdefault(name, set())
        if beside is not None or os.path.isabs(name):
            others.add(spelled(beside or "", name))

    def _found(self) -> dict[str, list[str]]:
        """Returns the files that each name leads to."""
        found = {
            name: [path for path in others if is_there(self._locate(path))] for name, others in self._names.items()
        }
        for folder, name in self._observer.search(self._folders, self._names, self._search.site):
            found[name].append(spelled(folder, name))
        return found

    def _add_names(self) -> None:
        search = self._search
        for name in (_PREDEFINED, *_OF_GENERATED_CODE):
            self._look_for(name)
        for name in search.forced:
            self._look_for(name, beside="")
        self._probed.update(search.flags.probed)
        for name in search.flags.probed:
            self._look_for(name)
        for path in self._read:
            lookups = self._lookups(path)
            if lookups.gap and not self._is_of_the_system(path):
                raise Unaccounted(f"{path} {lookups.gap}")
            self._probed.update(lookups.probed)
            for name in (*lookups.probed, *(name for name, _ in lookups.included)):
                self._look_for(name)

    def _add_neighbours(self, includers: Iterable[str], done: set[tuple[str, str]]) -> None:
        """A name in quotes is first looked for beside the file that has it, by the path that led to that file."""
        pending = list(includers)
        for path in pending:
            folder = os.path.dirname(path)
            if (place := (os.path.normpath(path), self._real_folder(folder))) in done:
                continue
            done.add(place)
            lookups = self._lookups(path)
            if lookups.is_computed:
                self._folders.setdefault(folder or ".")
            quoted = (name for name, is_quoted in lookups.included if is_quoted)
            for name in (*quoted, *lookups.probed, *self._search.flags.probed):
                self._look_for(name, beside=folder)
                if self._identity(neighbour := spelled(folder, name)) in self._identities:
                    pending.append(neighbour)

    def _add_names_by_path(self) -> None:
        """A name that a macro gives shows only in the path of the file that it found."""
        homes = {f"{spell(folder)}/" for folder in self._folders for spell in (str, self._locate, self._real_folder)}
        for path in list(self._read)[1:]:
            for home in homes:
                if path.startswith(home):
                    self._look_for(path.removeprefix(home))

    def _reached(self) -> list[str]:
        return [path for paths in self._found().values() for path in paths if self._identity(path) in self._identities]

    def _unexplained(self, reached: Iterable[str]) -> list[str]:
        explained = set(map(self._identity, (self._search.source, *reached)))
        return [path for path in self._read if self._identity(path) not in explained]

    def _look_everywhere(self) -> list[str]:
        """Looks every name up. Returns the paths, as the compiler gave them, that no name leads to."""
        done: set[tuple[str, str]] = set()
        self._add_names()
        self._add_neighbours([self._search.source, *self._reached()], done)
        if unexplained := self._unexplained(self._reached()):
            own = (os.path.dirname(path) or "." for path in self._read if not self._is_of_the_system(path))
            self._folders.update(dict.fromkeys(own))
            for name in (name for path in unexplained for name in _tails(path)):
                self._look_for(name, beside="")
        self._add_names_by_path()
        self._add_neighbours(reached := self._reached(), done)
        # gcc replaces the path of a system header with its real one, and then looks beside that.
        places = {(folder, os.path.basename(path)) for path, folder in done}
        moved = (p for p in self._read if (self._real_folder(os.path.dirname(p)), os.path.basename(p)) not in places)
        self._add_neighbours(list(moved), done)
        return self._unexplained(reached) if unexplained else []

    def _refuse_if_hidden(self, path: str, words: Sequence[str]) -> None:
        """An absolute path that nothing spells may be where a link led, which could be switched unseen."""
        if not os.path.isabs(path) or any(path in word for word in words):
            return
        texts = (files.read_file(self._locate(read)) for read in self._read if not self._is_of_the_system(read))
        if not any(os.fsencode(path) in text for text in texts):
            raise Unaccounted(f"{path} is included by a name that cannot be told")

    def _look_for_precompiled(self) -> list[str]:
        """Adds the names of precompiled headers, and returns them. One stands in for files that no list then has."""
        headers = list(self._search.forced)
        if self._search.uses_precompiled:
            own = (path for path in self._read if not self._is_of_the_system(path))
            headers += (name for path in own for name, _ in self._lookups(path).included)
        added = {name + end: {path + end for path in self._names[name]} for name in headers for end in _PRECOMPILED}
        self._names |= added
        self._probed.update(added)
        return list(added)

    def gather(self, words: Sequence[str]) -> Evidence:
        """`words` are the compile's flags. Raises Unaccounted."""
        unexplained = self._look_everywhere()
        for path in unexplained:
            self._refuse_if_hidden(path, words)
        precompiled = self._look_for_precompiled()
        read = {path: self._read[path] for path in unexplained}
        unread, names, absent = dict[str, str](), list[str](), set[str]()
        contents = set(self._read.values())
        for name, paths in self._found().items():
            if paths and name in precompiled:
                raise Unaccounted(f"{self._locate(paths[0])} is a precompiled header")
            digests = {path: self._digest(path) for path in paths}
            # Under `#pragma once`, gcc skips a copy of a header that it has read, and does not list it.
            if name not in self._probed and name != _PREDEFINED and contents.isdisjoint(digests.values()):
                continue  # the name is in a branch that was not taken
            for path, digest in digests.items():
                (read if self._identity(path) in self._identities else unread)[path] = digest
            names += [] if os.path.isabs(name) else [name]
            absent |= self._names[name].difference(paths)
        return Evidence(read, unread, list(self._folders), sorted(names), sorted(absent))


def shadowing(evidence: Evidence, site: Site) -> list[str]:
    """Lists the files that were not read though they come before one of the same name that was."""
    first: dict[str, str] = {}
    found = []
    for folder, name in Observer({}).search(evidence.folders, evidence.names, site):
        path = spelled(folder, name)
        first.setdefault(name, path)
        if path in evidence.files and first[name] in evidence.unread:
            found.append(first[name])
    return found
