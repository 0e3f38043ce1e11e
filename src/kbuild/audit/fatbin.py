"""The container in which nvcc keeps one source's images. Its fields were checked against cuobjdump."""

from __future__ import annotations

import struct
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

import lz4.block
import zstandard

from kbuild.audit import cubin, ptx
from kbuild.audit.model import DamagedError, Image
from kbuild.cuda.releases import Release
from kbuild.cuda.running import Code, Kind
from kbuild.cuda.targets import Target

MAGIC = (0xBA55ED50).to_bytes(4, "little")
LARGEST_IMAGE = 1 << 30
_HEADER = struct.Struct("<4sHHQ")
_ENTRY = struct.Struct("<H2xIQIIHHIIIQ8xQ")
# `--relocatable-ptx` keeps the PTX of each linked object, and `--concat` compresses several images as one.
_RELOCATABLE_PTX, _CONCATENATED = 64, 256
_KINDS = {1: Kind.PTX, 2: Kind.CUBIN, 8: Kind.LTO, _RELOCATABLE_PTX: Kind.PTX, 128: Kind.TILE}
_PAIR = struct.Struct("<II")
_LZ4, _ZSTD, _ONE_CHIP, _FAMILY = 0x2000, 0x8000, 0x100000, 0x200000
_GAP = 4096


class Span(NamedTuple):
    start: int
    end: int


class _Entry(NamedTuple):
    kind: int
    header: int  # its size; for a part of a concatenated entry, the offset of its image
    padded: int
    packed: int
    options_at: int
    minor: int
    major: int
    arch: int
    name_at: int
    name_size: int
    flags: int
    unpacked: int


def _read(stream: BinaryIO, start: int, size: int, end: int) -> bytes:
    stream.seek(min(start, end))
    if start + size > end or len(content := stream.read(size)) != size:
        raise DamagedError("a fatbin is cut short")
    return content


def size_of(start: bytes) -> int | None:
    """Returns the size of the fatbin that starts with these bytes; None if they only look like one at first."""
    if len(start) < _HEADER.size + _ENTRY.size:
        return None
    _, version, header, size = _HEADER.unpack_from(start)
    first = _Entry(*_ENTRY.unpack_from(start, _HEADER.size))
    is_one = (
        version == 1 and header == _HEADER.size and first.header >= _ENTRY.size and first.header + first.padded <= size
    )
    return int(header + size) if is_one else None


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


def _image(entry: _Entry, content: bytes, with_resources: bool) -> Image:
    if entry.kind not in _KINDS:
        raise DamagedError(f"an image is of the unknown kind {entry.kind}")
    kind = _KINDS[entry.kind]
    target = Target(entry.arch, "a" if entry.flags & _ONE_CHIP else "f" if entry.flags & _FAMILY else "")
    if kind is Kind.LTO:
        return Image(Code(kind, target), 0, None)
    if kind is Kind.TILE:
        return Image(Code(kind, target, Release(*divmod(entry.major, 256))), 0, None)
    image = ptx.read(content) if kind is Kind.PTX else cubin.read(content, with_resources=with_resources)
    if image.code.target.number != target.number:
        raise DamagedError(f"an image for {image.code.target} is listed as for {target}")
    target = target._replace(suffix=target.suffix or image.code.target.suffix)
    return image._replace(code=image.code._replace(target=target))


def _parts(header: bytes) -> Iterator[_Entry]:
    """Yields the entries that a concatenated one lists after its own header. Each ends with its name and options."""
    try:
        position = _ENTRY.size + _PAIR.size
        for _ in range(_PAIR.unpack_from(header, _ENTRY.size)[0]):
            yield (part := _Entry(*_ENTRY.unpack_from(header, position)))
            end = _ENTRY.size - 1
            if part.name_size:
                end = part.name_at + part.name_size
            if part.options_at:
                end = sum(_PAIR.unpack_from(header, position + part.options_at))
            position += max(_ENTRY.size, end // 8 * 8 + 8)
    except struct.error:
        raise DamagedError("a list of concatenated images is corrupt") from None


def _concatenated(header: bytes, content: bytes, stored: int, with_resources: bool) -> list[Image]:
    """Reads the images, and shares the stored bytes out among them by their sizes."""
    images, parts = [], list(_parts(header))
    if not 0 < sum(part.padded for part in parts) <= len(content):
        raise DamagedError("a list of concatenated images is corrupt")
    for part in parts:
        image = _image(part, content[part.header : part.header + part.padded], with_resources)
        code = image.code._replace(is_concatenated=True)
        images.append(image._replace(code=code, size=stored * part.padded // len(content)))
    return images


def read(stream: BinaryIO, body: Span, *, with_resources: bool) -> list[Image]:
    found: list[Image] = []
    position = body.start
    while position < body.end:
        entry = _Entry(*_ENTRY.unpack(_read(stream, position, _ENTRY.size, body.end)))
        if entry.kind not in (*_KINDS, _CONCATENATED) or entry.header < _ENTRY.size:
            raise DamagedError(f"an image is of the unknown kind {entry.kind}")
        if max(entry.header, entry.padded, entry.unpacked) > LARGEST_IMAGE:
            raise DamagedError("an image is larger than the limit of 1 GiB")
        stored, payload = entry.header + entry.padded, _read(stream, position + entry.header, entry.padded, body.end)
        content = payload if _KINDS.get(entry.kind) is Kind.LTO else _unpacked(entry, payload)
        if entry.kind == _CONCATENATED:
            images = _concatenated(_read(stream, position, entry.header, body.end), content, stored, with_resources)
        else:
            images = [_image(entry, content, with_resources)._replace(size=stored)]
        found += (image._replace(code=image.code._replace(is_zstd=bool(entry.flags & _ZSTD))) for image in images)
        position += stored
    return found
