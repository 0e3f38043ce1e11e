"""One digest of all that a proof rests on. It needs no compiler, and is the same in every checkout.

It covers every file that a source could include, so it changes more often than it must, and never less.
"""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from kbuild.cuda import catalog, commandline, headers
from kbuild.external.dependency import Dependency, owner_of
from kbuild.manifest.model import Entry
from kbuild.sources.includes import Closure, Scanner
from kbuild.system import files
from kbuild.system.files import joined

_LENGTH = 20
# The toolkit's and the system's headers include files of these folders. A project's own would take their place.
_SHADOWED_FOLDERS = (
    "asm",
    "bits",
    "cooperative_groups",
    "crt",
    "cub",
    "cuda",
    "ext",
    "gnu",
    "linux",
    "nv",
    "sys",
    "thrust",
)


class Fingerprint(NamedTuple):
    digest: str
    paths: set[str]  # it stays the same for as long as these files and folders do
    versions: dict[str, str]  # of the dependencies that it uses, as far as they are here


class _Reach(NamedTuple):
    closure: Closure
    named: list[str]  # the files of options
    folders: list[str]


def _shadows(name: str) -> bool:
    return headers.is_system(name) or bool(catalog.shipped(name))


class Fingerprinter:
    def __init__(self, scanner: Scanner) -> None:
        self._scanner = scanner
        self._reader = scanner.reader
        self._digests: dict[str, str | None] = {}
        self._shadowing: dict[str, tuple[list[str], list[str]]] = {}

    def _digest(self, path: str) -> str | None:
        """As it would be with Unix line endings."""
        if path not in self._digests:
            source = self._reader.text_of(path)
            if source and "\r" in source.text:
                self._digests[path] = files.digest(source.text.replace("\r\n", "\n").encode("latin-1"))
            else:
                self._digests[path] = self._reader.digest(path)
        return self._digests[path]

    def _shadowing_in(self, folder: str) -> tuple[list[str], list[str]]:
        """The files there that stand in for a header of the toolkit's or the system's, and the folders looked in."""
        if folder not in self._shadowing:
            found, pending = [], [""]
            for inner in pending:
                self._reader.look(joined(folder, inner))
                for name, is_folder in files.listing(joined(folder, inner)):
                    if not is_folder and _shadows(inner + name):
                        found.append(joined(folder, inner + name))
                    elif is_folder and (inner or name in _SHADOWED_FOLDERS):
                        pending.append(f"{inner}{name}/")
            self._shadowing[folder] = (found, [joined(folder, inner) for inner in pending])
        return self._shadowing[folder]

    def _reach(self, entry: Entry, also: Sequence[str]) -> _Reach:
        named: list[str] = []

        def read(name: str) -> str | None:
            named.append(entry.locate(name))
            return self._reader.options(named[-1], None)

        words = [word for group in entry.flags.groups for word in group.flags]
        words += [word for spelled, _ in entry.gencodes for word in spelled]
        words += [word for source in entry.sources for word in source.nvrtc_options or ()]
        line = commandline.parse(commandline.expanded(tuple(words), read))
        named += map(entry.locate, line.named_files)
        folders = list(dict.fromkeys(map(entry.locate, (*line.searched_dirs, *entry.include_dirs))))
        sources = [entry.locate(source.path) for source in entry.sources]
        sources += [path for folder in folders for path in self._shadowing_in(folder)[0]]
        optional = [joined(folder, name) for name in line.forced_includes for folder in (entry.root, *folders)]
        for _ in range(len(also) + 1):
            closure = self._scanner.closure([*sources, *filter(self._reader.digest, optional)], folders)
            beside = {os.path.dirname(path) for path in closure.files if self._scanner.has_computed_include(path)}
            places = (joined(folder, name) for name in also for folder in (entry.root, *folders, *sorted(beside)))
            if not (more := [place for place in places if place not in optional]):
                break
            optional += more
        return _Reach(closure._replace(tried=closure.tried.union(optional)), named, folders)

    def of(self, entry: Entry, also: Sequence[str] = ()) -> Fingerprint:
        """`also` are header names to allow for, beside those that the sources spell out."""
        closure, named, folders = self._reach(entry, also)
        contents = sorted((self._name(path, entry.root), self._digest(path)) for path in {*closure.files, *named})
        sources = [(source.path, source.nvrtc_options) for source in entry.sources]
        command = [entry.arch, [words for words, _ in entry.gencodes], sources, entry.flags, entry.include_dirs]
        command += ["host"] if entry.by_host else []
        declared = sorted({name for name, _ in entry.depends})
        digest = files.digest(json.dumps([command, sorted(also), contents, declared]).encode())[:_LENGTH]
        listed = (path for folder in folders for path in self._shadowing_in(folder)[1])
        paths, versions = {*closure.tried, *named, *listed}, {}
        for one in entry.dependencies:
            if one.is_mapped and one.include_dirs and not (one.is_host and one.version):
                # A folder of the project's choosing has no version but its contents.
                inside = self._inside(one, closure.outside)
                found = sorted((self._name(path, one.include_dirs[0]), self._digest(path)) for path in inside.files)
                versions[one.name] = files.digest(json.dumps(found).encode())[:8]
                paths |= inside.tried
            elif one.version and (one.name in declared or any(owner_of(name, (one,)) for name in closure.outside)):
                versions[one.name] = one.version
        return Fingerprint(digest, paths, versions)

    def _inside(self, dependency: Dependency, names: Iterable[str]) -> Closure:
        places = [joined(folder, name) for name in names for folder in dependency.include_dirs]
        return self._scanner.closure(places, dependency.include_dirs)

    @staticmethod
    def _name(path: str, root: str) -> str:
        return files.portable(files.relative(path, root))

    def computed_names(self, entry: Entry, touched: Iterable[str]) -> tuple[str, ...]:
        """Names for the files among `touched`, read or looked for, that no `#include` spells out."""
        closure, _, folders = self._reach(entry, ())
        if not closure.computed:
            return ()
        theirs = [folder for one in entry.dependencies for folder in one.include_dirs]
        unexpected = {
            path for path in set(touched) - closure.tried if not any(files.is_within(path, one) for one in theirs)
        }
        homes = {
            os.path.dirname(path) for path in (*closure.files, *unexpected) if self._scanner.has_computed_include(path)
        }

        def names(path: str) -> Iterator[str]:
            searched = [folder for folder in (*folders, *homes) if files.is_within(path, folder)]
            yield from (files.portable(os.path.relpath(path, folder)) for folder in searched)
            if not searched:
                # It was named with `..`, from a folder that only the compiler knows.
                yield from (files.portable(os.path.relpath(path, folder)) for folder in (entry.root, *homes))

        return tuple(sorted({name for path in unexpected for name in names(path)}))
