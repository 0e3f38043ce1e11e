"""Turns the list of what a compiler read into evidence: each of those files, and each place where it looked for one.

A compiler lists neither the places where it found nothing nor, always, a path as it was spelled. So this module takes
every header name in the files that were read, and looks it up again in every folder that the compiler searches.
"""

from __future__ import annotations

import functools
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from kbuild.cache.evidence import Evidence, Observer, Site, join_as_preprocessor, stops_a_search
from kbuild.compiling.keys.lookups import Lookups
from kbuild.project.sources.reader import Reader
from kbuild.system import files

# gcc includes this header implicitly, if it exists.
_PREDEFINED_HEADER = "stdc-predef.h"
# The host code that nvcc generates includes these.
_GENERATED_CODE_HEADERS = ("crt/host_runtime.h", "fatbinary_section.h")
_PRECOMPILED_SUFFIXES = (".gch", ".pch")


class UncacheableError(Exception):
    """The compile's inputs cannot all be tracked. The message is the reason."""


class Search(NamedTuple):
    """Describes how one compile looked for its headers."""

    site: Site
    source: str
    folders: Sequence[str]  # as `Evidence` spells them
    forced: Sequence[str]  # the names that are included before the source
    flags: Lookups  # the lookups in its macro definitions, which may contain a header name or `__has_include`
    system_dirs: tuple[str, ...]  # headers in these folders are trusted not to hide `__has_include` behind a macro
    uses_precompiled: bool  # does the compiler itself read the source, and so take a precompiled header?


def _file_id(path: str) -> tuple[int, int] | None:
    """Returns the device and inode of a file, which are the same by any path to it. Returns None if it is missing."""
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    return status.st_dev, status.st_ino


def _tails(path: str) -> Iterator[str]:
    """Yields the names by which a path could have been included: "a/b/c.h", "b/c.h" and "c.h" for "/a/b/c.h"."""
    parts = path.strip("/").split("/")
    return ("/".join(parts[start:]) for start in range(len(parts)))


class EvidenceGatherer:
    """Gathers the evidence of one compile."""

    def __init__(
        self,
        search: Search,
        read: Iterable[str],
        reader: Reader,
        lookups_of: Callable[[str], Lookups],
        joined: Callable[[str], str],
    ) -> None:
        self._search = search
        self._locate = search.site.locate
        self._joined = joined
        self._is_there = functools.cache(lambda path: stops_a_search(self._locate(path)))
        self._system_prefixes = tuple(os.path.join(folder, "") for folder in search.system_dirs)
        self._reader = reader
        self._lookups_of = lookups_of
        self._observer = Observer({})
        self._file_id = functools.cache(lambda path: _file_id(self._locate(path)))
        self._real_folder = functools.cache(lambda folder: os.path.realpath(self._locate(folder)))
        self._read = {path: self._digest(path) for path in dict.fromkeys((search.source, *read))}
        self._read_ids = set(map(self._file_id, self._read))
        self._folders = dict.fromkeys(search.folders)
        # Maps each name to look for in the folders to the extra paths to try for it: beside a file, or in the root.
        self._names: dict[str, set[str]] = {}
        # The names whose mere presence matters, such as those tested with `__has_include`.
        self._probed: set[str] = set()

    def _digest(self, path: str) -> str:
        if (digest := self._reader.digest(self._joined(self._locate(path)))) is None:
            raise UncacheableError(f"{self._locate(path)} cannot be read")
        return digest

    def _lookups(self, path: str) -> Lookups:
        return self._lookups_of(self._joined(self._locate(path)))

    def _is_system_file(self, path: str) -> bool:
        return f"{self._real_folder(os.path.dirname(path))}/".startswith(self._system_prefixes)

    def _look_for(self, name: str, beside: str | None = None) -> None:
        """Adds a name to look for in the search folders, and also in the folder `beside` if that is given."""
        extra_paths = self._names.setdefault(name, set())
        if beside is not None or os.path.isabs(name):
            extra_paths.add(join_as_preprocessor(beside or "", name))

    def _paths_by_name(self) -> dict[str, list[str]]:
        """Returns the existing files that each name leads to."""
        paths_by_name = {}
        for name, extra_paths in self._names.items():
            paths_by_name[name] = [path for path in extra_paths if self._is_there(path)]
        for folder, name in self._observer.search(self._folders, self._names, self._search.site):
            paths_by_name[name].append(join_as_preprocessor(folder, name))
        return paths_by_name

    def _add_names(self) -> None:
        """Adds the implicit and forced includes, and every name in the flags and in the files that were read."""
        search = self._search
        for name in (_PREDEFINED_HEADER, *_GENERATED_CODE_HEADERS):
            self._look_for(name)
        for name in search.forced:
            self._look_for(name, beside="")
        self._probed.update(search.flags.probed)
        for name in search.flags.probed:
            self._look_for(name)
        for path in self._read:
            lookups = self._lookups(path)
            if lookups.gap and not self._is_system_file(path):
                raise UncacheableError(f"{path} {lookups.gap}")
            self._probed.update(lookups.probed)
            for name in (*lookups.probed, *(name for name, _ in lookups.included)):
                self._look_for(name)

    def _add_neighbours(self, includers: Iterable[str], done: set[tuple[str, str]]) -> None:
        """Adds the paths beside each including file, where a name in quotes is looked for first.

        "Beside" follows the path that led to the file. `done` collects the (path, real folder) pairs already handled.
        """
        pending = list(includers)
        for path in pending:
            folder = os.path.dirname(path)
            place = (os.path.normpath(path), self._real_folder(folder))
            if place in done:
                continue
            done.add(place)
            lookups = self._lookups(path)
            if lookups.is_computed:
                self._folders.setdefault(folder or ".")
            quoted = (name for name, is_quoted in lookups.included if is_quoted)
            for name in (*quoted, *lookups.probed, *self._search.flags.probed):
                self._look_for(name, beside=folder)
                neighbour = join_as_preprocessor(folder, name)
                if self._file_id(neighbour) in self._read_ids:
                    pending.append(neighbour)

    def _add_names_by_path(self) -> None:
        """Derives names from the paths that were read, since a name that a macro supplies shows nowhere else."""
        prefixes: set[str] = set()
        for folder in self._folders:
            prefixes.update((f"{folder}/", f"{self._locate(folder)}/", f"{self._real_folder(folder)}/"))
        headers = list(self._read)[1:]  # the source comes first
        for path in headers:
            for prefix in prefixes:
                if path.startswith(prefix):
                    self._look_for(path.removeprefix(prefix))

    def _reached_paths(self) -> list[str]:
        """Returns the paths by which the names lead to files that the compiler read."""
        paths = itertools.chain.from_iterable(self._paths_by_name().values())
        return [path for path in paths if self._file_id(path) in self._read_ids]

    def _unexplained_paths(self, reached: Iterable[str]) -> list[str]:
        """Returns the files that the compiler read, other than the source and those in `reached`."""
        explained_ids = set(map(self._file_id, (self._search.source, *reached)))
        return [path for path in self._read if self._file_id(path) not in explained_ids]

    def _look_everywhere(self) -> list[str]:
        """Looks every name up. Returns the paths, as the compiler gave them, that no name leads to."""
        done: set[tuple[str, str]] = set()
        self._add_names()
        self._add_neighbours([self._search.source, *self._reached_paths()], done)
        unexplained = self._unexplained_paths(self._reached_paths())
        if unexplained:
            # Their names are unknown, so try every tail of their paths, also beside each of the project's files.
            project_folders = (os.path.dirname(path) or "." for path in self._read if not self._is_system_file(path))
            self._folders.update(dict.fromkeys(project_folders))
            for path in unexplained:
                for name in _tails(path):
                    self._look_for(name, beside="")
        self._add_names_by_path()
        reached = self._reached_paths()
        self._add_neighbours(reached, done)
        # gcc replaces the path of a system header with its real one, and then looks beside that.
        handled = {(real_folder, os.path.basename(path)) for path, real_folder in done}
        remaining = []
        for path in self._read:
            if (self._real_folder(os.path.dirname(path)), os.path.basename(path)) not in handled:
                remaining.append(path)
        self._add_neighbours(remaining, done)
        return self._unexplained_paths(reached) if unexplained else []

    def _refuse_if_hidden(self, path: str, words: Sequence[str]) -> None:
        """Raises UncacheableError for an absolute path that no flag and no project file spells out.

        Such a path may be the target of a link, which could be switched without the evidence showing it.
        """
        if not os.path.isabs(path) or any(path in word for word in words):
            return
        texts = (files.read_file(self._locate(file)) for file in self._read if not self._is_system_file(file))
        if not any(os.fsencode(path) in text for text in texts):
            raise UncacheableError(f"{path} is included by a name that cannot be told")

    def _look_for_precompiled(self) -> list[str]:
        """Adds the names that precompiled headers would have, and returns them.

        A precompiled header replaces files that the compiler then does not list, so the caller must rule them out.
        """
        headers = list(self._search.forced)
        if self._search.uses_precompiled:
            project_files = (path for path in self._read if not self._is_system_file(path))
            headers += (name for path in project_files for name, _ in self._lookups(path).included)
        new_names = {}
        for name in headers:
            for suffix in _PRECOMPILED_SUFFIXES:
                new_names[name + suffix] = {path + suffix for path in self._names[name]}
        self._names |= new_names
        self._probed.update(new_names)
        return list(new_names)

    def gather(self, words: Sequence[str]) -> Evidence:
        """Returns the compile's evidence, given its flags in `words`. Raises UncacheableError."""
        unexplained = self._look_everywhere()
        for path in unexplained:
            self._refuse_if_hidden(path, words)
        precompiled_names = self._look_for_precompiled()
        read = {path: self._read[path] for path in unexplained}
        unread: dict[str, str] = {}
        names: list[str] = []
        absent: set[str] = set()
        read_digests = set(self._read.values())
        for name, paths in self._paths_by_name().items():
            if paths and name in precompiled_names:
                raise UncacheableError(f"{self._locate(paths[0])} is a precompiled header")
            digests = {path: self._digest(path) for path in paths}
            always_matters = name in self._probed or name == _PREDEFINED_HEADER
            # This compares contents, not paths: under `#pragma once`, gcc skips a copy of a header that it has read,
            # and does not list the copy.
            if not always_matters and read_digests.isdisjoint(digests.values()):
                continue  # the name is in a branch that was not taken
            for path, digest in digests.items():
                if self._file_id(path) in self._read_ids:
                    read[path] = digest
                else:
                    unread[path] = digest
            if not os.path.isabs(name):
                names.append(name)
            absent |= self._names[name].difference(paths)
        return Evidence(read, unread, list(self._folders), sorted(names), sorted(absent))


def shadowing_headers(evidence: Evidence, site: Site) -> list[str]:
    """Lists the files that were not read though they come before one of the same name that was."""
    first_path: dict[str, str] = {}
    shadowing_files = []
    for folder, name in Observer({}).search(evidence.folders, evidence.names, site):
        path = join_as_preprocessor(folder, name)
        first_path.setdefault(name, path)
        if path in evidence.files and first_path[name] in evidence.unread:
            shadowing_files.append(first_path[name])
    return shadowing_files
