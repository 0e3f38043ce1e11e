"""Finds the prefixes that a text shares with the texts compiled before it."""

from __future__ import annotations

import hashlib
import re
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from kbuild.cache import versions
from kbuild.system.checksummed import Notes

_NAMED_MARKER = re.compile(rb'\n# \d+ "')
# Of the places within this many bytes of each other, few are worth remembering.
_SPACING = 32 << 10
_TEXTS_REMEMBERED = 12


class Prefix(NamedTuple):
    """Describes the start of a text, up to a line marker."""

    digest: str  # it also covers the tool and its options
    size: int  # where that marker starts
    is_in_main_file: bool = False


def _digest(hasher: hashlib._Hash) -> str:
    return hasher.hexdigest()[:32]


def of_preprocessed(parts: Sequence[bytes], salt: str) -> list[Prefix]:
    """Returns a prefix for each return from an included file. `parts` are those of `PreprocessedText`.

    Where a marker has no code after it, its file and line do not count. Two sources can then share a prefix although
    each reaches the same headers through a header of its own.
    """
    hasher = hashlib.sha256(salt.encode() + parts[0])
    prefixes = []
    size = len(parts[0])
    depth = 0
    for line, heading, code in zip(parts[1::3], parts[2::3], parts[3::3], strict=True):
        flags = heading[heading.rfind(b'"') + 1 :]
        if flags.startswith(b" 1"):
            depth += 1
        elif flags.startswith(b" 2"):
            depth -= 1
            # `parts` start with one more newline than the text has, and that belongs to the prefix.
            prefixes.append(Prefix(_digest(hasher), size, depth == 0))
        hasher.update(b"\0%s %s%s" % (line, heading, code) if code and not code.isspace() else b"\0" + flags)
        size += len(b"\n#  ") + len(line) + len(heading) + len(code)
    return prefixes


def of_generated(source: bytes, salt: str) -> list[Prefix]:
    """Returns prefixes of the C++ that cudafe++ wrote. Its first line, which names the source, does not count."""
    hasher = hashlib.sha256(salt.encode())
    prefixes = []
    hashed = source.find(b"\n")
    end = source.rfind(b"\n#include")  # of the launch stubs
    while marker := _NAMED_MARKER.search(source, hashed + 1, max(end, 0)):
        hasher.update(source[hashed : marker.start()])
        hashed = marker.start()
        # Only a place after a whole declaration can end a precompiled header.
        if source[hashed - 4 : hashed].rstrip().endswith((b";", b"}")):
            prefixes.append(Prefix(_digest(hasher), hashed + 1))
    return prefixes


class History:
    """Remembers the prefixes of the last few texts that one tool read with the same options."""

    def __init__(self, cache: Path, salt: str) -> None:
        self._notes = Notes(cache, "history")
        self._subject = f"prefixes {salt}"
        self._texts: list[tuple[float, list[str]]] = self._notes.recall(self._subject, versions.NOTES) or []

    def shared(self, prefixes: Sequence[Prefix], *, within_seconds: float = float("inf")) -> list[Prefix]:
        """Returns the prefixes that an earlier text had too."""
        now = time.time()
        known = {digest for seen_at, digests in self._texts if now - seen_at < within_seconds for digest in digests}
        return [prefix for prefix in prefixes if prefix.digest in known]

    def add(self, prefixes: Sequence[Prefix]) -> None:
        last_of_each_stretch = {prefix.size // _SPACING: prefix for prefix in prefixes}
        first_of_each_stretch = {prefix.size // _SPACING: prefix for prefix in reversed(prefixes)}
        kept = {*last_of_each_stretch.values(), *first_of_each_stretch.values()}
        self._texts = [*self._texts[1 - _TEXTS_REMEMBERED :], (time.time(), [prefix.digest for prefix in kept])]
        self._notes.remember(self._subject, self._texts, versions.NOTES)
