"""Lists the members of a static library, in the GNU, BSD, Windows and thin formats."""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

from kbuild.audit.model import DamagedError

MAGIC, THIN_MAGIC = b"!<arch>\n", b"!<thin>\n"
_HEADER_SIZE = 60
_LONG_NAMES, _BSD_NAME = b"//", b"#1/"
_INDEXES = (b"/", b"/SYM64/", b"/<ECSYMBOLS>/")
_DAMAGED = "it is an archive that is cut short or corrupt"


class Member(NamedTuple):
    name: str
    start: int | None  # None in a thin archive, whose members are files beside it
    size: int


def _number(digits: bytes) -> int:
    if not digits.strip().isdigit():
        raise DamagedError(_DAMAGED)
    return int(digits)


def _long_name(table: bytes, reference: bytes) -> bytes:
    offset = _number(reference[1:].partition(b":")[0])
    return table[offset : offset + 4096].replace(b"\0", b"\n").partition(b"\n")[0]


def members(stream: BinaryIO, end: int) -> Iterator[Member]:
    is_thin = stream.read(len(MAGIC)) == THIN_MAGIC
    position, long_names = len(MAGIC), b""
    while position < end:
        stream.seek(position)
        header = stream.read(_HEADER_SIZE)
        name, start, size = header[:16].rstrip(), position + _HEADER_SIZE, _number(header[48:58])
        is_stored = not is_thin or name in (_LONG_NAMES, *_INDEXES)
        position = start + size if is_stored else start
        if header[58:] != b"`\n" or position > end:
            raise DamagedError(_DAMAGED)
        position += position % 2
        if name == _LONG_NAMES:
            long_names = stream.read(size)
        elif name not in _INDEXES:
            if name.startswith(_BSD_NAME):
                name = stream.read(min(_number(name[len(_BSD_NAME) :]), size))
                start, size = start + len(name), size - len(name)
            elif name.startswith(b"/"):
                name = _long_name(long_names, name)
            yield Member(os.fsdecode(name.partition(b"\0")[0].removesuffix(b"/")), start if is_stored else None, size)
