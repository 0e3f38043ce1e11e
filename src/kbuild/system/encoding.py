"""Turns the bytes of files into text and back.

Compilers take any bytes, so for sources and compilers' output each byte becomes one character, and an offset in the
text is an offset in the file. Text that people read, or saved from an editor, is decoded by its byte order mark.
"""

from __future__ import annotations

import codecs
import os

# A UTF-8 byte order mark, as `to_text` gives it.
BYTE_ORDER_MARK = "\xef\xbb\xbf"
# UTF-32 comes first, because its little-endian mark starts with UTF-16's.
_CODECS_BY_MARK = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}


def codec_of(content: bytes) -> tuple[bytes, str]:
    """Returns the content's byte order mark, which may be empty, and the name of its codec."""
    for mark, codec in _CODECS_BY_MARK.items():
        if content.startswith(mark):
            return mark, codec
    if content[:4].count(0) == 2:
        return b"", "utf-16-be" if content[0] == 0 else "utf-16-le"
    return b"", "utf-8"


def to_unicode(content: bytes, errors: str = "replace") -> str:
    """Returns the text as an editor would show it."""
    mark, codec = codec_of(content)
    return content[len(mark) :].decode(codec, errors)


def to_text(content: bytes) -> str:
    return content.decode("latin-1")


def to_bytes(text: str) -> bytes:
    return text.encode("latin-1")


def to_path(text: str) -> str:
    """Returns the file name that a piece of source text spells."""
    return os.fsdecode(to_bytes(text))
