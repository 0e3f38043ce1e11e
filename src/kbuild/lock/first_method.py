"""Proofs that were recorded by the first method, which scanned for inputs, did not link, and blamed by words.

Their digest is shorter. They stay fresh unless their verdict may rest on one of those faults.
"""

from __future__ import annotations

import os
import re
from collections.abc import Sequence

from kbuild.lock import fingerprint
from kbuild.lock.fingerprint import Fingerprint, Fingerprinter
from kbuild.lock.outside_names import USUAL_FOLDERS, is_public
from kbuild.lock.record import Recorded
from kbuild.manifest.model import Entry
from kbuild.sources.includes import Closure
from kbuild.system import files
from kbuild.system.files import joined

_DIGITS = 20
_TEMPLATE_PROTOTYPE = re.compile(r"\btemplate\b[^;{]*__global__[^;{]*\)\s*;")
_PLACED_ERROR = re.compile(r"[^\s:]+(?:\(\d+\)|:\d+(?::\d+)?): ")
_MAY_TEST_THE_VERSION = re.compile(r"_VER(?:SION|_M)")


def _name(path: str, root: str) -> str:
    return files.portable(files.relative(path, root))


class FirstMethod:
    def __init__(self, fingerprinter: Fingerprinter) -> None:
        self._fingerprinter = fingerprinter
        self._scanner = fingerprinter.scanner
        self._reader = self._scanner.reader
        self._shadowing: dict[str, list[str]] = {}

    def _shadowing_in(self, folder: str) -> list[str]:
        if folder not in self._shadowing:
            self._shadowing[folder], pending = [], [""]
            for inner in pending:
                for name, is_folder in files.listing(joined(folder, inner)):
                    if not is_folder and is_public(inner + name):
                        self._shadowing[folder].append(joined(folder, inner + name))
                    elif is_folder and (inner or name in USUAL_FOLDERS):
                        pending.append(f"{inner}{name}/")
        return self._shadowing[folder]

    def _closure(self, entry: Entry, also: Sequence[str]) -> Closure:
        named = self._fingerprinter.named_by(entry)
        folders = list(dict.fromkeys(map(entry.locate, named.folders)))
        sources = [entry.locate(source.path) for source in entry.sources]
        sources += [path for folder in folders for path in self._shadowing_in(folder)]
        optional = [joined(folder, name) for name in named.forced for folder in (entry.root, *folders)]
        for _ in range(len(also) + 1):
            closure = self._scanner.closure([*sources, *filter(self._reader.digest, optional)], folders)
            beside = {os.path.dirname(path) for path in closure.files if self._scanner.has_computed_include(path)}
            places = (joined(folder, name) for name in also for folder in (entry.root, *folders, *sorted(beside)))
            if not (more := [place for place in places if place not in optional]):
                break
            optional += more
        return closure._replace(tried=closure.tried.union(optional))

    def _codes(self, closure: Closure) -> list[str]:
        return [source.code for path in closure.files if (source := self._reader.text_of(path))]

    def _was_never_linked(self, entry: Entry, closure: Closure) -> bool:
        """Could its own sources fail to link, though each compiles?"""
        if self._fingerprinter.named_by(entry).is_relocatable:
            return any(
                re.search(r"__device__[^;{=]*\)\s*;|extern\s+__(?:device|constant)__", code)
                for code in self._codes(closure)
            )
        codes = self._codes(closure) if len(entry.sources) > 1 else []
        return any("<<<" in code for code in codes) and any(map(_TEMPLATE_PROTOTYPE.search, codes))

    def fingerprint(self, entry: Entry, recorded: Recorded) -> Fingerprint:
        """Its digest is empty if the proof cannot be trusted, whatever its inputs."""
        content, closure = self._fingerprinter.content, self._closure(entry, recorded.basis.also)
        covered = {*closure.files, *self._fingerprinter.named_by(entry).files}
        contents = sorted((_name(path, entry.root), content(path)) for path in covered)
        declared = sorted({name for name, _ in entry.depends})
        digest = fingerprint.digest(
            [fingerprint.command_of(entry), sorted(recorded.basis.also), contents, declared], _DIGITS
        )
        versions = fingerprint.released_versions(entry, closure.outside)
        for one in filter(fingerprint.is_known_by_contents, entry.dependencies):
            places = [joined(folder, name) for name in closure.outside for folder in one.include_dirs]
            inside = self._scanner.closure(places, one.include_dirs).files
            versions[one.name] = fingerprint.digest(
                sorted((_name(p, one.include_dirs[0]), content(p)) for p in inside), 8
            )
            covered.update(inside)
        whole = self._fingerprinter.scanned(entry)
        may_be_the_hosts = any(not (one.why or one.at) and _PLACED_ERROR.match(one.error) for one in recorded.faults)
        is_sound = (
            covered.issuperset(whole.files) and not may_be_the_hosts and not self._was_never_linked(entry, closure)
        )
        is_as_built_then = not (entry.by_host or entry.command or entry.linked_into)
        return Fingerprint(
            digest if is_sound and is_as_built_then else "", {*closure.tried, *covered, *whole.tried}, versions
        )

    def may_test_the_version(self, entry: Entry, recorded: Recorded) -> bool:
        texts = [*self._codes(self._closure(entry, recorded.basis.also)), *map(str, entry.flags.groups)]
        return any(map(_MAY_TEST_THE_VERSION.search, texts))
