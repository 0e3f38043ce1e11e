"""One digest of all that a proof rests on. It needs no compiler, and is the same in every checkout.

As in the compile cache, that is every file that the sources could include, every file that the compiler said it read,
and every file that could shadow one of those. Scanning finds most of them again, so the lock holds only the rest.
"""

from __future__ import annotations

import json
import os
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

from kbuild.cuda import commandline
from kbuild.project.dependencies.dependency import Dependency, owner_of
from kbuild.project.lock.outside_names import OutsideNames
from kbuild.project.lock.record import DIGITS, EVERY_KERNEL, Basis
from kbuild.project.manifest.linking import Links
from kbuild.project.manifest.model import Entry
from kbuild.project.sources import layout
from kbuild.project.sources.includes import Closure, Scanner
from kbuild.project.sources.shadowing import Search, Shadowing
from kbuild.system import encoding, files
from kbuild.system.files import joined

_STRICT_FLAG = re.compile("Werror|warning-as-error|promote_warnings|pedantic-errors|traditional")


class Fingerprint(NamedTuple):
    digest: str
    paths: set[str]  # it stays the same for as long as these files and folders do
    versions: dict[str, str]  # of the dependencies that it uses, as far as they are here


class Named(NamedTuple):
    """What an entry's flags name."""

    files: list[str]  # of options, and the like
    folders: list[str]  # as spelled
    forced: list[str]
    is_relocatable: bool
    minds_layout: bool  # a warning of a comment or of indentation could be an error


class _Code(NamedTuple):
    digest: str | None
    minds_layout: bool


def digest(value: object, digits: int) -> str:
    return files.digest(json.dumps(value).encode())[:digits]


def command_of(entry: Entry) -> list[object]:
    sources = [(source.path, source.nvrtc_options) for source in entry.sources]
    return [entry.arch, [words for words, _ in entry.gencodes], sources, entry.flags, entry.include_dirs]


def is_known_by_contents(dependency: Dependency) -> bool:
    """A folder of the project's choosing has no version but its contents."""
    return dependency.is_mapped and bool(dependency.include_dirs) and not (dependency.is_host and dependency.version)


def released_versions(entry: Entry, outside: Collection[str]) -> dict[str, str]:
    declared = {name for name, _ in entry.depends}
    return {
        one.name: one.version
        for one in entry.dependencies
        if one.version and not is_known_by_contents(one)
        if one.name in declared or any(owner_of(name, (one,)) for name in outside)
    }


def _name(path: str, root: str) -> str:
    """A file outside the folder may be at any distance from it in another checkout."""
    return files.portable(files.relative(path, root)) if files.is_within(path, root) else os.path.basename(path)


class Fingerprinter:
    def __init__(self, scanner: Scanner) -> None:
        self.scanner = scanner
        self._reader = scanner.reader
        self._shadowing = Shadowing()
        self._outside = OutsideNames(scanner.reader)
        self._digests: dict[str, str | None] = {}
        self._codes: dict[str, _Code] = {}
        self._named: dict[Entry, Named] = {}
        self._unaided: dict[Entry, tuple[Closure, Closure]] = {}
        self._alone: dict[tuple[Entry, Basis], Fingerprint] = {}

    def content(self, path: str) -> str | None:
        """Its digest, as it would be with Unix line endings."""
        if path not in self._digests:
            source = self._reader.text_of(path)
            if source and "\r" in source.text:
                self._digests[path] = files.digest(encoding.to_bytes(source.text.replace("\r\n", "\n")))
            else:
                self._digests[path] = self._reader.digest(path)
        return self._digests[path]

    def _code(self, path: str) -> _Code:
        if path not in self._codes:
            source = self._reader.text_of(path)
            if source and (bare := layout.bare(source.text)) is not None:
                self._codes[path] = _Code(files.digest(bare), layout.minds_layout(bare))
            else:
                self._codes[path] = _Code(self.content(path), bool(source and "__LINE__" in source.text))
        return self._codes[path]

    def _minds_layout(self, entry: Entry, paths: Iterable[str]) -> bool:
        return self.named_by(entry).minds_layout or any(self._code(path).minds_layout for path in paths)

    def minds_layout(self, entry: Entry) -> bool:
        """Could a comment, a blank line or indentation decide whether it builds?"""
        return self._minds_layout(entry, self._closures(entry, Basis())[0].files)

    def named_by(self, entry: Entry) -> Named:
        if entry not in self._named:
            self._named[entry] = self._read_flags(entry)
        return self._named[entry]

    def _read_flags(self, entry: Entry) -> Named:
        named: list[str] = []

        def read(name: str) -> str | None:
            named.append(entry.locate(name))
            return self._reader.options(named[-1], None)

        words = [word for group in entry.flags.groups for word in group.flags]
        words += [word for spelled, _ in entry.gencodes for word in spelled]
        words += [word for source in entry.sources for word in source.nvrtc_options or ()]
        line = commandline.parse(commandline.expanded(tuple(words), read))
        named += map(entry.locate, line.named_files)
        is_relocatable = "true" in line.items("--relocatable-device-code") or line.is_relocatable
        is_strict = any(_STRICT_FLAG.search(word) or "__LINE__" in word for word in line.words)
        folders = [*line.searched_dirs, *entry.include_dirs]
        return Named(named, folders, line.forced_includes, is_relocatable, is_strict)

    def _folders(self, entry: Entry) -> tuple[list[str], dict[str, Sequence[str]]]:
        """The project's include folders; and by name, those that another machine may lack."""
        spelled = self.named_by(entry).folders
        foreign: dict[str, Sequence[str]] = {one: [os.path.normpath(one)] for one in spelled if os.path.isabs(one)}
        foreign = {name: folders for name, folders in foreign.items() if os.path.isdir(folders[0])}
        foreign |= {one.name: one.include_dirs for one in entry.dependencies if is_known_by_contents(one)}
        return list(dict.fromkeys(entry.locate(one) for one in spelled if not os.path.isabs(one))), foreign

    def _closure(self, entry: Entry, basis: Basis, folders: Sequence[str], also: Iterable[str]) -> Closure:
        """`tried` has the folders too in which a new file would count."""
        scanner, forced = self.scanner, self.named_by(entry).forced
        sources = [entry.locate(source.path) for source in entry.sources]
        optional = [joined(folder, name) for name in forced for folder in (entry.root, *folders)]
        scanned = scanner.closure([*sources, *filter(self._reader.digest, optional)], folders)
        # Scanning has seen to whatever could shadow the files that it finds.
        inputs = [*also, *filter(scanner.has_computed_include, scanned.files)]
        search = Search(entry.root, folders, [files.relative(path, entry.root) for path in inputs], scanned.computed)
        searched, own_names = search.own()
        names, watched = self._outside.held_in(searched if search.is_computed else folders, entry, basis.outside)
        optional += [*inputs, *self._shadowing.rivals(search, names)]
        closure = scanner.closure([*sources, *filter(self._reader.digest, optional)], folders)
        places = (joined(folder, name) for folder in searched for name in (*own_names, "cuda_runtime.h"))
        return closure._replace(tried=closure.tried.union(optional, watched, places))

    def _closures(self, entry: Entry, basis: Basis) -> tuple[Closure, Closure]:
        """Of the project alone, and on through the folders that another machine may lack."""
        if (is_unaided := not (basis.also or basis.outside)) and entry in self._unaided:
            return self._unaided[entry]
        folders, foreign = self._folders(entry)
        theirs = [folder for listed in foreign.values() for folder in listed]
        own = [entry.locate(name) for name in basis.also if not name.startswith("<")]
        inside = [joined(folder, name[1:-1]) for name in basis.also if name.startswith("<") for folder in theirs]
        alone = self._closure(entry, basis, folders, own)
        found = alone, self._closure(entry, basis, [*folders, *theirs], own + inside) if theirs else alone
        return self._unaided.setdefault(entry, found) if is_unaided else found

    def _of_one(self, entry: Entry, basis: Basis) -> Fingerprint:
        if (entry, basis) not in self._alone:
            (alone, whole), named = self._closures(entry, basis), self.named_by(entry)
            is_exact = self._minds_layout(entry, alone.files)
            digests = {path: self.content(path) if is_exact else self._code(path).digest for path in alone.files}
            others = [(path, self.content(path)) for path in named.files if path not in digests]
            contents = [(_name(path, entry.root), found) for path, found in (*digests.items(), *others)]
            command = [*command_of(entry), entry.by_host, entry.command, sorted({name for name, _ in entry.depends})]
            versions = released_versions(entry, whole.outside)
            for name, folders in self._folders(entry)[1].items():
                inside = [path for path in whole.files if any(files.is_within(path, folder) for folder in folders)]
                versions[name] = digest([(_name(path, folders[0]), self.content(path)) for path in inside], 8)
            paths = {*alone.tried, *whole.tried, *named.files}
            self._alone[entry, basis] = Fingerprint(digest([command, contents], DIGITS), paths, versions)
        return self._alone[entry, basis]

    def _linked_with(self, entry: Entry, basis: Basis, links: Links) -> Iterator[tuple[object, Entry | None]]:
        """How it is linked, as far as its verdict rests on that, and with which other entries."""
        is_relocatable = self.named_by(entry).is_relocatable
        for link in links.of(entry) if basis.needs or is_relocatable else ():
            yield [link.is_open, is_relocatable and len(link.objects) > 1], None
            for name in sorted(link.kernels if EVERY_KERNEL in basis.needs else link.kernels.intersection(basis.needs)):
                if name != entry.program:
                    yield [name in link.objects, name in link.shared], links.entry_of(name, entry.arch)

    def mates(self, entry: Entry, basis: Basis, links: Links) -> list[Entry]:
        """The other entries that its verdict rests on."""
        return [other for _, other in self._linked_with(entry, basis, links) if other]

    def of(self, entry: Entry, basis: Basis, links: Links) -> Fingerprint:
        own = self._of_one(entry, basis._replace(needs=()))
        parts: list[object] = [own.digest]
        paths, versions = set(own.paths), {name: {version} for name, version in own.versions.items()}
        for role, other in self._linked_with(entry, basis, links):
            theirs = self._of_one(other, basis._replace(needs=())) if other else Fingerprint("", set(), {})
            parts.append([role, theirs.digest])
            paths |= theirs.paths
            for name, version in theirs.versions.items():
                versions.setdefault(name, set()).add(version)
        merged = {name: min(found) if len(found) == 1 else digest(sorted(found), 8) for name, found in versions.items()}
        return Fingerprint(digest(parts, DIGITS), paths, merged)

    def scanned(self, entry: Entry) -> Closure:
        """All that scanning alone finds, in the project and on through its dependencies."""
        return self._closures(entry, Basis())[1]

    def unscanned(self, entries: Sequence[Entry], read: Iterable[str]) -> set[str]:
        """The `also` for entries that are linked together: what was read or missed, and scanning would not find."""
        closures = [self._closures(entry, Basis()) for entry in entries]
        theirs = [folder for entry in entries for listed in self._folders(entry)[1].values() for folder in listed]
        in_the_project = set[str]().union(*(alone.files for alone, _ in closures))
        through_dependencies = set[str]().union(*(whole.files for _, whole in closures))
        watched = set[str]().union(*(whole.tried for _, whole in closures))
        found = set()
        for path in through_dependencies.union(read) - in_the_project:
            home = next((folder for folder in theirs if files.is_within(path, folder)), None)
            if home and path not in watched:
                found.add(f"<{_name(path, home)}>")
            elif not home and (path in through_dependencies or path not in watched):
                found.add(files.portable(files.relative(path, entries[0].root)))
        return found
