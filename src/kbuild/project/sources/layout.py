"""A source without its layout: comments, blank lines and indentation.

Two texts must come out equal only if a compiler sees the same in both, so whatever is odd is refused.
"""

from __future__ import annotations

import re

from kbuild.project.sources.text import SourceFile
from kbuild.system import encoding

_SPLICE = re.compile(rb"\\[ \t]*\n")
_RAW_STRING = rb'R"([^\s()\\"]{0,16})\(.*?\)\1"'
_PIECE = re.compile(
    rb"""//[^\n]*|/\*.*?\*/|%s|"(?:[^"\\\n]|\\.)*"|'(?<=\w')(?<!\W[LuU]')(?=\w)|'(?:[^'\\\n]|\\.)+'"""
    rb"""|(["'][^\n]*|/\*)""" % _RAW_STRING,
    re.S,
)
# A trigraph that continues a line, a header's name with a comment's mark in it, and control characters.
_ODD = (re.compile(rb"\?\?/"), re.compile(rb"include[^\n<]*<[^>\n]*/[/*]"), re.compile(rb"[\x00-\x04\r]"))
_IN_A_NUMBER = re.compile(rb"[^\w.']\.?\d[\w.']*\Z")
_BEFORE_A_RAW_STRING = re.compile(rb"""[^\w.$"'](?:u8|[uUL])?\Z""")
_KEPT_SPACE = bytes.maketrans(b" \t\n", b"\1\2\3")
_COMMENT = b"\4"
_BESIDE_A_BRACKET = re.compile(rb"(?<=[(\[{]) *\x04[ \x04]*| *\x04[ \x04]*(?=[)\]},;])")
_SUPPRESSION = b"kbuild:"
_ITS_LINE = re.compile(rb"__LINE__|__builtin_(?:LINE|COLUMN)|source_location")
_STATEMENT_END = re.compile(rb"[;{}]")
_IS_A_MESSAGE = re.compile(rb'"|__FILE__|__func__|\b[a-z]\w*_\w+ ?\( ?__LINE__ ?[,)]')
_IS_A_CONSTANT = re.compile(rb"static_assert|const(?:expr|eval)|##|#\s*(?:el)?if\b[^\n]*__LINE__|asm")
_WARNINGS_ARE_ERRORS = re.compile(rb"diagnostic[ \x01]error")
_NOT_LAYOUT = re.compile(r"[^\s\\]")


class _Odd(Exception):
    pass


def _protected(piece: re.Match[bytes]) -> bytes:
    text, before = piece[0], piece.string[max(piece.start() - 80, 0) : piece.start()]
    if (
        (piece[2] and b"/*" in text)
        or (text == b"'" and not _IN_A_NUMBER.search(before))
        or (text.startswith(b"R") and not _BEFORE_A_RAW_STRING.search(before))
    ):
        raise _Odd
    return _COMMENT if text.startswith(b"/") and _SUPPRESSION not in text else text.translate(_KEPT_SPACE)


def _bare(content: bytes) -> bytes:
    raw_strings = re.finditer(_RAW_STRING, content, re.S)
    if any(odd.search(content) for odd in _ODD) or any(_SPLICE.search(one[0]) for one in raw_strings):
        raise _Odd
    text = _PIECE.sub(_protected, _SPLICE.sub(b"", content))
    lines = (_BESIDE_A_BRACKET.sub(b"", line) if _COMMENT in line else line for line in text.split(b"\n"))
    return b"\n".join(filter(None, (b" ".join(line.replace(_COMMENT, b" ").split()) for line in lines)))


def bare(text: str) -> bytes | None:
    """Strips the text of its layout; None if the two cannot be told apart."""
    try:
        return _bare(encoding.to_bytes(text.removeprefix(encoding.BYTE_ORDER_MARK)).replace(b"\r\n", b"\n"))
    except _Odd:
        return None


def minds_layout(code: bytes) -> bool:
    """Could this bare text fail to build if lines moved, in any file? A line number in a message could not."""
    for use in _ITS_LINE.finditer(code):
        before = _STATEMENT_END.split(code[max(use.start() - 500, 0) : use.start()])[-1]
        statement = before + _STATEMENT_END.split(code[use.start() : use.end() + 500])[0]
        if _IS_A_CONSTANT.search(statement) or not _IS_A_MESSAGE.search(statement):
            return True
    return bool(_WARNINGS_ARE_ERRORS.search(code))


def _code_offsets(source: SourceFile) -> list[int]:
    blanked = _PIECE.sub(
        lambda piece: b" " * len(piece[0]) if piece[0].startswith(b"/") else piece[0], encoding.to_bytes(source.text)
    )
    return [found.start() for found in _NOT_LAYOUT.finditer(encoding.to_text(blanked))]


def anchor(source: SourceFile, line: int, column: int) -> int:
    """A place as the number of characters of code up to it, which no change of layout moves."""
    offset = sum(len(one) + 1 for one in source.text.split("\n", line)[: line - 1]) + column - 1
    return 1 + sum(one < offset for one in _code_offsets(source))


def place(source: SourceFile, anchored: int) -> tuple[int, int] | None:
    """Its line and column."""
    offsets = _code_offsets(source)
    return source.line_and_column(offsets[anchored - 1]) if 0 < anchored <= len(offsets) else None
