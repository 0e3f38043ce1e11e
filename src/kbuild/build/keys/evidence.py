"""The evidence that decides whether a stored result still holds: what the compiler said it read."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from kbuild.build.compilers import Compilers
from kbuild.build.environment import whole_line
from kbuild.build.job import Emit, Job
from kbuild.build.keys.description import Description, describe, project_dirs
from kbuild.cache.item import Item
from kbuild.sources.includes import Scanner
from kbuild.system import files
from kbuild.toolchain.engines import Engine
from kbuild.toolchain.memo import remembered

_CLOCK = re.compile(r"__(?:DATE|TIME|TIMESTAMP)__")
_PROBED = re.compile(r'__has_include(?:_next)?\s*\(\s*[<"]([^>"]+)')


class Evidence(NamedTuple):
    inputs: dict[str, str]
    system: bytes
    visible: str


class Inputs:
    """Each file is digested once, when it is first needed, so make a new one for each build."""

    def __init__(self, compilers: Compilers, scanner: Scanner | None = None) -> None:
        self._compilers = compilers
        self.scanner = scanner or Scanner()
        self.reader = self.scanner.reader
        self._descriptions: dict[Job, Description] = {}
        self._systems: dict[bytes, tuple[str, list[str]]] = {}
        self._listings: dict[str, frozenset[str]] = {}
        self._holdings: dict[tuple[str, str], list[str]] = {}
        self._portables: dict[str, tuple[str, str]] = {}
        self._peculiar: dict[str, tuple[list[str], bool]] = {}

    def describe(self, job: Job) -> Description:
        if job not in self._descriptions:
            compilers = self._compilers
            found = describe(
                job, compilers.toolkit.release, self.scanner, compilers.environment, compilers.identity(job)
            )
            self._descriptions[job] = found
        return self._descriptions[job]

    def bound_key(self, key: str, job: Job) -> str:
        """The key of a result that has paths in it, as `-lineinfo` and anonymous namespaces bring about."""
        return files.digest(json.dumps([key, job.root, os.path.realpath(job.root), self._compilers.places]).encode())

    def depends_on_paths(self, job: Job, output: bytes) -> bool:
        if job.emit is Emit.OBJECT and job.line.records_paths:
            return True  # its cubin is compressed, so the paths in it cannot be seen
        if job.engine is Engine.NVCC and (
            b"_GLOBAL__N_" in output or b"_INTERNAL_" in output or b"__nv_static_" in output
        ):
            return True
        return any(
            os.fsencode(path) in output
            for path in (job.root, os.path.realpath(job.root), *self._compilers.places.values())
        )

    def _held_by(self, folder: str, names: Iterable[str]) -> list[str]:
        if folder not in self._listings:
            try:
                self._listings[folder] = frozenset(os.listdir(folder))
            except OSError:
                self._listings[folder] = frozenset()
        listing = self._listings[folder]
        return [n for n in names if n.partition("/")[0] in listing and os.path.isfile(os.path.join(folder, n))]

    def _visible(self, job: Job, inputs: Iterable[str], system: str, system_names: Sequence[str]) -> str:
        """A new file under an included name, in any folder that is searched, changes this."""
        paths = [os.path.normpath(os.path.join(job.root, name)) for name in inputs]
        environment = self._compilers.environment
        own = [*project_dirs(job, environment), *map(os.path.dirname, paths)]
        if job.engine is not Engine.NVRTC or whole_line(job, environment).forced_includes:
            own.append(job.root)
        own = list(dict.fromkeys(own))
        names = sorted(
            {path[len(folder) + 1 :] for path in paths for folder in own if path.startswith(folder + os.sep)}
        )
        found = []
        for folder in (*own, *self._compilers.system_dirs(job)):
            if (folder, system) not in self._holdings:
                self._holdings[folder, system] = self._held_by(folder, system_names)
            found.append([*self._holdings[folder, system], *self._held_by(folder, names)])
        return files.digest(json.dumps(found).encode())

    def _system(self, listing: bytes) -> tuple[str, list[str]]:
        if listing not in self._systems:
            digests, names = json.loads(listing)
            paths = {name: self._compilers.local(name) for name in digests}

            def first_changed() -> str:
                return next((paths[name] for name in digests if files.digest_of(paths[name]) != digests[name]), "")

            stamps = [files.stamp(path) for path in paths.values()]
            if paths and None not in stamps:
                first = Path(next(iter(paths.values())))
                changed = remembered("headers", first, first_changed, files.digest(listing), *map(str, stamps))
            else:
                changed = first_changed()
            self._systems[listing] = (changed, names)
        return self._systems[listing]

    def changed_header(self, listing: bytes) -> str:
        """The first of these system headers that is no longer what it was; empty if none."""
        return self._system(listing)[0]

    def objection(self, job: Job, item: Item) -> str:
        """Why this stored result no longer holds; empty if it does."""
        record = item.record
        for name, digest in record.inputs.items():
            if self.reader.digest(os.path.join(job.root, name)) != digest:
                return f"{name} changed"
        try:
            changed, names = self._system(item.system)
        except (ValueError, TypeError):
            return "its cache entry is damaged"
        if changed:
            return f"{changed} changed"
        if self._visible(job, record.inputs, record.system, names) != record.visible:
            return "a header was added or removed under the name of one that it includes"
        return ""

    def evidence(self, job: Job, dependencies: Sequence[str]) -> Evidence | None:
        """None if the result must not be stored: a file is gone, or the source reads the clock."""
        inputs, system, names = {}, {}, set[str]()
        system_dirs = self._compilers.system_dirs(job)
        folders = [*system_dirs, *project_dirs(job, self._compilers.environment)]
        for path in dict.fromkeys(dependencies):
            located = os.path.join(job.root, path)
            digest = self.reader.digest(located)
            if digest is None:
                return None
            is_own = not os.path.isabs(path)
            if is_own:
                inputs[path] = digest
            else:
                portable, plain = self._portable(path)
                system[portable] = digest
                names.update(plain[len(folder) + 1 :] for folder in folders if plain.startswith(folder + os.sep))
            probed, reads_clock = self._peculiarities(located)
            names.update(probed)
            if reads_clock and (is_own or not plain.startswith(system_dirs)):
                return None
        listing = json.dumps([dict(sorted(system.items())), sorted(names)]).encode()
        return Evidence(inputs, listing, self._visible(job, inputs, files.digest(listing), sorted(names)))

    def _portable(self, path: str) -> tuple[str, str]:
        if path not in self._portables:
            portable = self._compilers.portable(path)
            self._portables[path] = (portable, os.path.normpath(self._compilers.local(portable)))
        return self._portables[path]

    def _peculiarities(self, path: str) -> tuple[list[str], bool]:
        """The names that a file tests with `__has_include`, and whether it reads the clock."""
        if path not in self._peculiar:
            text = source.text if (source := self.reader.text_of(path)) else ""
            probed = [os.fsdecode(name.encode("latin-1")) for name in _PROBED.findall(text)]
            self._peculiar[path] = (probed, bool(_CLOCK.search(text)))
        return self._peculiar[path]

    def has_moved(self, job: Job, paths: Iterable[str], started: int) -> bool:
        """Might the compiler have read something other than what was digested? `started` is in nanoseconds."""
        return any(self.reader.has_moved(os.path.join(job.root, path), started) for path in paths)
