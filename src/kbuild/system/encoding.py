"""Turns the bytes of a source, or of a compiler's output, into text and back.

Compilers take any bytes, so each byte becomes one character. An offset in the text is then an offset in the file.
"""

from __future__ import annotations

import os

# A UTF-8 byte order mark, as `to_text` gives it.
BYTE_ORDER_MARK = "\xef\xbb\xbf"


def to_text(content: bytes) -> str:
    return content.decode("latin-1")


def to_bytes(text: str) -> bytes:
    return text.encode("latin-1")


def to_path(text: str) -> str:
    """Returns the file name that a piece of source text spells."""
    return os.fsdecode(to_bytes(text))
