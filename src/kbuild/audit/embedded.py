"""Finds the fatbins, cubins and PTX that a program keeps as an array of bytes or as a string."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

from kbuild.audit import cubin, fatbin
from kbuild.audit.fatbin import Span
from kbuild.system.enums import StrEnum

_BLOCK_SIZE = 1 << 22
_LOOKAHEAD = 4096
_PTX_START = re.compile(rb"\.version[ \t]+\d{1,2}\.\d{1,2}\s+(?://[^\n]*\s+)*\.target[ \t]+sm_\d")
_NOT_TEXT = re.compile(rb"[\0-\x08]")


class Form(StrEnum):
    """Names the format of an embedded image."""

    FATBIN = "fatbin"
    CUBIN = "cubin"
    PTX = "ptx"


class EmbeddedImage(NamedTuple):
    """Says where in a file an image lies, and in which format."""

    form: Form
    span: Span


_SIGNATURES = {fatbin.MAGIC: Form.FATBIN, b"\x7fELF\2": Form.CUBIN, b".version": Form.PTX}


def _find_signatures(stream: BinaryIO, within: Span) -> Iterator[tuple[int, Form]]:
    """Yields, in order, each offset at which an image might start."""
    for start in range(within.start, within.end, _BLOCK_SIZE):
        stream.seek(start)
        block = stream.read(min(_BLOCK_SIZE + _LOOKAHEAD, within.end - start))
        matches = []
        for signature, form in _SIGNATURES.items():
            offset = block.find(signature)
            while 0 <= offset < _BLOCK_SIZE:
                matches.append((start + offset, form))
                offset = block.find(signature, offset + 1)
        yield from sorted(matches)


def _end_of_text(stream: BinaryIO, start: int, end: int) -> int:
    """Returns the offset of the first byte from `start` on that cannot be text."""
    stream.seek(start)
    position = start
    while position < end and (block := stream.read(min(1 << 16, end - position))):
        if match := _NOT_TEXT.search(block):
            return position + match.start()
        position += len(block)
    return position


def _end_of_image(form: Form, stream: BinaryIO, start: int, end: int) -> int | None:
    """Returns where the image ends, or None if its signature is there by chance."""
    stream.seek(start)
    head = stream.read(min(_LOOKAHEAD, end - start))
    if form is Form.PTX:
        return _end_of_text(stream, start, end) if _PTX_START.match(head) else None
    size = fatbin.size_of(head) if form is Form.FATBIN else cubin.size_of(head)
    return None if size is None else start + size


def find(stream: BinaryIO, within: Span) -> Iterator[EmbeddedImage]:
    """Yields the images in a span of the file, except for those that lie inside another."""
    previous_end = within.start
    for start, form in _find_signatures(stream, within):
        if start < previous_end:
            continue
        end = _end_of_image(form, stream, start, within.end)
        if end is not None:
            yield EmbeddedImage(form, Span(start, end))
            previous_end = end
