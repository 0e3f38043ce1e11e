"""One source file, scanned once whatever the target or flags.

Text is decoded as Latin-1 and only ever overwritten in place, so an offset is a byte offset in the file.
"""

from __future__ import annotations

import bisect
import functools
import re
from typing import NamedTuple

from kbuild.errors import SourceError
from kbuild.project.sources.memo import Memo
from kbuild.system import encoding, files

STRING = r'"[^"\\\n]*(?:\\.[^"\\\n]*)*"'
# The look-behind keeps digit separators (1'000'000) from opening a character literal.
CHARACTER = r"'(?<![0-9A-Fa-f]')(?:[^'\\\n]|\\.){1,10}'"

_NEWLINE = re.compile("\n")
_SPLICE = re.compile(r"\\[ \t]*\r?\n")
_SPLICED_LINES = re.compile(r"(?:\\[ \t]*\r?\n(?:[^\\\n]+|\\(?![ \t]*\r?\n))*)+")
# One that is never closed ends with its line. Searching on from each of its quotes would take quadratic time.
_OPEN_STRING = f"{STRING}?"
_UNCLOSED = re.compile(rf'{CHARACTER}|{STRING[:-1]}("?)')
_LITERAL_OR_COMMENT = re.compile(rf"{_OPEN_STRING}|{CHARACTER}|/[/*]")
_COMMENT_START = re.compile(r"/[/*]")
_RAW_STRING = r'R"(?<![A-KM-TV-Za-tv-z0-79_]R")([^\s()\\"]{0,16})\('
_RAW_STRING_OR_OTHER = re.compile(rf"{_RAW_STRING}|{_OPEN_STRING}|{CHARACTER}|//[^\n]*|/\*.*?(?:\*/|\Z)", re.S)
_DIRECTIVE = re.compile(r"#(?!pragma unroll)[ \t]*(\w*)([^\n]*)")
_NOT_A_WORD = bytes(byte if chr(byte).isalnum() or byte in b"_$" else 32 for byte in range(128)) + b" " * 128
# Stand-ins that let a raw string become an ordinary one of the same length.
_HIDE_RAW = str.maketrans('\n"\\', "\x0b\x01\x02")
SHOW_RAW = str.maketrans("\x0b\x01\x02", '\n"\\')


class Directive(NamedTuple):
    start: int
    end: int
    keyword: str
    rest: str


def words(text: str) -> set[str]:
    """Every run of identifier characters, strings included."""
    return set(encoding.to_text(encoding.to_bytes(text).translate(_NOT_A_WORD)).split())


def _plain_strings(text: str) -> str:
    parts, done, position = [], 0, 0
    while match := _RAW_STRING_OR_OTHER.search(text, position):
        position = match.end()
        if match[1] is not None:
            close = text.find(f'){match[1]}"', position)
            if close < 0:
                break
            lead, tail = position - match.start() - 1, len(match[1]) + 1
            parts += [text[done : match.start()], " " * lead, '"', text[position:close].translate(_HIDE_RAW)]
            parts.append('"' + " " * tail)
            done = position = close + tail + 1
    return "".join(parts) + text[done:]


def _joined(match: re.Match[str]) -> str:
    return _SPLICE.sub("", match[0]).ljust(len(match[0]))


def _without_comments(text: str) -> str:
    parts, done, position = [], 0, 0
    while match := _COMMENT_START.search(text, position):
        start = match.start()
        line = max(text.rfind("\n", position, start) + 1, position)
        if '"' in text[line:start] or "'" in text[line:start]:
            # The slow way, only where the marker might be inside a literal.
            token = next(token for token in _LITERAL_OR_COMMENT.finditer(text, line) if token.end() > start)
            if token.start() != start:
                position = token.end()
                continue
        end = text.find("\n", start) if match[0] == "//" else text.find("*/", start + 2) + 2
        if end <= start + 1:
            end = len(text)
        parts += [text[done:start], " " * (end - start)]
        done = position = end
    return "".join(parts) + text[done:]


def clean(text: str) -> str:
    """Join continued lines, blank comments and unclosed strings, make raw strings ordinary; the length stays."""
    if text.startswith(encoding.BYTE_ORDER_MARK):
        text = "   " + text[3:]
    if 'R"' in text:
        text = _plain_strings(text)
    if _SPLICE.search(text):
        text = _SPLICED_LINES.sub(_joined, text)
    text = _without_comments(text)
    if '\\"' in text:
        text = _UNCLOSED.sub(lambda found: " " * len(found[0]) if found[1] == "" else found[0], text)
    return text


class SourceFile:
    def __init__(self, path: str, content: bytes) -> None:
        if content[:2] in (b"\xff\xfe", b"\xfe\xff"):
            raise SourceError("it is UTF-16, which the compilers cannot read; save it as UTF-8")
        if content.count(b"\0", 0, 8192) > 8:
            raise SourceError("it is a binary file, not source text")
        self.path = path
        self.text = encoding.to_text(content)
        self.memo = Memo()

    @functools.cached_property
    def code(self) -> str:
        return clean(self.text)

    @functools.cached_property
    def words(self) -> set[str]:
        return words(self.code)

    @functools.cached_property
    def directives(self) -> list[Directive]:
        """The preprocessor lines, less `#pragma unroll`: there are many, and they change nothing."""
        code, found = self.code, []
        for match in _DIRECTIVE.finditer(code):
            start = match.start()
            if not code[code.rfind("\n", 0, start) + 1 : start].strip():
                found.append(Directive(start, match.end(), match[1], match[2].strip()))
        return found

    @functools.cached_property
    def next_branch(self) -> dict[int, int]:
        """The index of the directive that ends each branch, by that of its `#if`, `#elif` or `#else`."""
        result: dict[int, int] = {}
        opened: list[int] = []
        for index, directive in enumerate(self.directives):
            if directive.keyword in ("elif", "elifdef", "elifndef", "else", "endif"):
                if not opened:
                    raise self._error(directive, f"#{directive.keyword} has no #if")
                result[opened.pop()] = index
            if directive.keyword in ("if", "ifdef", "ifndef", "elif", "elifdef", "elifndef", "else"):
                opened.append(index)
        if opened:
            raise self._error(self.directives[opened[-1]], "this branch has no #endif")
        return result

    def _error(self, directive: Directive, message: str) -> SourceError:
        return SourceError(f"{files.shown(self.path)}:{self.line_and_column(directive.start)[0]}: {message}")

    @functools.cached_property
    def _line_starts(self) -> list[int]:
        return [0, *(match.end() for match in _NEWLINE.finditer(self.text))]

    def line_and_column(self, offset: int) -> tuple[int, int]:
        line = bisect.bisect_right(self._line_starts, offset)
        start = self._line_starts[line - 1]
        if self.text.isascii():
            return line, offset - start + 1
        return line, len(encoding.to_bytes(self.text[start:offset]).decode("utf-8-sig", "replace")) + 1
