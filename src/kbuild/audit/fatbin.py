"""The container in which nvcc keeps one source's images. Its fields were checked against cuobjdump."""

from __future__ import annotations

import struct
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

import lz4.block
import zstandard

from kbuild.audit import images
from kbuild.audit.model import DamagedError, Image
from kbuild.cuda.running import Code, Kind
from kbuild.cuda.targets import Target

MAGIC = (0xBA55ED50).to_bytes(4, "little")
LARGEST_IMAGE = 1 << 30
_HEADER = struct.Struct("<4sHHQ")
_ENTRY = struct.Struct("<H2xIQI8xI8xQ8xQ")
_KINDS = {1: Kind.PTX, 2: Kind.CUBIN, 8: Kind.LTO}
_LZ4, _ZSTD, _ONE_CHIP, _FAMILY = 0x2000, 0x8000, 0x100000, 0x200000
_GAP = 4096


class Span(NamedTuple):
    start: int
    end: int


class _Entry(NamedTuple):
    kind: int
    header: int
    padded: int
    packed: int
    arch: int
    flags: int
    unpacked: int


def _read(stream: BinaryIO, start: int, size: int, end: int) -> bytes:
    stream.seek(min(start, end))
    if start + size > end or len(content := stream.read(size)) != size:
        raise DamagedError("a fatbin is cut short")
    return content


def bodies(stream: BinaryIO, within: Span) -> Iterator[Span]:
    """Finds the bodies of the fatbins that lie one after another, with zeros between them."""
    position, end = within
    while position < end:
        if not (start := _read(stream, position, min(_GAP, end - position), end)).startswith(MAGIC):
            if not (zeros := len(start) - len(start.lstrip(b"\0"))):
                raise DamagedError("what should be a fatbin is none")
            position += zeros
            continue
        _, version, header, size = _HEADER.unpack(_read(stream, position, _HEADER.size, end))
        if version != 1 or header < _HEADER.size:
            raise DamagedError(f"a fatbin is of the unknown version {version}")
        if position + header + size > end:
            raise DamagedError("a fatbin is cut short")
        yield Span(position + header, position := position + header + size)


def _unpacked(entry: _Entry, payload: bytes) -> bytes:
    if not entry.flags & (_LZ4 | _ZSTD):
        return payload
    try:
        if entry.flags & _LZ4:
            content: bytes = lz4.block.decompress(payload[: entry.packed], entry.unpacked)
        elif zstandard.frame_content_size(payload) in (entry.unpacked, -1):
            content = zstandard.ZstdDecompressor().decompress(payload[: entry.packed], entry.unpacked)
        else:
            content = b""
    except (lz4.block.LZ4BlockError, zstandard.ZstdError):
        content = b""
    if not content or len(content) != entry.unpacked:
        raise DamagedError("a compressed image is corrupt")
    return content


def read(stream: BinaryIO, body: Span, *, with_resources: bool) -> tuple[tuple[Image, ...], tuple[str, ...]]:
    """Its images, and its kernels' symbols: without resources, those of the first image that has any."""
    found, symbols, position = [], dict[str, None](), body.start
    while position < body.end:
        entry = _Entry(*_ENTRY.unpack(_read(stream, position, _ENTRY.size, body.end)))
        if entry.kind not in _KINDS or entry.header < _ENTRY.size:
            raise DamagedError(f"an image is of the unknown kind {entry.kind}")
        if max(entry.padded, entry.unpacked) > LARGEST_IMAGE:
            raise DamagedError("an image is larger than the limit of 1 GiB")
        payload, kind = _read(stream, position + entry.header, entry.padded, body.end), _KINDS[entry.kind]
        target = Target(entry.arch, "a" if entry.flags & _ONE_CHIP else "f" if entry.flags & _FAMILY else "")
        if kind is Kind.LTO:
            image, named = Image(Code(kind, target), 0), tuple[str, ...]()
        elif kind is Kind.PTX:
            image, named = images.of_ptx(_unpacked(entry, payload))
        else:
            content = _unpacked(entry, payload)
            image, named = images.of_cubin(content, with_symbols=not symbols, with_resources=with_resources)
        if image.code.target.number != target.number:
            raise DamagedError(f"an image for {image.code.target} is listed as for {target}")
        target = target._replace(suffix=target.suffix or image.code.target.suffix)
        code = image.code._replace(target=target, is_zstd=bool(entry.flags & _ZSTD))
        found.append(image._replace(code=code, size=entry.header + entry.padded))
        symbols |= dict.fromkeys(named)
        position += entry.header + entry.padded
    return tuple(found), tuple(symbols)
