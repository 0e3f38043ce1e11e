"""Lists the members of a static library, in the GNU, BSD, Windows and thin formats."""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

from kbuild.audit.model import DamagedError

MAGIC = b"!<arch>\n"
THIN_MAGIC = b"!<thin>\n"
_HEADER_SIZE = 60
_LONG_NAMES = b"//"  # the member that holds GNU's table of long names
_BSD_NAME_PREFIX = b"#1/"  # followed by the length of a name that starts the member's data
_SYMBOL_INDEXES = (b"/", b"/SYM64/", b"/<ECSYMBOLS>/")
_DAMAGED = "it is an archive that is cut short or corrupt"


class Member(NamedTuple):
    """Says where a member's data lies in the archive."""

    name: str
    start: int | None  # None in a thin archive, whose members are files beside it
    size: int


def _number(digits: bytes) -> int:
    if not digits.strip().isdigit():
        raise DamagedError(_DAMAGED)
    return int(digits)


def _long_name(table: bytes, reference: bytes) -> bytes:
    """Looks up a reference such as `/123` in the table of long names."""
    offset = _number(reference[1:].partition(b":")[0])
    return table[offset : offset + 4096].replace(b"\0", b"\n").partition(b"\n")[0]


def members(stream: BinaryIO, end: int) -> Iterator[Member]:
    """Yields the members of an archive of `end` bytes, without its symbol indexes. Raises DamagedError."""
    is_thin = stream.read(len(MAGIC)) == THIN_MAGIC
    position = len(MAGIC)
    long_names = b""
    while position < end:
        stream.seek(position)
        header = stream.read(_HEADER_SIZE)
        name = header[:16].rstrip()
        start = position + _HEADER_SIZE
        size = _number(header[48:58])
        is_stored = not is_thin or name in (_LONG_NAMES, *_SYMBOL_INDEXES)
        position = start + size if is_stored else start
        if header[58:] != b"`\n" or position > end:
            raise DamagedError(_DAMAGED)
        position += position % 2
        if name == _LONG_NAMES:
            long_names = stream.read(size)
        elif name not in _SYMBOL_INDEXES:
            if name.startswith(_BSD_NAME_PREFIX):
                name = stream.read(min(_number(name[len(_BSD_NAME_PREFIX) :]), size))
                start += len(name)
                size -= len(name)
            elif name.startswith(b"/"):
                name = _long_name(long_names, name)
            name = name.partition(b"\0")[0].removesuffix(b"/")
            yield Member(os.fsdecode(name), start if is_stored else None, size)
