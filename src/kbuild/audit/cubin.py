"""A cubin's target and its kernels' resources.

A wheel's cubins have millions of sections and symbols, too many for pyelftools, so `struct` unpacks the tables.
"""

from __future__ import annotations

import re
import struct
from collections.abc import Iterator

from kbuild.audit.model import DamagedError, Kernel
from kbuild.cuda.releases import Release
from kbuild.cuda.targets import Target

_HEADER = struct.Struct("<4sBB2xB7xHHI16xQI6xHHH")
_SECTION = struct.Struct("<II16xQQI20x")
_SYMBOL = struct.Struct("<IBBH16x")
_EM_CUDA, _NO_BITS, _ESCAPE = 190, 8, 0xFFFF
_FUNCTION, _ENTRY = 2, 0x10
_OLD_ABI, _NEW_ABI = 7, 8
# The attributes of `.nv.info` and `.nv.compat`.
_SIZED = 4
_MAX_THREADS, _REQUIRED_THREADS, _STACK, _REGISTERS, _ANNOTATIONS, _FOR_ONE_CHIP = 0x05, 0x10, 0x12, 0x2F, 0x55, 0x09
_SPILL, _UNKNOWN = 1, 0xFFFFFFFF
_MARKS_SPILLS_FROM = Release(12, 6)
_NAMES_PER_BYTE = 4


def is_one(start: bytes) -> bool:
    return start.startswith(b"\x7fELF") and start[18:20] == _EM_CUDA.to_bytes(2, "little")


def _attributes(section: bytes) -> Iterator[tuple[int, bytes]]:
    position = 0
    while position + 4 <= len(section):
        form, attribute, size = struct.unpack_from("<BBH", section, position)
        start, position = (position + 4, position + 4 + size) if form == _SIZED else (position + 2, position + 4)
        yield attribute, section[start:position]


class Cubin:
    """Its methods raise DamagedError or struct.error."""

    def __init__(self, content: bytes) -> None:
        self._content = content
        # Names and sections can be made to overlap, so that reading them all would never end.
        self._allowance = _NAMES_PER_BYTE * len(content)
        _, bits, _, self._abi, _, _, self._version, start, self._flags, width, count, names = _HEADER.unpack_from(
            content
        )
        if not is_one(content) or bits != 2 or width != _SECTION.size or self._abi not in (_OLD_ABI, _NEW_ABI):
            raise DamagedError("a cubin is of an unknown kind")
        _, _, _, real_count, real_names = _SECTION.unpack(self._slice(start, width))
        self._table = self._slice(start, width * (count or real_count))
        _, _, offset, size, _ = _SECTION.unpack_from(self._table, width * (real_names if names == _ESCAPE else names))
        self._names = self._slice(offset, size)

    def _spend(self, size: int) -> None:
        self._allowance -= size
        if self._allowance < 0:
            raise DamagedError("a cubin's parts overlap")

    def _slice(self, offset: int, size: int) -> bytes:
        if offset + size > len(self._content):
            raise DamagedError("a cubin is cut short")
        self._spend(size)
        return self._content[offset : offset + size]

    def _string(self, strings: bytes, offset: int) -> str:
        if (end := strings.find(b"\0", offset)) < 0:
            raise DamagedError("a name in a cubin has no end")
        self._spend(end - offset)
        return strings[offset:end].decode(errors="replace")

    def _section(self, name: bytes) -> bytes:
        """One of those that describe the whole cubin. They come first, so the search is short."""
        if name + b"\0" in self._names:
            for at, kind, offset, size, _ in _SECTION.iter_unpack(self._table):
                if self._names.startswith(name + b"\0", at) and kind != _NO_BITS:
                    return self._slice(offset, size)
        return b""

    def identity(self) -> tuple[Target, Release]:
        """Its target, and the release that made it."""
        if self._abi == _OLD_ABI:
            return Target(self._flags & 0xFF, "a" if self._flags & 0x800 else ""), Release(*divmod(self._version, 10))
        tools = self._section(b".note.nv.tkinfo")
        if not (made := re.search(rb"release (\d{1,3})\.(\d{1,3})", tools)):
            raise DamagedError("a cubin does not say which toolkit made it")
        is_for_one = (
            self._flags & 8 or dict(_attributes(self._section(b".nv.compat"))).get(_FOR_ONE_CHIP, b"")[:1] == b"\1"
        )
        # Only the command line tells a family's target from the plain one. They run on the same GPUs.
        suffix = "a" if is_for_one else "f" if re.search(rb"-arch[ =]sm_\d+f", tools) else ""
        return Target(self._flags >> 8 & 0xFF, suffix), Release(int(made[1]), int(made[2]))

    def entries(self) -> dict[int, str]:
        """Its kernels' symbols, by their indices."""
        strings, symbols = self._section(b".strtab"), self._section(b".symtab")
        if not symbols:
            raise DamagedError("a cubin has no symbols")
        return {
            index: self._string(strings, name)
            for index, (name, kind, other, section) in enumerate(_SYMBOL.iter_unpack(symbols))
            if other & _ENTRY and kind & 0xF == _FUNCTION and section
        }

    def kernels(self, release: Release) -> Iterator[Kernel]:
        table = _SECTION.iter_unpack(self._table)
        places = {self._string(self._names, name): (offset, size) for name, _, offset, size, _ in table}
        of_function: dict[tuple[int, int], int] = {}
        for attribute, value in _attributes(self._section(b".nv.info")):
            if attribute in (_REGISTERS, _STACK):
                index, number = struct.unpack("<II", value)
                of_function[attribute, index] = number
        for index, symbol in self.entries().items():
            if f".text.{symbol}" not in places or (_REGISTERS, index) not in of_function:
                raise DamagedError("a kernel has no code, or no count of registers")
            spills, threads = 0, None
            for attribute, value in _attributes(self._slice(*places.get(f".nv.info.{symbol}", (0, 0)))):
                if attribute == _ANNOTATIONS:
                    spills += sum(kind == _SPILL for kind, _ in struct.iter_unpack("<II", value[: len(value) & ~7]))
                elif attribute in (_MAX_THREADS, _REQUIRED_THREADS):
                    x, y, z = struct.unpack("<III", value)
                    threads = x * y * z or None
            stack = of_function.get((_STACK, index), 0)
            yield Kernel(
                symbol,
                registers=of_function[_REGISTERS, index],
                stack=None if stack == _UNKNOWN else stack,
                shared=places.get(f".nv.shared.{symbol}", (0, 0))[1],
                code=places[f".text.{symbol}"][1],
                spills=spills if release >= _MARKS_SPILLS_FROM else None,
                threads=threads,
            )
