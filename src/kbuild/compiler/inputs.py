"""Keys, and the evidence that decides whether a stored result still holds.

A key covers all that is known before compiling. The evidence covers what the compiler then said it read.
"""

from __future__ import annotations

import contextlib
import json
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from kbuild import files
from kbuild.analysis.includes import Closure, Scanner
from kbuild.cache.item import FORMAT, Item
from kbuild.compiler.job import Job
from kbuild.compiler.kit import SEARCH_VARIABLES, Kit, environment_of, with_injected
from kbuild.cuda.releases import Release
from kbuild.toolchain.memo import remembered

_CLOCK = re.compile(rb"__(?:DATE|TIME|TIMESTAMP)__")
_PROBED = re.compile(rb'__has_include(?:_next)?\s*\(\s*[<"]([^>"]+)')
_FILE_IN_FLAG = re.compile(r"[^=,@\s\"']*[./][^=,@\s\"']+")


class Description(NamedTuple):
    """What goes into a key; `--why` compares two of these."""

    command: list[Any]
    flags: list[str]
    environment: dict[str, str]
    files: dict[str, str | None]
    toolchain: str

    @property
    def recipe(self) -> str:
        return files.digest(json.dumps([FORMAT, *self[:-1]]).encode())

    @property
    def key(self) -> str:
        return files.digest(f"{self.recipe} {self.toolchain}".encode())


class Evidence(NamedTuple):
    inputs: dict[str, str]
    system: bytes
    visible: str


def closure_of(job: Job, scanner: Scanner, environment: dict[str, str]) -> Closure:
    folders = _project_dirs(job, environment)
    forced = [os.path.join(folder, name) for name in job.forced_includes for folder in (job.root, *folders)]
    sources = [os.path.join(job.root, job.source), *filter(os.path.isfile, forced)]
    return scanner.closure(list(map(os.path.normpath, sources)), folders)


def _project_dirs(job: Job, environment: dict[str, str]) -> list[str]:
    searched = [
        part for name in SEARCH_VARIABLES if name in environment for part in environment[name].split(os.pathsep)
    ]
    return [os.path.normpath(os.path.join(job.root, folder)) for folder in (*job.include_dirs, *searched)]


def _relative(path: str, root: str) -> str:
    return path[len(root) + 1 :] if path.startswith(root + os.sep) else os.path.relpath(path, root)


def describe(job: Job, release: Release, scanner: Scanner, environment: dict[str, str], toolchain: str) -> Description:
    environment = environment_of(job.engine, environment)
    digests = {_relative(path, job.root): scanner.digest(path) for path in closure_of(job, scanner, environment).files}
    # Options files, response files and the like are in no depfile.
    for name in _FILE_IN_FLAG.findall(" ".join(with_injected(job.flags, environment))):
        if os.path.isfile(path := os.path.join(job.root, name)):
            digests[name] = scanner.digest(path)
    command = [job.engine, job.emit, str(release), job.source, job.tvm_ffi, job.prelude]
    return Description(command, list(job.flags), environment, digests, toolchain)


class Inputs:
    """Each file is digested once, when it is first needed, so make a new one for each build."""

    def __init__(self, kit: Kit, scanner: Scanner | None = None) -> None:
        self._kit = kit
        self.scanner = scanner or Scanner()
        self._systems: dict[bytes, tuple[str, list[str]]] = {}
        self._listings: dict[str, frozenset[str]] = {}
        self._holdings: dict[tuple[str, str], list[str]] = {}
        self._portables: dict[str, tuple[str, str]] = {}
        self._peculiar: dict[str, tuple[list[str], bool]] = {}

    def describe(self, job: Job) -> Description:
        return describe(job, self._kit.toolkit.release, self.scanner, self._kit.environment, self._kit.identity(job))

    def bound_key(self, key: str, job: Job) -> str:
        """The key of a result that has paths in it, as `-lineinfo` and anonymous namespaces bring about."""
        return files.digest(json.dumps([key, job.root, os.path.realpath(job.root), self._kit.places]).encode())

    def depends_on_paths(self, job: Job, output: bytes) -> bool:
        if job.emit == "object" and any(
            flag in ("-G", "-lineinfo", "--generate-line-info", "--device-debug") for flag in job.flags
        ):
            return True  # its cubin is compressed, so the paths in it cannot be seen
        if job.engine == "nvcc" and (b"_GLOBAL__N_" in output or b"_INTERNAL_" in output or b"__nv_static_" in output):
            return True
        return any(
            os.fsencode(path) in output for path in (job.root, os.path.realpath(job.root), *self._kit.places.values())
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
        own = _project_dirs(job, environment_of(job.engine, self._kit.environment))
        own = list(
            dict.fromkeys(
                (
                    *own,
                    *map(os.path.dirname, paths),
                    *([job.root] if job.forced_includes or job.engine != "nvrtc" else []),
                )
            )
        )
        names = sorted(
            {path[len(folder) + 1 :] for path in paths for folder in own if path.startswith(folder + os.sep)}
        )
        found = []
        for folder in (*own, *self._kit.system_dirs(job)):
            if (folder, system) not in self._holdings:
                self._holdings[folder, system] = self._held_by(folder, system_names)
            found.append([*self._holdings[folder, system], *self._held_by(folder, names)])
        return files.digest(json.dumps(found).encode())

    def _system(self, listing: bytes) -> tuple[str, list[str]]:
        if listing not in self._systems:
            digests, names = json.loads(listing)
            paths = {name: self._kit.local(name) for name in digests}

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
            if self.scanner.digest(os.path.join(job.root, name)) != digest:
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
        system_dirs = self._kit.system_dirs(job)
        folders = [*system_dirs, *_project_dirs(job, self._kit.environment)]
        for path in dict.fromkeys(dependencies):
            located = os.path.join(job.root, path)
            digest = self.scanner.digest(located)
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
            portable = self._kit.portable(path)
            self._portables[path] = (portable, os.path.normpath(self._kit.local(portable)))
        return self._portables[path]

    def _peculiarities(self, path: str) -> tuple[list[str], bool]:
        """The names that a file tests with `__has_include`, and whether it reads the clock."""
        if path not in self._peculiar:
            content = b""
            with contextlib.suppress(OSError):
                content = files.read_file(path)
            self._peculiar[path] = (list(map(os.fsdecode, _PROBED.findall(content))), bool(_CLOCK.search(content)))
        return self._peculiar[path]

    def has_moved(self, job: Job, paths: Iterable[str], started: int) -> bool:
        """Might the compiler have read something other than what was digested? `started` is in nanoseconds."""
        return any(self.scanner.has_moved(os.path.join(job.root, path), started) for path in paths)
