"""Cleans a source file's text and finds its directives, once for all targets and flags.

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
# An unclosed string ends with its line. Searching on from each of its quotes would take quadratic time.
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
    """Holds one preprocessor line: its offsets, its keyword and the text after the keyword."""

    start: int
    end: int
    keyword: str
    rest: str


def words(text: str) -> set[str]:
    """Returns every run of identifier characters in the text, including those in strings."""
    return set(encoding.to_text(encoding.to_bytes(text).translate(_NOT_A_WORD)).split())


def _convert_raw_strings(text: str) -> str:
    """Replaces each raw string with an ordinary string, padded to the same length."""
    parts = []
    copied_to = position = 0
    while match := _RAW_STRING_OR_OTHER.search(text, position):
        position = match.end()
        if match[1] is not None:
            close = text.find(f'){match[1]}"', position)
            if close < 0:
                break
            left_padding = position - match.start() - 1
            right_padding = len(match[1]) + 1
            parts += [
                text[copied_to : match.start()],
                " " * left_padding,
                '"',
                text[position:close].translate(_HIDE_RAW),
            ]
            parts.append('"' + " " * right_padding)
            copied_to = position = close + right_padding + 1
    return "".join(parts) + text[copied_to:]


def _join_continued_lines(match: re.Match[str]) -> str:
    """Removes the line continuations from the match, and pads it to its old length."""
    return _SPLICE.sub("", match[0]).ljust(len(match[0]))


def _blank_comments(text: str) -> str:
    """Replaces each comment with spaces."""
    parts = []
    copied_to = position = 0
    while match := _COMMENT_START.search(text, position):
        start = match.start()
        line_start = max(text.rfind("\n", position, start) + 1, position)
        if '"' in text[line_start:start] or "'" in text[line_start:start]:
            # The slow way, only where the marker might be inside a literal.
            token = next(token for token in _LITERAL_OR_COMMENT.finditer(text, line_start) if token.end() > start)
            if token.start() != start:
                position = token.end()
                continue
        end = text.find("\n", start) if match[0] == "//" else text.find("*/", start + 2) + 2
        if end <= start + 1:
            end = len(text)
        parts += [text[copied_to:start], " " * (end - start)]
        copied_to = position = end
    return "".join(parts) + text[copied_to:]


def clean(text: str) -> str:
    """Joins continued lines, blanks comments and unclosed strings, and makes raw strings ordinary. Offsets stay."""
    if text.startswith(encoding.BYTE_ORDER_MARK):
        text = "   " + text[3:]
    if 'R"' in text:
        text = _convert_raw_strings(text)
    if _SPLICE.search(text):
        text = _SPLICED_LINES.sub(_join_continued_lines, text)
    text = _blank_comments(text)
    if '\\"' in text:
        text = _UNCLOSED.sub(lambda match: " " * len(match[0]) if match[1] == "" else match[0], text)
    return text


class SourceFile:
    """Holds a source file's text. It raises SourceError for content that a compiler could not read."""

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
        """Returns the text after `clean`."""
        return clean(self.text)

    @functools.cached_property
    def words(self) -> set[str]:
        return words(self.code)

    @functools.cached_property
    def directives(self) -> list[Directive]:
        """Returns the preprocessor lines, except `#pragma unroll`: there are many, and they change nothing."""
        code = self.code
        directives = []
        for match in _DIRECTIVE.finditer(code):
            start = match.start()
            if not code[code.rfind("\n", 0, start) + 1 : start].strip():
                directives.append(Directive(start, match.end(), match[1], match[2].strip()))
        return directives

    @functools.cached_property
    def next_branch(self) -> dict[int, int]:
        """Maps the index of each `#if`, `#elif` or `#else` to that of the directive that ends its branch."""
        branch_ends: dict[int, int] = {}
        open_branches: list[int] = []
        for index, directive in enumerate(self.directives):
            if directive.keyword in ("elif", "elifdef", "elifndef", "else", "endif"):
                if not open_branches:
                    raise self._error(directive, f"#{directive.keyword} has no #if")
                branch_ends[open_branches.pop()] = index
            if directive.keyword in ("if", "ifdef", "ifndef", "elif", "elifdef", "elifndef", "else"):
                open_branches.append(index)
        if open_branches:
            raise self._error(self.directives[open_branches[-1]], "this branch has no #endif")
        return branch_ends

    def _error(self, directive: Directive, message: str) -> SourceError:
        return SourceError(f"{files.display_path(self.path)}:{self.line_and_column(directive.start)[0]}: {message}")

    @functools.cached_property
    def _line_starts(self) -> list[int]:
        return [0, *(match.end() for match in _NEWLINE.finditer(self.text))]

    def line_and_column(self, offset: int) -> tuple[int, int]:
        """Returns the offset's line and column, from 1. Columns count UTF-8 characters, not bytes."""
        line = bisect.bisect_right(self._line_starts, offset)
        start = self._line_starts[line - 1]
        if self.text.isascii():
            return line, offset - start + 1
        return line, len(encoding.to_unicode(encoding.to_bytes(self.text[start:offset]))) + 1
