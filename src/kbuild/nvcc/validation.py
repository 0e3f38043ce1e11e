"""Detects an output that was cut short. On a full disk, ptxas and cicc write what fits and exit with 0."""

from __future__ import annotations

import struct

# Where the tables of segments and of sections start, and the size and the number of their entries.
_ELF_TABLES = struct.Struct("<32xQQ6xHHHH")
_FATBIN_HEADER = struct.Struct("<6xHQ")
_FATBIN_MAGIC = bytes.fromhex("50ed55ba")
# What each kind of text has near its end, or for PTX after its header.
_REQUIRED_TEXT = {
    ".ptx": b".address_size",
    ".stub.c": b"(__nv_cudaEntityRegisterCallback);",
    ".cudafe1.cpp": b"#undef _NV_ANON_NAMESPACE",
    ".fatbin.c": b"0x466243b1",
}


def _holds_its_elf_tables(content: bytes) -> bool:
    segments, sections, segment_size, segment_count, section_size, section_count = _ELF_TABLES.unpack_from(content)
    segments_end = segments + segment_size * segment_count
    sections_end = sections + section_size * max(section_count, 1)
    return bool(sections > 0 and max(segments_end, sections_end) <= len(content))


def is_complete(name: str, content: bytes) -> bool:
    """Tells whether a file that a compiler wrote is complete, judging by the file's own structure."""
    try:
        if content.startswith(b"\x7fELF\x02"):
            return _holds_its_elf_tables(content)
        if content.startswith(_FATBIN_MAGIC):
            header_size, body_size = _FATBIN_HEADER.unpack_from(content)
            return bool(header_size + body_size <= len(content))
    except struct.error:
        return False
    for suffix, required_text in _REQUIRED_TEXT.items():
        if name.endswith(suffix):
            return required_text in content and content.rstrip(b"\0").endswith(b"\n")
    return bool(content)
