"""The evidence that decides whether a stored result still holds: what the compiler said it read."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from kbuild.build.compilers import Compilers, Places
from kbuild.build.job import Emit, Job
from kbuild.build.keys import account
from kbuild.build.keys.account import CLOCK, Account
from kbuild.build.keys.description import Description, closure_of, describe
from kbuild.sources.includes import Scanner
from kbuild.sources.shadowing import Search, Shadowing
from kbuild.system import files
from kbuild.toolchain.engines import Engine
from kbuild.toolchain.memo import remembered

# Libraries wrap the operator in macros of a like name.
_PROBED = re.compile(r'(?:has_include|HAS_INCLUDE)\w*\s*\(\s*[<"]([^>"]+)')
_WRAPPER = re.compile(r"#\s*define\s+\w*(?:__has_include|HAS_INCLUDE)\w*\((\w+)\)(?:\s+__has_include\w*\(\s*\1\s*\))?")
_PROBED_BY_MACRO = re.compile(
    r'(?:__has_include|HAS_INCLUDE)\w*\s*\(\s*[^\s<"]|#\s*define\s+\w+\s+__has_include\w*\s*$', re.M
)
_OF_ONE_PATH = (b"_GLOBAL__N_", b"_INTERNAL_", b"__nv_static_")


class Evidence(NamedTuple):
    inputs: dict[str, str]  # the project's files, with their digests
    system: bytes  # the others, and the names that were looked for
    visible: str


class _Peculiarities(NamedTuple):
    probed: list[str]  # the names that it tests with `__has_include`
    gap: str  # what it does that no evidence can cover


def system_names(listing: bytes) -> tuple[str, ...]:
    """Raises ValueError or TypeError."""
    _, names = json.loads(listing)
    if not all(isinstance(name, str) for name in names):
        raise TypeError("not a list of names")
    return tuple(names)


def search(job: Job, account: Account, inputs: Collection[str], is_computed: bool) -> Search:
    return Search(job.root, account.dirs, inputs, is_computed, job.engine is not Engine.NVRTC or bool(account.forced))


class Inputs:
    """Each file is digested once, when it is first needed, so make a new one for each build."""

    def __init__(self, compilers: Compilers, scanner: Scanner | None = None) -> None:
        self._compilers = compilers
        self.scanner = scanner or Scanner()
        self.reader = self.scanner.reader
        self._shadowing = Shadowing()
        self._accounts: dict[Job, Account] = {}
        self._descriptions: dict[Job, Description] = {}
        self._systems: dict[tuple[bytes, Places], tuple[str, tuple[str, ...]]] = {}
        self._peculiar: dict[str, _Peculiarities] = {}

    def account(self, job: Job) -> Account:
        alike = job._replace(source=os.path.splitext(job.source)[1])
        if alike not in self._accounts:
            self._accounts[alike] = account.of(job, self._compilers.environment, self.reader, self._compilers)
        return self._accounts[alike]

    def describe(self, job: Job) -> Description:
        if job not in self._descriptions:
            compilers = self._compilers
            self._descriptions[job] = describe(
                job,
                compilers.toolkit.release,
                self.scanner,
                compilers.environment,
                self.account(job),
                compilers.identity(job),
            )
        return self._descriptions[job]

    def has_computed_includes(self, job: Job) -> bool:
        return closure_of(job, self.scanner, self.account(job)).computed

    def bound_key(self, key: str, job: Job) -> str:
        """The key of a result that has paths in it, as `-lineinfo` and anonymous namespaces bring about."""
        folders = self._compilers.places(job).folders
        return files.digest(json.dumps([key, job.root, os.path.realpath(job.root), folders]).encode())

    def depends_on_paths(self, job: Job, output: bytes) -> bool:
        if job.emit is Emit.OBJECT and job.line.records_paths:
            return True  # its cubin is compressed, so the paths in it cannot be seen
        if job.engine is Engine.NVCC and any(mark in output for mark in _OF_ONE_PATH):
            return True
        paths = (job.root, os.path.realpath(job.root), *self._compilers.places(job).folders.values())
        return any(os.fsencode(path) in output for path in paths)

    def _visible(self, job: Job, inputs: dict[str, str], names: tuple[str, ...]) -> str:
        searched = search(job, self.account(job), inputs, self.has_computed_includes(job))
        return self._shadowing.digest(searched, self._compilers.system_dirs(job), names)

    def _system(self, job: Job, listing: bytes) -> tuple[str, tuple[str, ...]]:
        """The first of its headers that is no longer what it was, if any; and its names."""
        places = self._compilers.places(job)
        if (listing, places) not in self._systems:
            digests = dict(json.loads(listing)[0])
            paths = {name: places.local(name) for name in digests}

            def first_changed() -> str:
                return next((paths[name] for name in digests if files.digest_of(paths[name]) != digests[name]), "")

            stamps = [files.stamp(path) for path in paths.values()]
            if paths and None not in stamps:
                first = Path(next(iter(paths.values())))
                changed = remembered("headers", first, first_changed, files.digest(listing), *map(str, stamps))
            else:
                changed = first_changed()
            self._systems[listing, places] = (changed, system_names(listing))
        return self._systems[listing, places]

    def objection(self, job: Job, evidence: Evidence) -> str:
        """Why a result that was made with this evidence no longer holds; empty if it does. This is the one test."""
        if gap := self.account(job).gap:
            return gap
        try:
            for name, digest in evidence.inputs.items():
                if self.reader.digest(files.joined(job.root, name)) != digest:
                    return f"{name} changed"
            changed, names = self._system(job, evidence.system)
        except (ValueError, TypeError, LookupError, AttributeError, RecursionError):
            return "its cache entry is damaged"
        if changed:
            return f"{changed} changed"
        if self._visible(job, evidence.inputs, names) != evidence.visible:
            return "a header was added or removed under the name of one that it includes"
        return ""

    def evidence(self, job: Job, read: Sequence[str]) -> Evidence | str:
        """Gathers the evidence for a result, or else says why the result must not be stored."""
        if gap := self.account(job).gap:
            return gap
        inputs, system, names = {}, {}, set[str]()
        places, system_dirs = self._compilers.places(job), self._compilers.system_dirs(job)
        folders = [*system_dirs, *self.account(job).dirs]
        for path in dict.fromkeys(read):
            located = plain = files.joined(job.root, path)
            if (digest := self.reader.digest(located)) is None:
                return f"{path} cannot be read"
            if os.path.isabs(path):
                system[places.portable(path)] = digest
                plain = os.path.normpath(places.local(places.portable(path)))
                names.update(plain[len(folder) + 1 :] for folder in folders if plain.startswith(folder + os.sep))
            else:
                inputs[path] = digest
            probed, gap = self._peculiarities(located)
            names.update(probed)
            if gap and (path in inputs or not plain.startswith(system_dirs)):
                return f"{path} {gap}"
        listing = json.dumps([dict(sorted(system.items())), sorted(names)]).encode()
        return Evidence(inputs, listing, self._visible(job, inputs, tuple(sorted(names))))

    def rivals(self, job: Job, evidence: Evidence) -> list[str]:
        """Lists the files here that could have shadowed those of a machine which had only the files in the key."""
        searched = search(job, self.account(job), evidence.inputs, False)
        return self._shadowing.rivals(searched, system_names(evidence.system), self.describe(job).files)

    def read_outside(self, job: Job, listing: bytes) -> list[str]:
        """The files of some evidence that are not the project's, by their paths on this machine."""
        return [os.path.normpath(self._compilers.places(job).local(name)) for name, _ in json.loads(listing)[0].items()]

    def _peculiarities(self, path: str) -> _Peculiarities:
        if path not in self._peculiar:
            text = source.text if (source := self.reader.text_of(path)) else ""
            probed = [os.fsdecode(name.encode("latin-1")) for name in _PROBED.findall(text)]
            gap = "uses the time of day" if CLOCK.search(text) else ""
            if ("__has_include" in text or "HAS_INCLUDE" in text) and _PROBED_BY_MACRO.search(_WRAPPER.sub("", text)):
                gap = "tests for a header whose name comes from a macro"
            self._peculiar[path] = _Peculiarities(probed, gap)
        return self._peculiar[path]

    def has_moved(self, job: Job, paths: Iterable[str], started: int) -> bool:
        """Might the compiler have read something other than what was digested? `started` is in nanoseconds."""
        return any(self.reader.has_moved(files.joined(job.root, path), started) for path in paths)
