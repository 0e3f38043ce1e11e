"""Finds where the host's libraries, programs and objects keep their device code, and which libraries they need."""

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
_UNWIND_SECTIONS = (".eh_frame", ".gcc_except_table")
# pyelftools lets Python's own errors through.
_ELF_ERRORS = (ELFError, ConstructError, ArithmeticError, AssertionError, AttributeError, LookupError, TypeError)
_ELF_ERRORS += (ValueError, OSError, RecursionError)  # type: ignore[assignment]
_COFF_HEADER = struct.Struct("<HH12xH2x")
_BIG_COFF_HEADER = struct.Struct("<6xH36xI8x")
_COFF_SECTION = struct.Struct("<8sI4xII12xI")
_COFF_X86 = 0x8664
_COFF_ARM = 0xAA64
_COFF_CODE = 0x20  # the flag of a section that holds the host's code
_BIG_COFF_CLASS = bytes.fromhex("c7a1bad1eebaa94baf20faf66aa4dcb8")


class HostBinary(NamedTuple):
    """Lists the sections of a host binary that can hold device code."""

    linked: list[Span]  # fatbins that the driver can load
    relocatable: list[Span]  # fatbins for a device link
    data: list[Span]  # where a program could keep images of its own
    needed_libraries: list[str]
    is_x86: bool

    @property
    def runtime(self) -> int | None:
        """Returns the major version of the shared CUDA runtime that the binary needs, if it needs one."""
        return next((int(match[1]) for match in map(_RUNTIME.match, self.needed_libraries) if match), None)


def _parse_elf(elf: ELFFile, size: int) -> HostBinary:
    host = HostBinary(linked=[], relocatable=[], data=[], needed_libraries=[], is_x86=elf["e_machine"] == "EM_X86_64")
    if not elf.num_sections():  # without a table of sections, an image could be anywhere
        host.data.append(Span(0, size))
    for section in elf.iter_sections("SHT_PROGBITS"):
        span = Span(section["sh_offset"], section["sh_offset"] + section["sh_size"])
        is_data = section["sh_flags"] & SH_FLAGS.SHF_ALLOC and not section["sh_flags"] & SH_FLAGS.SHF_EXECINSTR
        if section.name == ".nv_fatbin":
            host.linked.append(span)
        elif section.name == "__nv_relfatbin":
            host.relocatable.append(span)
        elif is_data and not section.name.startswith(_UNWIND_SECTIONS):
            host.data.append(span)
    for dynamic in elf.iter_segments("PT_DYNAMIC"):
        # A file of debug information has the segment, with nothing in it.
        if dynamic["p_filesz"]:
            tags = dynamic.iter_tags("DT_NEEDED")
            host.needed_libraries.extend(tag.needed for tag in tags)  # type: ignore[attr-defined,unused-ignore]
    return host


def read_elf(stream: BinaryIO, size: int) -> HostBinary:
    """Reads an ELF library, program or object, or raises DamagedError."""
    try:
        return _parse_elf(ELFFile(stream), size)
    except _ELF_ERRORS:
        raise DamagedError("it is an ELF file that is cut short or corrupt") from None


def is_windows_object(head: bytes) -> bool:
    return int.from_bytes(head[:2], "little") in (_COFF_X86, _COFF_ARM) or head[12:28] == _BIG_COFF_CLASS


def _coff_sections(stream: BinaryIO) -> tuple[int, list[tuple[bytes, int, int, int, int]]]:
    """Returns the machine and the table of sections, of a Windows library, program or object."""
    stream.seek(0)
    head = stream.read(64)
    stream.seek(0)
    if head.startswith(b"MZ"):
        stream.seek(struct.unpack_from("<I", head, 0x3C)[0])
        if stream.read(4) != b"PE\0\0":
            raise struct.error
    if head[12:28] == _BIG_COFF_CLASS:
        machine, count = _BIG_COFF_HEADER.unpack(stream.read(_BIG_COFF_HEADER.size))
    else:
        machine, count, optional_header_size = _COFF_HEADER.unpack(stream.read(_COFF_HEADER.size))
        stream.seek(optional_header_size, 1)
    return machine, [_COFF_SECTION.unpack(stream.read(_COFF_SECTION.size)) for _ in range(count)]


def read_windows(stream: BinaryIO) -> HostBinary:
    """Reads a Windows binary. Its sections' names are cut to eight bytes, and an object's long ones count as data."""
    try:
        machine, sections = _coff_sections(stream)
    except struct.error:
        raise DamagedError("it is a Windows binary that is cut short or corrupt") from None
    host = HostBinary(linked=[], relocatable=[], data=[], needed_libraries=[], is_x86=machine == _COFF_X86)
    for name, loaded_size, stored_size, start, flags in sections:
        size = min(loaded_size, stored_size) if loaded_size else stored_size
        span = Span(start, start + size)
        if name == b".nv_fatb":
            host.linked.append(span)
        elif name == b"__nv_rel":
            host.relocatable.append(span)
        elif start and not flags & _COFF_CODE:
            host.data.append(span)
    return host
