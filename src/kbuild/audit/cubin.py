"""A cubin's target and what its kernels do, and their resources.

A wheel's cubins have millions of sections and symbols, too many for pyelftools, so `struct` unpacks the tables.
"""

from __future__ import annotations

import functools
import re
import struct
import sys
from collections import defaultdict
from collections.abc import Iterator

from kbuild.audit import machine_code
from kbuild.audit.model import DEEPEST_CALL, REPORTING_FUNCTIONS, Body, DamagedError, Image, Kernel
from kbuild.cuda.releases import Release
from kbuild.cuda.running import Code, Kind
from kbuild.cuda.targets import Target

_HEADER = struct.Struct("<4sBB2xB7xHHI16xQI6xHHH")
_SECTION = struct.Struct("<II16xQQI20x")
_SYMBOL = struct.Struct("<IBBH16x")
_EM_CUDA, _NO_BITS, _UNDEFINED, _ESCAPE = 190, 8, 0, 0xFFFF
_FUNCTION, _ENTRY = 2, 0x10
_OLD_ABI, _NEW_ABI = 7, 8
# The attributes of `.nv.info` and `.nv.compat`.
_SIZED = 4
_MAX_THREADS, _REQUIRED_THREADS, _STACK, _REGISTERS, _ANNOTATIONS, _FOR_ONE_CHIP = 0x05, 0x10, 0x12, 0x2F, 0x55, 0x09
# The parts of `.nv.callgraph`.
_DIRECT_CALLS, _INDIRECT_CALLS = -1, -3
_TABLES = struct.Struct("<32xQQ6xHHHH2x")
_EXTERNS = 0x0F
_SPILL, _UNKNOWN = 1, 0xFFFFFFFF
_MARKS_SPILLS_FROM = Release(12, 6)
_NAMES_PER_BYTE = 4


def is_one(start: bytes) -> bool:
    return start.startswith(b"\x7fELF") and start[18:20] == _EM_CUDA.to_bytes(2, "little")


def size_of(start: bytes) -> int | None:
    """Returns the size of the cubin that starts with these bytes; None if none does. Its tables come last."""
    if not is_one(start) or len(start) < _TABLES.size:
        return None
    segments, sections, segment_size, segment_count, section_size, section_count = _TABLES.unpack_from(start)
    size: int = max(segments + segment_size * segment_count, sections + section_size * section_count)
    return size if section_count and section_size == _SECTION.size else None


def _attributes(section: bytes) -> Iterator[tuple[int, bytes]]:
    position = 0
    while position + 4 <= len(section):
        form, attribute, size = struct.unpack_from("<BBH", section, position)
        start, position = (position + 4, position + 4 + size) if form == _SIZED else (position + 2, position + 4)
        yield attribute, section[start:position]


class _Cubin:
    """Its methods raise DamagedError or struct.error."""

    def __init__(self, content: bytes) -> None:
        self._content = content
        self._bodies: dict[int, Body] = {}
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

    @functools.cached_property
    def _symbols(self) -> list[tuple[int, int, int, int]]:
        if not (symbols := self._section(b".symtab")):
            raise DamagedError("a cubin has no symbols")
        return list(_SYMBOL.iter_unpack(symbols))

    @functools.cached_property
    def _strings(self) -> bytes:
        return self._section(b".strtab")

    @functools.cached_property
    def _entries(self) -> dict[int, str]:
        """Its kernels' symbols, by their indices. The images of a module share the strings."""
        return {
            index: sys.intern(self._string(self._strings, name))
            for index, (name, kind, other, section) in enumerate(self._symbols)
            if other & _ENTRY and kind & 0xF == _FUNCTION and section
        }

    @functools.cached_property
    def _places(self) -> dict[str, tuple[int, int]]:
        """Each section's offset and size, by its name."""
        table = _SECTION.iter_unpack(self._table)
        return {self._string(self._names, name): (offset, size) for name, _, offset, size, _ in table}

    @functools.cached_property
    def _callees(self) -> dict[int, list[int | None]]:
        """The symbols that each function calls. None stands for a call through a pointer."""
        callees: dict[int, list[int | None]] = defaultdict(list)
        part = _DIRECT_CALLS
        for caller, callee in struct.iter_unpack("<ii", self._section(b".nv.callgraph")):
            if caller == 0:
                part = callee
            elif part in (_DIRECT_CALLS, _INDIRECT_CALLS):
                callees[caller].append(callee if part == _DIRECT_CALLS else None)
        return callees

    def _externs(self, index: int) -> list[int | None]:
        """Returns the undefined symbols that a function uses. The cubins of older releases have no call graph."""
        name = self._string(self._strings, self._symbols[index][0])
        attributes = dict(_attributes(self._slice(*self._places.get(f".nv.info.{name}", (0, 0)))))
        return [symbol for (symbol,) in struct.iter_unpack("<I", attributes.get(_EXTERNS, b""))]

    def _classified(self, index: int, target: Target, depth: int) -> Body:
        name, _, _, section = self._symbols[index]
        if section == _UNDEFINED:
            return Body.STUB if self._string(self._strings, name) in REPORTING_FUNCTIONS else Body.UNKNOWN
        if section == _ESCAPE:
            offset, size = self._places.get(f".text.{self._string(self._strings, name)}", (0, 0))
        else:
            _, _, offset, size, _ = _SECTION.unpack_from(self._table, section * _SECTION.size)
        if size > machine_code.LONGEST_STUB:
            return Body.REAL
        body, makes_calls = machine_code.classify(self._slice(offset, size), target.number)
        if not makes_calls:
            return body
        callees = self._callees.get(index) or self._externs(index) or [None]
        return Body.of_calls(Body.UNKNOWN if one is None else self._body(one, target, depth + 1) for one in callees)

    def _body(self, index: int, target: Target, depth: int = 0) -> Body:
        if index not in self._bodies:
            self._bodies[index] = Body.UNKNOWN  # which is what a recursive call gets
            if depth < DEEPEST_CALL:
                self._bodies[index] = self._classified(index, target, depth)
        return self._bodies[index]

    def bodies(self, target: Target) -> dict[str, Body]:
        return {symbol: self._body(index, target) for index, symbol in self._entries.items()}

    def kernels(self, release: Release) -> Iterator[Kernel]:
        places = self._places
        of_function: dict[tuple[int, int], int] = {}
        for attribute, value in _attributes(self._section(b".nv.info")):
            if attribute in (_REGISTERS, _STACK):
                index, number = struct.unpack("<II", value)
                of_function[attribute, index] = number
        for index, symbol in self._entries.items():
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


def read(content: bytes, *, with_resources: bool) -> Image:
    try:
        cubin = _Cubin(content)
        target, release = cubin.identity()
        kernels = tuple(cubin.kernels(release)) if with_resources else ()
        return Image(Code(Kind.CUBIN, target, release), len(content), cubin.bodies(target), kernels)
    except (struct.error, OverflowError, IndexError):
        raise DamagedError("a cubin is cut short or corrupt") from None
