"""Reads fatbins, the containers in which nvcc keeps one source's images. The fields were checked against cuobjdump."""

from __future__ import annotations

import struct
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

import lz4.block
import zstandard

from kbuild.audit import cubin, ptx
from kbuild.audit.model import DamagedError, Image
from kbuild.cuda.releases import Release
from kbuild.cuda.running import Code, ImageKind
from kbuild.cuda.targets import Target

MAGIC = (0xBA55ED50).to_bytes(4, "little")
LARGEST_IMAGE = 1 << 30
_HEADER = struct.Struct("<4sHHQ")
_ENTRY = struct.Struct("<H2xIQIIHHIIIQ8xQ")
# `--relocatable-ptx` keeps the PTX of each linked object, and `--concat` compresses several images as one.
_RELOCATABLE_PTX = 64
_CONCATENATED = 256
_KINDS = {1: ImageKind.PTX, 2: ImageKind.CUBIN, 8: ImageKind.LTO, _RELOCATABLE_PTX: ImageKind.PTX, 128: ImageKind.TILE}
_PAIR = struct.Struct("<II")
# The flags of an entry.
_LZ4 = 0x2000
_ZSTD = 0x8000
_ONE_CHIP = 0x100000
_FAMILY = 0x200000
# How many bytes to read at a time while skipping the zeros between two fatbins.
_SCAN_SIZE = 4096


class Span(NamedTuple):
    """Marks a range of offsets in a file, without its end."""

    start: int
    end: int


class _Entry(NamedTuple):
    """Holds the header of one image in a fatbin."""

    kind: int
    header_size: int  # for a part of a concatenated entry, this is the offset of its image
    padded_size: int
    compressed_size: int
    options_offset: int
    minor: int
    major: int
    arch: int
    name_offset: int
    name_size: int
    flags: int
    uncompressed_size: int


def _read(stream: BinaryIO, start: int, size: int, end: int) -> bytes:
    stream.seek(min(start, end))
    if start + size > end or len(content := stream.read(size)) != size:
        raise DamagedError("a fatbin is cut short")
    return content


def size_of(head: bytes) -> int | None:
    """Returns the size of the fatbin that starts with these bytes; None if they only look like one at first."""
    if len(head) < _HEADER.size + _ENTRY.size:
        return None
    _, version, header_size, body_size = _HEADER.unpack_from(head)
    first_entry = _Entry(*_ENTRY.unpack_from(head, _HEADER.size))
    if version != 1 or header_size != _HEADER.size:
        return None
    if first_entry.header_size < _ENTRY.size or first_entry.header_size + first_entry.padded_size > body_size:
        return None
    return int(header_size + body_size)


def bodies(stream: BinaryIO, within: Span) -> Iterator[Span]:
    """Finds the fatbins that lie one after another, with zeros between them, and yields each without its header."""
    position, end = within
    while position < end:
        head = _read(stream, position, min(_SCAN_SIZE, end - position), end)
        if not head.startswith(MAGIC):
            zero_count = len(head) - len(head.lstrip(b"\0"))
            if not zero_count:
                raise DamagedError("what should be a fatbin is none")
            position += zero_count
            continue
        _, version, header_size, body_size = _HEADER.unpack(_read(stream, position, _HEADER.size, end))
        if version != 1 or header_size < _HEADER.size:
            raise DamagedError(f"a fatbin is of the unknown version {version}")
        body = Span(position + header_size, position + header_size + body_size)
        if body.end > end:
            raise DamagedError("a fatbin is cut short")
        yield body
        position = body.end


def _decompress(entry: _Entry, payload: bytes) -> bytes:
    """Returns an entry's content, which is the payload itself if that is not compressed."""
    if not entry.flags & (_LZ4 | _ZSTD):
        return payload
    size = entry.uncompressed_size
    try:
        if entry.flags & _LZ4:
            content: bytes = lz4.block.decompress(payload[: entry.compressed_size], size)
        elif zstandard.frame_content_size(payload) in (size, -1):  # -1 if the frame does not say
            content = zstandard.ZstdDecompressor().decompress(payload[: entry.compressed_size], size)
        else:
            content = b""
    except (lz4.block.LZ4BlockError, zstandard.ZstdError):
        content = b""
    if not content or len(content) != size:
        raise DamagedError("a compressed image is corrupt")
    return content


def _target_of(entry: _Entry) -> Target:
    if entry.flags & _ONE_CHIP:
        return Target(entry.arch, "a")
    return Target(entry.arch, "f" if entry.flags & _FAMILY else "")


def _read_image(entry: _Entry, content: bytes, with_resources: bool) -> Image:
    """Reads one image, and checks that it is for the target that its entry names."""
    if entry.kind not in _KINDS:
        raise DamagedError(f"an image is of the unknown kind {entry.kind}")
    kind = _KINDS[entry.kind]
    target = _target_of(entry)
    if kind is ImageKind.LTO:
        return Image(Code(kind, target), 0, None)
    if kind is ImageKind.TILE:
        return Image(Code(kind, target, Release(*divmod(entry.major, 256))), 0, None)
    image = ptx.read(content) if kind is ImageKind.PTX else cubin.read(content, with_resources=with_resources)
    if image.code.target.number != target.number:
        raise DamagedError(f"an image for {image.code.target} is listed as for {target}")
    target = target._replace(suffix=target.suffix or image.code.target.suffix)
    return image._replace(code=image.code._replace(target=target))


def _parts(header: bytes) -> Iterator[_Entry]:
    """Yields the entries that a concatenated one lists after its own header. Each ends with its name and options."""
    try:
        part_count, _ = _PAIR.unpack_from(header, _ENTRY.size)
        position = _ENTRY.size + _PAIR.size
        for _ in range(part_count):
            part = _Entry(*_ENTRY.unpack_from(header, position))
            yield part
            last_byte = _ENTRY.size - 1
            if part.name_size:
                last_byte = part.name_offset + part.name_size
            if part.options_offset:
                text_offset, text_size = _PAIR.unpack_from(header, position + part.options_offset)
                last_byte = text_offset + text_size
            # The next entry starts at a multiple of 8.
            position += max(_ENTRY.size, last_byte // 8 * 8 + 8)
    except struct.error:
        raise DamagedError("a list of concatenated images is corrupt") from None


def _read_concatenated(header: bytes, content: bytes, stored_size: int, with_resources: bool) -> list[Image]:
    """Reads the images of a concatenated entry, and shares the stored bytes out among them by their sizes."""
    parts = list(_parts(header))
    if not 0 < sum(part.padded_size for part in parts) <= len(content):
        raise DamagedError("a list of concatenated images is corrupt")
    images = []
    for part in parts:
        start = part.header_size
        image = _read_image(part, content[start : start + part.padded_size], with_resources)
        code = image.code._replace(is_concatenated=True)
        images.append(image._replace(code=code, size=stored_size * part.padded_size // len(content)))
    return images


def read(stream: BinaryIO, body: Span, *, with_resources: bool) -> list[Image]:
    """Reads the images in a fatbin's body, or raises DamagedError."""
    images: list[Image] = []
    position = body.start
    while position < body.end:
        entry = _Entry(*_ENTRY.unpack(_read(stream, position, _ENTRY.size, body.end)))
        if entry.kind not in (*_KINDS, _CONCATENATED) or entry.header_size < _ENTRY.size:
            raise DamagedError(f"an image is of the unknown kind {entry.kind}")
        if max(entry.header_size, entry.padded_size, entry.uncompressed_size) > LARGEST_IMAGE:
            raise DamagedError("an image is larger than the limit of 1 GiB")
        stored_size = entry.header_size + entry.padded_size
        payload = _read(stream, position + entry.header_size, entry.padded_size, body.end)
        content = payload if _KINDS.get(entry.kind) is ImageKind.LTO else _decompress(entry, payload)
        if entry.kind == _CONCATENATED:
            header = _read(stream, position, entry.header_size, body.end)
            entry_images = _read_concatenated(header, content, stored_size, with_resources)
        else:
            entry_images = [_read_image(entry, content, with_resources)._replace(size=stored_size)]
        is_zstd = bool(entry.flags & _ZSTD)
        images += (image._replace(code=image.code._replace(is_zstd=is_zstd)) for image in entry_images)
        position += stored_size
    return images
