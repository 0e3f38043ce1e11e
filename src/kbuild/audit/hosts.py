"""Where the host's libraries, programs and objects keep their fatbins."""

from __future__ import annotations

import re
import struct
from typing import BinaryIO, NamedTuple

from elftools.common.exceptions import ELFError
from elftools.construct import ConstructError
from elftools.elf.elffile import ELFFile

from kbuild.audit.fatbin import Span
from kbuild.audit.model import DamagedError

_RUNTIME = re.compile(r"libcudart(?:-\w+)?\.so\.(\d{1,3})\b")
_PE_SECTION = struct.Struct("<8sI4xII16x")


class Sections(NamedTuple):
    linked: list[Span]
    relocatable: list[Span]
    runtime: int | None = None  # the major version of the shared CUDA runtime that it needs


def of_elf(stream: BinaryIO) -> Sections:
    spans: dict[str, list[Span]] = {".nv_fatbin": [], "__nv_relfatbin": []}
    runtime = None
    try:
        elf = ELFFile(stream)
        if not elf.num_sections():
            raise DamagedError("its table of sections was stripped, so its device code cannot be found")
        for section in elf.iter_sections():
            if section.name in spans and section["sh_type"] != "SHT_NOBITS":
                spans[section.name].append(Span(section["sh_offset"], section["sh_offset"] + section["sh_size"]))
        for dynamic in elf.iter_sections("SHT_DYNAMIC") if any(spans.values()) else ():
            for tag in dynamic.iter_tags("DT_NEEDED"):  # type: ignore[attr-defined,unused-ignore]
                runtime = int(match[1]) if (match := _RUNTIME.match(tag.needed)) else runtime
    # pyelftools lets Python's own errors through.
    except (
        ELFError,
        ConstructError,
        ArithmeticError,
        AssertionError,
        AttributeError,
        LookupError,
        TypeError,
        ValueError,
        OSError,
        RecursionError,
    ):
        raise DamagedError("it is an ELF file that is cut short or corrupt") from None
    return Sections(spans[".nv_fatbin"], spans["__nv_relfatbin"], runtime)


def of_pe(stream: BinaryIO) -> Sections:
    """A Windows library, whose sections' names are cut to eight bytes."""
    try:
        stream.seek(0x3C)
        stream.seek(struct.unpack("<I", stream.read(4))[0])
        mark, count, skipped = struct.unpack("<4s2xH12xH2x", stream.read(24))
        stream.seek(skipped, 1)
        table = [_PE_SECTION.unpack(stream.read(_PE_SECTION.size)) for _ in range(count)]
    except struct.error:
        mark = b""
    if mark != b"PE\0\0":
        raise DamagedError("it is a Windows binary that is cut short or corrupt")
    spans = [(name, Span(start, start + min(size, stored))) for name, size, stored, start in table]
    return Sections(*([span for name, span in spans if name == wanted] for wanted in (b".nv_fatb", b"__nv_rel")))  # type: ignore[arg-type]
