"""Reads a JSON or TOML file in any common encoding, locates its values, and encodes edited text the same way."""

from __future__ import annotations

import bisect
import functools
import json
import re
from typing import Any

from kbuild.errors import ManifestError
from kbuild.project.manifest import spans
from kbuild.project.manifest.spans import Pointer, Span
from kbuild.system import files, privacy
from kbuild.system.encoding import codec_of

MAX_NESTING = 64

_JSON_STRING = r'"[^"\\\n]*(?:\\.[^"\\\n]*)*"?'
_JSON_COMMENT = re.compile(rf"{_JSON_STRING}|(//[^\r\n]*|/\*.*?(?:\*/|\Z))", re.S)
_JSON_LAST_COMMA = re.compile(rf"{_JSON_STRING}|(,)(?=\s*[\]}}])")


class Number(float):
    """Holds a float together with its spelling, because the release 12.10 is not 12.1."""

    text: str

    def __new__(cls, text: str) -> Number:
        number = super().__new__(cls, text)
        number.text = text
        return number


def _blank_if_captured(match: re.Match[str]) -> str:
    """Replaces a matched comment or comma with spaces, so offsets stay. A matched string is kept."""
    return re.sub(r"[^\n]", " ", match[0]) if match[1] else match[0]


def _is_deeper_than(value: Any, limit: int) -> bool:
    """Tells whether tables and lists are nested more than `limit` levels deep."""
    level = [value]
    for _ in range(limit):
        next_level = []
        for parent in level:
            for child in parent.values() if type(parent) is dict else parent:
                if type(child) in (dict, list):
                    next_level.append(child)
        if not next_level:
            return False
        level = next_level
    return True


class Document:
    """Holds a JSON or TOML file's bytes, text and parsed data. JSON may have comments and trailing commas."""

    def __init__(self, path: str, content: bytes) -> None:
        self.path = path
        self.content = content
        self.is_toml = path.lower().endswith(".toml")
        self._mark, self._codec = codec_of(content)
        self._errors = "surrogateescape" if self._codec == "utf-8" else "strict"
        try:
            self.text = content[len(self._mark) :].decode(self._codec, self._errors)
        except UnicodeError:
            raise ManifestError(f"{files.display_path(path)}: damaged {self._codec} text; save it as UTF-8") from None
        self._strict_text = self.text  # parsing blanks out JSON's comments and trailing commas here
        self._has_repeats = False

    @classmethod
    def read(cls, path: str) -> Document:
        try:
            return cls(path, privacy.read_project_file(path))
        except OSError as error:
            raise ManifestError(f"{files.display_path(path)}: cannot be read: {error.strerror}") from None

    def encode(self, text: str) -> bytes:
        """Encodes the text in this file's encoding, with its byte order mark."""
        return self._mark + text.encode(self._codec, self._errors)

    @functools.cached_property
    def data(self) -> Any:
        """Returns the parsed content, or raises ManifestError."""
        try:
            data = self._parse_toml() if self.is_toml else self._parse_json()
        except RecursionError:
            too_deep = True
        except ValueError as error:
            raise self.error_at(0, f"cannot be parsed: {error}") from None
        else:
            too_deep = isinstance(data, dict | list) and _is_deeper_than(data, MAX_NESTING)
        if too_deep:
            raise self.error_at(0, f"nested deeper than the limit of {MAX_NESTING} levels")
        return data

    def _make_object(self, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        """Builds a JSON object, and notes whether it repeats a key."""
        result = dict(pairs)
        self._has_repeats |= len(result) != len(pairs)
        return result

    def _parse_json(self) -> Any:
        decoder = json.JSONDecoder(object_pairs_hook=self._make_object, parse_float=Number)
        try:
            return decoder.decode(self.text)
        except json.JSONDecodeError:
            self._strict_text = _JSON_LAST_COMMA.sub(
                _blank_if_captured, _JSON_COMMENT.sub(_blank_if_captured, self.text)
            )
        try:
            return decoder.decode(self._strict_text)
        except json.JSONDecodeError as error:
            cause = error.msg.removesuffix(" at").removesuffix(" starting")
            raise self.error_at(error.pos, f"not valid JSON: {cause[:1].lower()}{cause[1:]}") from None

    def _parse_toml(self) -> Any:
        import tomli

        try:
            return tomli.loads(self.text, parse_float=Number)
        except tomli.TOMLDecodeError as error:
            where = f"{files.display_path(self.path)}:{error.lineno}:{error.colno}"
            # tomli quotes keys, and the file may not be the project's own.
            cause = re.sub(r" \(.*| '.{2,}", "", error.msg)
            raise ManifestError(f"{where}: not valid TOML: {cause[:1].lower()}{cause[1:]}") from None

    @functools.cached_property
    def _spans(self) -> spans.JsonSpans | spans.TomlSpans:
        return spans.TomlSpans(self.text) if self.is_toml else spans.JsonSpans(self._strict_text)

    def span(self, pointer: Pointer) -> Span:
        """Returns the span of the value or, if it is absent, of the nearest value that would contain it."""
        for length in range(len(pointer), 0, -1):
            if span := self._spans.find(pointer[:length]):
                return span
        return Span(0, 0)

    def has(self, pointer: Pointer) -> bool:
        return self._spans.find(pointer) is not None

    @property
    def newline(self) -> str:
        return "\r\n" if "\r\n" in self.text else "\n"

    @property
    def nonstandard_json(self) -> str:
        """Describes what Python's `json` module would reject in this JSON file, or returns "" if it would read it."""
        if self._codec != "utf-8":
            return f"{self._codec} text"
        if self._mark:
            return "a byte-order mark"
        # Reading `data` parses the file, which sets `_strict_text`.
        if self.data is not None and self._strict_text is not self.text:
            return "a comment or a trailing comma"
        return ""

    def repeated_keys(self) -> list[tuple[Pointer, Span]]:
        """Returns the repeated keys of a JSON file, where the later one silently wins. TOML has none."""
        return list(spans.JsonSpans(self._strict_text).repeats()) if self._has_repeats else []

    @functools.cached_property
    def _line_starts(self) -> list[int]:
        return [0, *(match.end() for match in re.finditer("\n", self.text))]

    def line_and_column(self, offset: int) -> tuple[int, int]:
        line = bisect.bisect_right(self._line_starts, offset)
        return line, offset - self._line_starts[line - 1] + 1

    def error_at(self, offset: int, message: str) -> ManifestError:
        """Returns an error that names the line and column of the offset."""
        line, column = self.line_and_column(offset)
        return ManifestError(f"{files.display_path(self.path)}:{line}:{column}: {message}")

    def error(self, pointer: Pointer, message: str) -> ManifestError:
        """Returns an error that names the line and column of the value."""
        return self.error_at(self.span(pointer).start, message)
