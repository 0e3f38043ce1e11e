"""Finds the fatbins, cubins and PTX that a program keeps as an array of bytes or as a string."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

from kbuild.audit import cubin, fatbin
from kbuild.audit.fatbin import Span
from kbuild.system.enums import Word

_BLOCK, _LOOKAHEAD = 1 << 22, 4096
_PTX_START = re.compile(rb"\.version[ \t]+\d{1,2}\.\d{1,2}\s+(?://[^\n]*\s+)*\.target[ \t]+sm_\d")
_NOT_TEXT = re.compile(rb"[\0-\x08]")


class Form(Word):
    FATBIN = "fatbin"
    CUBIN = "cubin"
    PTX = "ptx"


class Found(NamedTuple):
    form: Form
    span: Span


_MARKS = {fatbin.MAGIC: Form.FATBIN, b"\x7fELF\2": Form.CUBIN, b".version": Form.PTX}


def _marks_in(stream: BinaryIO, within: Span) -> Iterator[tuple[int, Form]]:
    for start in range(within.start, within.end, _BLOCK):
        stream.seek(start)
        block, found = stream.read(min(_BLOCK + _LOOKAHEAD, within.end - start)), []
        for mark, form in _MARKS.items():
            offset = block.find(mark)
            while 0 <= offset < _BLOCK:
                found.append((start + offset, form))
                offset = block.find(mark, offset + 1)
        yield from sorted(found)


def _end_of_text(stream: BinaryIO, start: int, end: int) -> int:
    stream.seek(position := start)
    while position < end and (block := stream.read(min(1 << 16, end - position))):
        if found := _NOT_TEXT.search(block):
            return position + found.start()
        position += len(block)
    return position


def _end_of(form: Form, stream: BinaryIO, start: int, end: int) -> int | None:
    """Returns where the image ends; None if the mark is there by chance."""
    stream.seek(start)
    head = stream.read(min(_LOOKAHEAD, end - start))
    if form is Form.PTX:
        return _end_of_text(stream, start, end) if _PTX_START.match(head) else None
    size = fatbin.size_of(head) if form is Form.FATBIN else cubin.size_of(head)
    return None if size is None else start + size


def find(stream: BinaryIO, within: Span) -> Iterator[Found]:
    searched_to = within.start
    for start, form in _marks_in(stream, within):
        if start >= searched_to and (end := _end_of(form, stream, start, within.end)) is not None:
            yield Found(form, Span(start, searched_to := end))
