"""Where the host's libraries, programs and objects keep their device code, and what else they need to load."""

from __future__ import annotations

import re
import struct
from typing import BinaryIO, NamedTuple

from elftools.common.exceptions import ELFError
from elftools.construct import ConstructError
from elftools.elf.constants import SH_FLAGS
from elftools.elf.elffile import ELFFile

from kbuild.audit.fatbin import Span
from kbuild.audit.model import DamagedError

_RUNTIME = re.compile(r"libcudart(?:-\w+)?\.so\.(\d{1,3})\b")
# Unwind tables are large, and no program keeps an image there.
_NOT_DATA = (".eh_frame", ".gcc_except_table")
# pyelftools lets Python's own errors through.
_ELF_ERRORS = (ELFError, ConstructError, ArithmeticError, AssertionError, AttributeError, LookupError, TypeError)
_ELF_ERRORS += (ValueError, OSError, RecursionError)  # type: ignore[assignment]
_COFF_HEADER, _BIG_COFF_HEADER = struct.Struct("<HH12xH2x"), struct.Struct("<6xH36xI8x")
_COFF_SECTION = struct.Struct("<8sI4xII12xI")
_COFF_X86, _COFF_ARM, _COFF_CODE = 0x8664, 0xAA64, 0x20
_BIG_COFF_CLASS = bytes.fromhex("c7a1bad1eebaa94baf20faf66aa4dcb8")


class Host(NamedTuple):
    linked: list[Span]
    relocatable: list[Span]
    data: list[Span]  # where a program could keep images of its own
    needed: list[str]
    is_x86: bool

    @property
    def runtime(self) -> int | None:
        """The major version of the shared CUDA runtime that it needs."""
        return next((int(match[1]) for match in map(_RUNTIME.match, self.needed) if match), None)


def _of_elf(elf: ELFFile, size: int) -> Host:
    host = Host([], [], [] if elf.num_sections() else [Span(0, size)], [], elf["e_machine"] == "EM_X86_64")
    for section in elf.iter_sections("SHT_PROGBITS"):
        span = Span(section["sh_offset"], section["sh_offset"] + section["sh_size"])
        is_data = section["sh_flags"] & (SH_FLAGS.SHF_ALLOC | SH_FLAGS.SHF_EXECINSTR) == SH_FLAGS.SHF_ALLOC
        if section.name == ".nv_fatbin":
            host.linked.append(span)
        elif section.name == "__nv_relfatbin":
            host.relocatable.append(span)
        elif is_data and not section.name.startswith(_NOT_DATA):
            host.data.append(span)
    for dynamic in elf.iter_segments("PT_DYNAMIC"):
        # A file of debug information has the segment, with nothing in it.
        if dynamic["p_filesz"]:
            host.needed.extend(tag.needed for tag in dynamic.iter_tags("DT_NEEDED"))  # type: ignore[attr-defined,unused-ignore]
    return host


def of_elf(stream: BinaryIO, size: int) -> Host:
    try:
        return _of_elf(ELFFile(stream), size)
    except _ELF_ERRORS:
        raise DamagedError("it is an ELF file that is cut short or corrupt") from None


def is_windows_object(start: bytes) -> bool:
    return int.from_bytes(start[:2], "little") in (_COFF_X86, _COFF_ARM) or start[12:28] == _BIG_COFF_CLASS


def _coff_sections(stream: BinaryIO) -> tuple[int, list[tuple[bytes, int, int, int, int]]]:
    """Returns the machine and the table of sections, of a Windows library, program or object."""
    stream.seek(0)
    start = stream.read(64)
    stream.seek(0)
    if start.startswith(b"MZ"):
        stream.seek(struct.unpack_from("<I", start, 0x3C)[0])
        if stream.read(4) != b"PE\0\0":
            raise struct.error
    if start[12:28] == _BIG_COFF_CLASS:
        machine, count = _BIG_COFF_HEADER.unpack(stream.read(_BIG_COFF_HEADER.size))
    else:
        machine, count, skipped = _COFF_HEADER.unpack(stream.read(_COFF_HEADER.size))
        stream.seek(skipped, 1)
    return machine, [_COFF_SECTION.unpack(stream.read(_COFF_SECTION.size)) for _ in range(count)]


def of_windows(stream: BinaryIO) -> Host:
    """Reads a Windows binary. Its sections' names are cut to eight bytes, and an object's long ones count as data."""
    try:
        machine, sections = _coff_sections(stream)
    except struct.error:
        raise DamagedError("it is a Windows binary that is cut short or corrupt") from None
    host = Host([], [], [], [], machine == _COFF_X86)
    for name, loaded, stored, start, flags in sections:
        span = Span(start, start + min(loaded or stored, stored))
        if name == b".nv_fatb":
            host.linked.append(span)
        elif name == b"__nv_rel":
            host.relocatable.append(span)
        elif start and not flags & _COFF_CODE:
            host.data.append(span)
    return host
