"""Finds the prefixes that a text shares with the texts compiled before it."""

from __future__ import annotations

import hashlib
import itertools
import math
import re
import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from kbuild.cache import versions
from kbuild.system.checksummed import Notes

_RETURN_MARKER = re.compile(rb'" 2(?: 3)?(?: 4)?\n')
# This stands for `^# `. A pattern that starts with a literal is found many times as fast.
START_OF_A_MARKER = rb"#(?<![^\n]#) "
# The group has the flags that mark a system header.
_MARKER_WITHOUT_CODE = re.compile(START_OF_A_MARKER + rb'\d+ "[^\n]*"(?: [12])?((?: [34])*)\n\s*(?=# \d|\Z)')
# Only a place after a whole declaration can end a precompiled header.
_MARKER_AFTER_A_DECLARATION = re.compile(rb'[;}] *\n(?=# \d+ ")')
# Of the places within this many bytes of each other, few are worth remembering.
_SPACING = 32 << 10
_PREAMBLE_BYTES = 4 << 10
_TEXTS_REMEMBERED = 12


class Prefix(NamedTuple):
    """Describes the start of a text, up to a line marker."""

    digest: str  # it also covers the tool and its options
    size: int  # where that marker starts
    is_in_main_file: bool  # and not in a header


def _digest(hasher: hashlib._Hash) -> str:
    return hasher.hexdigest()[:32]


def of_preprocessed(text: bytes, main_file: bytes, salt: str) -> list[Prefix]:
    """Returns a prefix for each return from an included file.

    Outside the system's headers, a marker with no code after it does not count, since the front ends keep no stack of
    included files. Two sources can then share a prefix although one reaches the headers through a header of its own.
    """
    hasher = hashlib.sha256(salt.encode())
    prefixes = []
    hashed = 0
    is_in_system_header = False
    for marker in _RETURN_MARKER.finditer(text):
        start = text.rfind(b"\n", 0, marker.start()) + 1
        if not text.startswith(b"# ", start):
            continue
        stretch = text[hashed:start]
        hasher.update(stretch if is_in_system_header else _MARKER_WITHOUT_CODE.sub(rb"\1", stretch))
        hashed = start
        is_in_system_header = b" 3" in marker[0]
        prefixes.append(Prefix(_digest(hasher), start, text.endswith(b'"' + main_file, 0, marker.start())))
    return prefixes


def of_generated(source: bytes, salt: str) -> list[Prefix]:
    """Returns prefixes of the C++ that cudafe++ wrote, whatever source the markers in its preamble name."""
    main_marker = source[: source.find(b"\n") + 1]
    hashed = source.rfind(main_marker, 0, _PREAMBLE_BYTES) + len(main_marker)
    hasher = hashlib.sha256(salt.encode() + source[:hashed].replace(main_marker, b""))
    main_file = main_marker[main_marker.find(b'"') :]
    prefixes = []
    end = max(source.rfind(b"\n#include"), 0)  # of the launch stubs
    while marker := _MARKER_AFTER_A_DECLARATION.search(source, hashed + _SPACING // 4, end):
        stretch = source[hashed : marker.end()]
        hasher.update(stretch)
        hashed = marker.end()
        prefixes.append(Prefix(_digest(hasher), hashed, main_file in stretch))
    return prefixes


class History:
    """Remembers the prefixes of the last few texts that one tool read with the same options."""

    def __init__(self, cache: Path, salt: str) -> None:
        self._notes = Notes(cache, "history")
        self._subject = f"prefixes {salt}"
        self._texts: list[tuple[float, list[str]]] = self._notes.recall(self._subject, versions.NOTES) or []

    def shared(self, prefixes: Sequence[Prefix], *, texts: int = 1, within_seconds: float = math.inf) -> list[Prefix]:
        """Returns the prefixes that at least this many earlier texts had too."""
        now = time.time()
        recent = (digests for seen_at, digests in self._texts if now - seen_at < within_seconds)
        counts = Counter(itertools.chain.from_iterable(recent))
        return [prefix for prefix in prefixes if counts[prefix.digest] >= texts]

    def add(self, prefixes: Sequence[Prefix]) -> None:
        last_of_each_stretch = {prefix.size // _SPACING: prefix for prefix in prefixes}
        first_of_each_stretch = {prefix.size // _SPACING: prefix for prefix in reversed(prefixes)}
        kept = {*last_of_each_stretch.values(), *first_of_each_stretch.values()}
        self._texts = [*self._texts[1 - _TEXTS_REMEMBERED :], (time.time(), [prefix.digest for prefix in kept])]
        self._notes.remember(self._subject, self._texts, versions.NOTES)
