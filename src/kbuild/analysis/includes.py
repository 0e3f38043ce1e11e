"""Every file that a source could include under any flags, found without evaluating a single condition.

Too many is harmless to its users, which is what makes it both simple and safe.
"""

from __future__ import annotations

import os
import re
import time
from collections.abc import Sequence
from typing import NamedTuple

from kbuild import files
from kbuild.analysis.source import STRING, clean
from kbuild.cuda import catalog, headers

_INCLUDE = re.compile(rb'include(?:_next)?\b[ \t(]*(?:/\*.*?\*/|\\\r?\n|[ \t])*(?:"([^"\n]*)"|<([^>\n]*)>|[A-Za-z_])')
# A kernel's prototype, as a host binding declares it, is not device code; nor is a function that no kernel calls.
_DEVICE_CODE = re.compile(
    r"__(?:global__(?![^;{#]*\)\s*;)|(?:device|constant|managed|tile)\w*__(?![^;{#=]*\)\s*(?:const\s*)?[;{])"
    r"|attribute__\s*\(\(\s*(?:global|device))"
)
_HIDDEN_BY_MACRO = re.compile(r"define[^\n]*__(?:global|device)__")
_LITERAL = re.compile(STRING)
TVM_FFI_HEADERS = ("tvm/", "dlpack/")
# File times come from a coarser clock than ours, and on a network from another machine's.
_CLOCK_SLACK_NS = 2_000_000_000


class _Scan(NamedTuple):
    digest: str
    state: tuple[int, ...]
    read_at: int
    includes: tuple[tuple[str, bool], ...]  # each name, and whether it is in quotes
    computed: bool


class Closure(NamedTuple):
    files: tuple[str, ...]
    outside: tuple[str, ...]  # the names that no folder has
    computed: bool  # does some `#include` name a macro, or is the source itself missing?


def _state(path: str) -> tuple[int, ...]:
    status = os.stat(path)
    return status.st_ctime_ns, status.st_mtime_ns, status.st_ino, status.st_size


def _has_device_code(code: str) -> bool:
    return "<<<" in code or bool(_DEVICE_CODE.search(code) or _HIDDEN_BY_MACRO.search(code))


class Scanner:
    """Reads each file once."""

    def __init__(self) -> None:
        self._scans: dict[str, _Scan | None] = {}
        self._closures: dict[tuple[tuple[str, ...], tuple[str, ...]], Closure] = {}
        self._device_code: dict[str, bool] = {}

    def _scan(self, path: str) -> _Scan | None:
        if path not in self._scans:
            try:
                read_at, state, content = time.time_ns(), _state(path), files.read_file(path)
            except (OSError, ValueError):
                return self._scans.setdefault(path, None)
            includes, computed = [], False
            for match in _INCLUDE.finditer(content):
                if content[max(match.start() - 40, 0) : match.start()].rstrip(b" \t").endswith((b"#", b"__has_")):
                    computed = computed or match.lastindex is None
                    includes += [(os.fsdecode(match[match.lastindex]), match.lastindex == 1)] if match.lastindex else []
            self._scans.setdefault(path, _Scan(files.digest(content), state, read_at, tuple(includes), computed))
        return self._scans[path]

    def digest(self, path: str) -> str | None:
        scan = self._scan(path)
        return scan.digest if scan else None

    def has_moved(self, path: str, since: int) -> bool:
        """Could the file have held anything but what was digested, at any time from `since` (in nanoseconds) on?"""
        scan = self._scan(path)
        try:
            if scan is None or _state(path) != scan.state:
                return True
        except OSError:
            return True
        is_young = scan.state[0] > min(scan.read_at, since) - _CLOCK_SLACK_NS
        return is_young and (scan.read_at > since or files.digest_of(path) != scan.digest)

    def closure(self, sources: Sequence[str], include_dirs: Sequence[str]) -> Closure:
        key = (tuple(sources), tuple(include_dirs))
        if key not in self._closures:
            found = {path: scan for path in sources if (scan := self._scan(path))}
            outside: dict[str, None] = {}
            pending = list(found)
            for path in pending:
                for name, quoted in found[path].includes:
                    folders = [os.path.dirname(path), *include_dirs] if quoted else include_dirs
                    places = [os.path.normpath(os.path.join(folder, name)) for folder in folders]
                    scans = {place: scan for place in places if (scan := self._scan(place))}
                    pending += [place for place in scans if place not in found]
                    found.update(scans)
                    if not scans:
                        outside[name] = None
            computed = any(scan.computed for scan in found.values()) or not found.keys() >= set(sources)
            self._closures[key] = Closure(tuple(found), tuple(outside), computed)
        return self._closures[key]

    def _holds_device_code(self, path: str) -> bool:
        if path not in self._device_code:
            code = code_of(path)
            # Blanking literals is slow, and needed only where a message mentions a keyword.
            first = _DEVICE_CODE.search(code)
            is_plain = first is not None and '"' not in code[
                code.rfind("\n", 0, first.start()) + 1 : first.start()
            ].replace('"C"', "")
            self._device_code[path] = is_plain or (_has_device_code(code) and _has_device_code(_LITERAL.sub("", code)))
        return self._device_code[path]

    def is_host_only(self, closure: Closure, *, trust_unseen: bool = False) -> bool:
        """Sure that compiling it yields no device code."""
        harmless = (
            headers.is_system(name)
            or name.startswith(TVM_FFI_HEADERS)
            or (
                "/" not in name
                and (name in catalog.of(catalog.Part.CORE).files or (trust_unseen and name.endswith(".h")))
            )
            for name in closure.outside
        )
        return not closure.computed and not any(map(self._holds_device_code, closure.files)) and all(harmless)


def code_of(path: str) -> str:
    """The file without its comments; empty if it cannot be read."""
    try:
        return clean(files.read_file(path).decode("latin-1"))
    except OSError:
        return ""
