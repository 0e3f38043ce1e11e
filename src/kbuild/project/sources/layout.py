"""Strips a source of its layout: comments, blank lines and indentation.

Two texts may come out equal only if a compiler sees the same in both, so any text with an unusual construct is refused.
"""

from __future__ import annotations

import bisect
import re

from kbuild.project.sources.text import SourceFile
from kbuild.system import encoding

_SPLICE = re.compile(rb"\\[ \t]*\n")
_RAW_STRING = rb'R"([^\s()\\"]{0,16})\(.*?\)\1"'
# Group 2 matches a literal or a comment that is never closed.
_COMMENT_OR_LITERAL = re.compile(
    rb"""//[^\n]*|/\*.*?\*/|%s|"(?:[^"\\\n]|\\.)*"|'(?<=\w')(?<!\W[LuU]')(?=\w)|'(?:[^'\\\n]|\\.)+'"""
    rb"""|(["'][^\n]*|/\*)""" % _RAW_STRING,
    re.S,
)
# A trigraph that continues a line, a header's name with a comment's mark in it, and control characters.
_UNUSUAL = (re.compile(rb"\?\?/"), re.compile(rb"include[^\n<]*<[^>\n]*/[/*]"), re.compile(rb"[\x00-\x04\r]"))
_IN_A_NUMBER = re.compile(rb"[^\w.']\.?\d[\w.']*\Z")
_BEFORE_A_RAW_STRING = re.compile(rb"""[^\w.$"'](?:u8|[uUL])?\Z""")
# Control characters stand in for the white space inside literals, which must survive, and for comments.
_PROTECT_SPACE = bytes.maketrans(b" \t\n", b"\1\2\3")
_COMMENT = b"\4"
_BESIDE_A_BRACKET = re.compile(rb"(?<=[(\[{]) *\x04[ \x04]*| *\x04[ \x04]*(?=[)\]},;])")
_SUPPRESSION = b"kbuild:"
_LINE_NUMBER_USE = re.compile(rb"__LINE__|__builtin_(?:LINE|COLUMN)|source_location")
_STATEMENT_END = re.compile(rb"[;{}]")
_IS_A_MESSAGE = re.compile(rb'"|__FILE__|__func__|\b[a-z]\w*_\w+ ?\( ?__LINE__ ?[,)]')
_IS_A_CONSTANT = re.compile(rb"static_assert|const(?:expr|eval)|##|#\s*(?:el)?if\b[^\n]*__LINE__|asm")
_WARNINGS_ARE_ERRORS = re.compile(rb"diagnostic[ \x01]error")
_NOT_LAYOUT = re.compile(r"[^\s\\]")


class _UnusualSyntaxError(Exception):
    """Signals that layout cannot safely be told from code in this text."""


def _mask(match: re.Match[bytes]) -> bytes:
    """Replaces a comment with a marker, and protects the white space in a literal or in a suppression comment."""
    text = match[0]
    before = match.string[max(match.start() - 80, 0) : match.start()]
    is_unclosed = match[2]
    if is_unclosed and b"/*" in text:
        raise _UnusualSyntaxError
    if text == b"'" and not _IN_A_NUMBER.search(before):
        raise _UnusualSyntaxError
    if text.startswith(b"R") and not _BEFORE_A_RAW_STRING.search(before):
        raise _UnusualSyntaxError
    if text.startswith(b"/") and _SUPPRESSION not in text:
        return _COMMENT
    return text.translate(_PROTECT_SPACE)


def _strip_layout(content: bytes) -> bytes:
    if any(pattern.search(content) for pattern in _UNUSUAL):
        raise _UnusualSyntaxError
    if any(_SPLICE.search(raw_string[0]) for raw_string in re.finditer(_RAW_STRING, content, re.S)):
        raise _UnusualSyntaxError
    text = _COMMENT_OR_LITERAL.sub(_mask, _SPLICE.sub(b"", content))
    lines = []
    for line in text.split(b"\n"):
        if _COMMENT in line:
            line = _BESIDE_A_BRACKET.sub(b"", line).replace(_COMMENT, b" ")
        if words := line.split():
            lines.append(b" ".join(words))
    return b"\n".join(lines)


def without_layout(text: str) -> bytes | None:
    """Returns the text without its layout, or None if layout cannot safely be told from code."""
    try:
        return _strip_layout(encoding.to_bytes(text.removeprefix(encoding.BYTE_ORDER_MARK)).replace(b"\r\n", b"\n"))
    except _UnusualSyntaxError:
        return None


def minds_layout(code: bytes) -> bool:
    """Tells whether this result of `without_layout` could fail to build if lines moved, here or in another file.

    A line number that only goes into a message does not count.
    """
    for use in _LINE_NUMBER_USE.finditer(code):
        before = _STATEMENT_END.split(code[max(use.start() - 500, 0) : use.start()])[-1]
        statement = before + _STATEMENT_END.split(code[use.start() : use.end() + 500])[0]
        if _IS_A_CONSTANT.search(statement) or not _IS_A_MESSAGE.search(statement):
            return True
    return bool(_WARNINGS_ARE_ERRORS.search(code))


def _blank_if_comment(match: re.Match[bytes]) -> bytes:
    return b" " * len(match[0]) if match[0].startswith(b"/") else match[0]


def _code_offsets(source: SourceFile) -> list[int]:
    """Returns the offset of each character that is not layout."""
    code = _COMMENT_OR_LITERAL.sub(_blank_if_comment, encoding.to_bytes(source.text))
    return [match.start() for match in _NOT_LAYOUT.finditer(encoding.to_text(code))]


def anchor(source: SourceFile, line: int, column: int) -> int:
    """Returns a place's anchor: its position among the characters of code, from 1. No change of layout alters it."""
    earlier_lines = source.text.split("\n", line)[: line - 1]
    offset = sum(len(text) + 1 for text in earlier_lines) + column - 1
    return 1 + bisect.bisect_left(_code_offsets(source), offset)


def locate_anchor(source: SourceFile, anchored: int) -> tuple[int, int] | None:
    """Returns the line and column of an anchor, or None if the source has too little code."""
    offsets = _code_offsets(source)
    return source.line_and_column(offsets[anchored - 1]) if 0 < anchored <= len(offsets) else None
