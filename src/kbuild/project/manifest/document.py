"""A JSON or TOML file as people save it: its data, where each value stands, and how to write it back."""

from __future__ import annotations

import bisect
import codecs
import functools
import json
import re
from typing import Any

from kbuild.errors import ManifestError
from kbuild.project.manifest import spans
from kbuild.project.manifest.spans import Pointer, Span
from kbuild.system import files, privacy

MAX_NESTING = 64

# UTF-32 first: its little-endian mark starts with UTF-16's.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32-le"),
    (codecs.BOM_UTF32_BE, "utf-32-be"),
    (codecs.BOM_UTF8, "utf-8"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
)
_JSON_STRING = r'"[^"\\\n]*(?:\\.[^"\\\n]*)*"?'
_JSON_COMMENT = re.compile(rf"{_JSON_STRING}|(//[^\r\n]*|/\*.*?(?:\*/|\Z))", re.S)
_JSON_LAST_COMMA = re.compile(rf"{_JSON_STRING}|(,)(?=\s*[\]}}])")


class Number(float):
    """A number that remembers its spelling, because the release 12.10 is not 12.1."""

    text: str

    def __new__(cls, text: str) -> Number:
        number = super().__new__(cls, text)
        number.text = text
        return number


def _encoding(content: bytes) -> tuple[bytes, str]:
    for mark, encoding in _MARKS:
        if content.startswith(mark):
            return mark, encoding
    if content[:4].count(0) == 2:
        return b"", "utf-16-be" if content[0] == 0 else "utf-16-le"
    return b"", "utf-8"


def _blanked(match: re.Match[str]) -> str:
    return re.sub(r"[^\n]", " ", match[0]) if match[1] else match[0]


def _deeper_than(value: Any, limit: int) -> bool:
    level = [value]
    for _ in range(limit):
        level = [
            child
            for parent in level
            for child in (parent.values() if type(parent) is dict else parent)
            if type(child) in (dict, list)
        ]
        if not level:
            return False
    return True


class Document:
    def __init__(self, path: str, content: bytes) -> None:
        self.path = path
        self.content = content
        self.is_toml = path.lower().endswith(".toml")
        self._mark, self._codec = _encoding(content)
        self._errors = "surrogateescape" if self._codec == "utf-8" else "strict"
        try:
            self.text = content[len(self._mark) :].decode(self._codec, self._errors)
        except UnicodeError:
            raise ManifestError(f"{files.shown(path)}: damaged {self._codec} text; save it as UTF-8") from None
        self._strict_text = self.text
        self._has_repeats = False

    @classmethod
    def read(cls, path: str) -> Document:
        try:
            return cls(path, privacy.read_own(path))
        except OSError as error:
            raise ManifestError(f"{files.shown(path)}: cannot be read: {error.strerror}") from None

    def encode(self, text: str) -> bytes:
        """`text` in this file's own encoding."""
        return self._mark + text.encode(self._codec, self._errors)

    @functools.cached_property
    def data(self) -> Any:
        try:
            data = self._parse_toml() if self.is_toml else self._parse_json()
        except RecursionError:
            too_deep = True
        except ValueError as error:
            raise self.error_at(0, f"cannot be parsed: {error}") from None
        else:
            too_deep = isinstance(data, dict | list) and _deeper_than(data, MAX_NESTING)
        if too_deep:
            raise self.error_at(0, f"nested deeper than the limit of {MAX_NESTING} levels")
        return data

    def _object(self, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        result = dict(pairs)
        self._has_repeats |= len(result) != len(pairs)
        return result

    def _parse_json(self) -> Any:
        decoder = json.JSONDecoder(object_pairs_hook=self._object, parse_float=Number)
        try:
            return decoder.decode(self.text)
        except json.JSONDecodeError:
            self._strict_text = _JSON_LAST_COMMA.sub(_blanked, _JSON_COMMENT.sub(_blanked, self.text))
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
            where = f"{files.shown(self.path)}:{error.lineno}:{error.colno}"
            # tomli quotes keys, and the file may not be the project's own.
            cause = re.sub(r" \(.*| '.{2,}", "", error.msg)
            raise ManifestError(f"{where}: not valid TOML: {cause[:1].lower()}{cause[1:]}") from None

    @functools.cached_property
    def _spans(self) -> spans.JsonSpans | spans.TomlSpans:
        return spans.TomlSpans(self.text) if self.is_toml else spans.JsonSpans(self._strict_text)

    def span(self, pointer: Pointer) -> Span:
        """Where the value stands or, if it is absent, the nearest value that would hold it."""
        found = (self._spans.find(pointer[:length]) for length in range(len(pointer), 0, -1))
        return next(filter(None, found), Span(0, 0))

    def has(self, pointer: Pointer) -> bool:
        return self._spans.find(pointer) is not None

    @property
    def newline(self) -> str:
        return "\r\n" if "\r\n" in self.text else "\n"

    @property
    def irregularity(self) -> str:
        """What about this JSON file Python's own `json` module would not read; empty if there is nothing."""
        if self._mark or self._codec != "utf-8":
            return "a byte-order mark" if self._codec == "utf-8" else f"{self._codec} text"
        return "a comment or a trailing comma" if self.data is not None and self._strict_text is not self.text else ""

    def repeated_keys(self) -> list[tuple[Pointer, Span]]:
        """JSON lets a later key silently win; TOML refuses."""
        return list(spans.JsonSpans(self._strict_text).repeats()) if self._has_repeats else []

    @functools.cached_property
    def _line_starts(self) -> list[int]:
        return [0, *(match.end() for match in re.finditer("\n", self.text))]

    def line_and_column(self, offset: int) -> tuple[int, int]:
        line = bisect.bisect_right(self._line_starts, offset)
        return line, offset - self._line_starts[line - 1] + 1

    def error_at(self, offset: int, message: str) -> ManifestError:
        line, column = self.line_and_column(offset)
        return ManifestError(f"{files.shown(self.path)}:{line}:{column}: {message}")

    def error(self, pointer: Pointer, message: str) -> ManifestError:
        return self.error_at(self.span(pointer).start, message)
