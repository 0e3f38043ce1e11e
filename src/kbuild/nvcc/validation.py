"""Tells an output that was cut short. On a full disk, ptxas and cicc write what fits and exit with 0."""

from __future__ import annotations

import struct

# Where the tables of segments and of sections start, and the size and the number of their entries.
_ELF_TABLES = struct.Struct("<32xQQ6xHHHH")
_FATBIN_HEADER = struct.Struct("<6xHQ")
_FATBIN = bytes.fromhex("50ed55ba")
# What each kind of text has near its end, or for PTX after its header.
_LANDMARKS = {
    ".ptx": b".address_size",
    ".stub.c": b"(__nv_cudaEntityRegisterCallback);",
    ".cudafe1.cpp": b"#undef _NV_ANON_NAMESPACE",
    ".fatbin.c": b"0x466243b1",
}


def is_whole(name: str, content: bytes) -> bool:
    """Judges a file that a compiler wrote, by its own structure."""
    try:
        if content.startswith(b"\x7fELF\x02"):
            segments, sections, segment_size, segment_count, section_size, count = _ELF_TABLES.unpack_from(content)
            ends = (segments + segment_size * segment_count, sections + section_size * max(count, 1))
            return bool(sections > 0 and max(ends) <= len(content))
        if content.startswith(_FATBIN):
            return sum(_FATBIN_HEADER.unpack_from(content)) <= len(content)
    except struct.error:
        return False
    for suffix, landmark in _LANDMARKS.items():
        if name.endswith(suffix):
            return landmark in content and content.rstrip(b"\0").endswith(b"\n")
    return bool(content)
