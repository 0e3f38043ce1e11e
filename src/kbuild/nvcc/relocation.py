"""Rewrites a step's outputs from another checkout, so that they are what the step would write in this one.

Two things tie an output to its checkout: the module id, and the paths in line markers, line tables and diagnostics.
"""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from kbuild.nvcc.preprocessed import PreprocessedText

_MARKER_PATH = re.compile(rb'(^#(?:line)? \d+ ")([^\n]*)(?=")', re.M)
_PTX_FILE = re.compile(rb'(\n\s*\.file\s+\d+\s+")([^"\n]*)')
# The front end starts a diagnostic with "PATH(LINE)", and names other places as "line 7 of PATH".
_PATH_IN_A_MESSAGE = re.compile(rb"(^|\bline \d+ of )([^\n()]+?)(?=\(\d+\): |\)?[ \t]*$)", re.M)
# A path with other characters may be escaped differently in each of those places.
_PLAIN_PATH = re.compile(rb"[\w/.+@~=, <>-]*")
_NUMBER_SEPARATOR = rb"(,\s*|\n\s*\.b8\s+)"


class Location(NamedTuple):
    """Holds all that a step's outputs may say about the checkout."""

    id_parts: Sequence[bytes] = ()  # the hash of the source's path in the module id, and the end of a random id
    paths: Sequence[bytes] = ()  # the files that the text's line markers name, in order of appearance
    folder: bytes = b""  # the working directory, which cicc puts in front of a relative path

    def to_json(self) -> dict[str, Any]:
        return {
            "id_parts": list(map(os.fsdecode, self.id_parts)),
            "paths": list(map(os.fsdecode, self.paths)),
            "folder": os.fsdecode(self.folder),
        }

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> Location:
        id_parts, paths = (list(map(os.fsencode, fields[name])) for name in ("id_parts", "paths"))
        return cls(id_parts, paths, os.fsencode(fields["folder"]))

    @property
    def absolute_paths(self) -> list[bytes]:
        return [os.path.join(self.folder, path) for path in self.paths]

    @property
    def has_plain_paths(self) -> bool:
        """Tells whether each path can be found in the outputs, and told from the others."""
        is_plain = bool(_PLAIN_PATH.fullmatch(b"".join([self.folder, *self.paths])))
        return is_plain and len(set(self.absolute_paths)) == len(self.paths)


def _replace_numbers(content: bytes, old: bytes, new: bytes, number_format: bytes) -> bytes:
    """Replaces a string that is spelled as a list of character codes, and keeps the list's separators."""

    def respell(match: re.Match[bytes]) -> bytes:
        separators = (*match.groups(), b"")
        return b"".join(number_format % code + separator for code, separator in zip(new, separators, strict=True))

    numbers = [number_format % code for code in old]
    # Each source has its own pattern, and compiling it takes longer than this test.
    if not all(number in content for number in numbers):
        return content
    return re.sub(_NUMBER_SEPARATOR.join(numbers), respell, content)


def replace_id_parts(content: bytes, old_parts: Sequence[bytes], new_parts: Sequence[bytes]) -> bytes:
    """Replaces parts of a module id with others of the same length, in a text or in a cubin."""
    for old, new in zip(old_parts, new_parts, strict=True):
        if old != new:
            content = content.replace(old, new)
            # PTX spells names in decimal in its debug strings, and cudafe++ spells them in hex for the device linker.
            content = _replace_numbers(content, old, new, b"%d")
            content = _replace_numbers(content, old, new, b"0x%x")
    return content


def _replace_paths(pattern: re.Pattern[bytes], content: bytes, old: Sequence[bytes], new: Sequence[bytes]) -> bytes:
    if list(old) == list(new):
        return content
    new_path = dict(zip(old, new, strict=True))
    return pattern.sub(lambda match: match[1] + new_path.get(match[2], match[2]), content)


def relocate_messages(messages: bytes, old: Location, new: Location) -> bytes:
    messages = replace_id_parts(messages, old.id_parts, new.id_parts)
    return _replace_paths(_PATH_IN_A_MESSAGE, messages, old.paths, new.paths)


def relocate_file(content: bytes, old: Location, new: Location) -> bytes:
    """Rewrites PTX, a cubin, a module id or the C++ that a front end generated."""
    content = replace_id_parts(content, old.id_parts, new.id_parts)
    content = _replace_paths(_MARKER_PATH, content, old.paths, new.paths)
    return _replace_paths(_PTX_FILE, content, old.absolute_paths, new.absolute_paths)


def can_relocate(location: Location, text: PreprocessedText, messages: bytes, ptx: bytes = b"") -> bool:
    """Tells whether the messages and the PTX name the text's files only where `relocate_*` would find them."""
    if not text.can_move or text.has_multiline_string or not location.has_plain_paths:
        return False
    if not {path for _, path in _PTX_FILE.findall(ptx)} <= set(location.absolute_paths):
        return False
    known_paths = set(location.paths)
    other_words = _PATH_IN_A_MESSAGE.sub(lambda match: b"" if match[2] in known_paths else match[0], messages)
    return not any(path in other_words for path in known_paths)
