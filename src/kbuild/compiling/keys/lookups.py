"""Scans a file's text for the names of the other files that it could make a preprocessor look for."""

from __future__ import annotations

import functools
import re
from typing import Any, NamedTuple

from kbuild.cache import versions
from kbuild.errors import SourceError
from kbuild.project.sources import includes
from kbuild.project.sources.text import SourceFile
from kbuild.system import encoding, files
from kbuild.system.checksummed import Notes
from kbuild.system.folders import cache_dir

CLOCK = re.compile(r"__(?:DATE|TIME|TIMESTAMP)__")
# Libraries wrap the operator in macros with a similar name.
_OPERATOR = r"(?:has_include|HAS_INCLUDE|has_embed)\w*"
_PROBED = re.compile(rf'{_OPERATOR}\s*\(\s*[<"]([^>"]+)')
_WRAPPER = re.compile(r"#\s*define\s+\w*(?:__has_include|HAS_INCLUDE)\w*\((\w+)\)(?:\s+__has_include\w*\(\s*\1\s*\))?")
_PROBED_BY_MACRO = re.compile(
    r'(?:__has_include|HAS_INCLUDE|__has_embed)\w*\s*\(\s*[^\s<"]|#\s*define\s+\w+\s+__has_include\w*\s*$', re.M
)
# `KnownLookups` is written again only after this many new files, and starts afresh when it has grown too large.
_WORTH_SAVING = 50
_MOST_KNOWN = 10_000


class Lookups(NamedTuple):
    """Lists the header names that one file includes or tests for."""

    included: list[tuple[str, bool]]  # each name, and whether it is in quotes
    probed: list[str]  # the names that it tests with `__has_include`
    is_computed: bool  # some `#include` names a macro
    gap: str  # what the file does that makes a compile uncacheable


def _without_comments(content: bytes) -> str:
    try:
        return SourceFile("", content).code
    except SourceError:
        return encoding.to_text(content)


def scan(content: bytes) -> Lookups:
    """Returns the lookups in a file's content, including those in inactive preprocessor branches."""
    text = encoding.to_text(content)
    included, is_computed = includes.scan_text(text)
    probed = []
    gap = "uses the time of day" if CLOCK.search(text) else ""
    if "__has_include" in text or "HAS_INCLUDE" in text or "__has_embed" in text:
        code = _without_comments(content)
        probed = [encoding.to_path(name) for name in _PROBED.findall(code)]
        if _PROBED_BY_MACRO.search(_WRAPPER.sub("", code)):
            gap = "tests for a header whose name comes from a macro"
    return Lookups(included, probed, is_computed, gap)


class KnownLookups:
    """Remembers the lookups of files by their digests, since every compile reads the same thousand system headers."""

    def __init__(self, toolkit_version: str) -> None:
        self._notes = Notes(cache_dir(), "tools")
        self._subject = f"lookups {toolkit_version}"
        self._new: dict[str, Lookups] = {}

    @functools.cached_property
    def _stored(self) -> dict[str, Any]:
        return dict(self._notes.recall(self._subject, versions.NOTES) or {})

    def of_file(self, path: str, digest: str | None) -> Lookups:
        if digest in self._stored:
            return Lookups(*self._stored[digest])
        content = files.read_file(path)
        lookups = self._new[files.digest(content)] = scan(content)
        return lookups

    def save(self) -> None:
        if len(self._new) >= _WORTH_SAVING:
            new, self._new = self._new, {}
            kept = self._stored if len(self._stored) < _MOST_KNOWN else {}
            self._stored = {**kept, **new}
            self._notes.remember(self._subject, self._stored, versions.NOTES)
