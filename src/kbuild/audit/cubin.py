"""Reads a cubin: its target, which of its kernels are stubs, and their resources.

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
from kbuild.audit.model import MAX_CALL_DEPTH, REPORTING_FUNCTIONS, Body, DamagedError, Image, Kernel
from kbuild.cuda.releases import Release
from kbuild.cuda.running import Code, ImageKind
from kbuild.cuda.targets import Target

# Of the ELF header: the class, EI_ABIVERSION, e_version, e_shoff, e_flags, e_shentsize, e_shnum and e_shstrndx.
_HEADER = struct.Struct("<4xB3xB11xI16xQI6xHHH")
# Of the same: e_phoff, e_shoff, e_phentsize, e_phnum, e_shentsize and e_shnum.
_HEADER_TABLES = struct.Struct("<32xQQ6xHHHH2x")
_SECTION = struct.Struct("<II16xQQI20x")  # name, type, offset, size and link
_SYMBOL = struct.Struct("<IBBH16x")  # name, info, other and section
# These are named as in ELF's headers.
_ELFCLASS64 = 2
_EM_CUDA = 190
_SHT_NOBITS = 8
_SHN_UNDEF = 0
_SHN_XINDEX = 0xFFFF
_STT_FUNC = 2
_STO_CUDA_ENTRY = 0x10

_OLD_ABI = 7
_NEW_ABI = 8
# The bit of e_flags that marks an `a` target, in each ABI.
_OLD_ONE_CHIP_FLAG = 0x800
_NEW_ONE_CHIP_FLAG = 8
# An attribute in this format has a value of any size. Others have two bytes.
_SIZED_FORMAT = 4
# The attributes of `.nv.info`.
_MAX_THREADS = 0x05
_EXTERNS = 0x0F
_REQUIRED_THREADS = 0x10
_STACK = 0x12
_REGISTERS = 0x2F
_ANNOTATIONS = 0x55
# The attribute of `.nv.compat` that marks an `a` target.
_FOR_ONE_CHIP = 0x09
# The parts of `.nv.callgraph`.
_DIRECT_CALLS = -1
_INDIRECT_CALLS = -3

_SPILL_ANNOTATION = 1
_UNKNOWN_STACK = 0xFFFFFFFF
_FIRST_TO_MARK_SPILLS = Release(12, 6)
# Reading a cubin may copy this many times its size.
_READ_LIMIT_FACTOR = 4


def is_cubin(head: bytes) -> bool:
    return head.startswith(b"\x7fELF") and head[18:20] == _EM_CUDA.to_bytes(2, "little")


def size_of(head: bytes) -> int | None:
    """Returns the size of the cubin that starts with these bytes; None if none does. Its tables come last."""
    if not is_cubin(head) or len(head) < _HEADER_TABLES.size:
        return None
    fields = _HEADER_TABLES.unpack_from(head)
    segments_start, sections_start, segment_size, segment_count, section_size, section_count = fields
    size: int = max(segments_start + segment_size * segment_count, sections_start + section_size * section_count)
    return size if section_count and section_size == _SECTION.size else None


def _attributes(section: bytes) -> Iterator[tuple[int, bytes]]:
    """Yields the number and the value of each attribute in a section such as `.nv.info`."""
    position = 0
    while position + 4 <= len(section):
        value_format, attribute, size = struct.unpack_from("<BBH", section, position)
        if value_format == _SIZED_FORMAT:
            start = position + 4
            position = start + size
        else:
            start = position + 2
            position += 4
        yield attribute, section[start:position]


class _Cubin:
    """Parses one cubin, as far as it is asked to. Its methods raise DamagedError or struct.error."""

    def __init__(self, content: bytes) -> None:
        self._content = content
        self._bodies: dict[int, Body] = {}
        # Names and sections can be made to overlap, so that reading them all would never end.
        self._bytes_left = _READ_LIMIT_FACTOR * len(content)
        fields = _HEADER.unpack_from(content)
        elf_class, self._abi, self._version, table_start, self._flags, entry_size, section_count, names_index = fields
        is_elf64 = elf_class == _ELFCLASS64 and entry_size == _SECTION.size
        if not is_cubin(content) or not is_elf64 or self._abi not in (_OLD_ABI, _NEW_ABI):
            raise DamagedError("a cubin is of an unknown kind")
        # Where the header's fields are too small, the first section's entry has the real values.
        _, _, _, extended_count, extended_names_index = _SECTION.unpack(self._slice(table_start, entry_size))
        self._section_table = self._slice(table_start, entry_size * (section_count or extended_count))
        if names_index == _SHN_XINDEX:
            names_index = extended_names_index
        _, _, offset, size, _ = _SECTION.unpack_from(self._section_table, entry_size * names_index)
        self._section_names = self._slice(offset, size)

    def _count_read(self, size: int) -> None:
        self._bytes_left -= size
        if self._bytes_left < 0:
            raise DamagedError("a cubin's parts overlap")

    def _slice(self, offset: int, size: int) -> bytes:
        if offset + size > len(self._content):
            raise DamagedError("a cubin is cut short")
        self._count_read(size)
        return self._content[offset : offset + size]

    def _string(self, strings: bytes, offset: int) -> str:
        if (end := strings.find(b"\0", offset)) < 0:
            raise DamagedError("a name in a cubin has no end")
        self._count_read(end - offset)
        return strings[offset:end].decode(errors="replace")

    def _global_section(self, name: bytes) -> bytes:
        """Returns a section that describes the whole cubin, or b"". Those come first, so the search is short."""
        if name + b"\0" in self._section_names:
            for name_offset, section_type, offset, size, _ in _SECTION.iter_unpack(self._section_table):
                if self._section_names.startswith(name + b"\0", name_offset) and section_type != _SHT_NOBITS:
                    return self._slice(offset, size)
        return b""

    def _target_suffix(self, tool_notes: bytes) -> str:
        """Returns "a", "f" or "" for a cubin of the new ABI."""
        if self._flags & _NEW_ONE_CHIP_FLAG:
            return "a"
        compatibility = dict(_attributes(self._global_section(b".nv.compat")))
        if compatibility.get(_FOR_ONE_CHIP, b"").startswith(b"\1"):
            return "a"
        # Only the command line tells a family's target from the plain one. They run on the same GPUs.
        return "f" if re.search(rb"-arch[ =]sm_\d+f", tool_notes) else ""

    def target_and_release(self) -> tuple[Target, Release]:
        """Returns the cubin's target, and the release that made it."""
        if self._abi == _OLD_ABI:
            suffix = "a" if self._flags & _OLD_ONE_CHIP_FLAG else ""
            return Target(self._flags & 0xFF, suffix), Release(*divmod(self._version, 10))
        tool_notes = self._global_section(b".note.nv.tkinfo")
        release = re.search(rb"release (\d{1,3})\.(\d{1,3})", tool_notes)
        if not release:
            raise DamagedError("a cubin does not say which toolkit made it")
        target = Target((self._flags >> 8) & 0xFF, self._target_suffix(tool_notes))
        return target, Release(int(release[1]), int(release[2]))

    @functools.cached_property
    def _symbols(self) -> list[tuple[int, int, int, int]]:
        if not (symbols := self._global_section(b".symtab")):
            raise DamagedError("a cubin has no symbols")
        return list(_SYMBOL.iter_unpack(symbols))

    @functools.cached_property
    def _symbol_names(self) -> bytes:
        return self._global_section(b".strtab")

    @functools.cached_property
    def _kernel_symbols(self) -> dict[int, str]:
        """Maps each kernel's index in the symbol table to its name. Interning lets a module's images share names."""
        return {
            index: sys.intern(self._string(self._symbol_names, name_offset))
            for index, (name_offset, st_info, st_other, section) in enumerate(self._symbols)
            if st_other & _STO_CUDA_ENTRY and (st_info & 0xF) == _STT_FUNC and section != _SHN_UNDEF
        }

    @functools.cached_property
    def _section_ranges(self) -> dict[str, tuple[int, int]]:
        """Maps each section's name to its offset and size."""
        return {
            self._string(self._section_names, name_offset): (offset, size)
            for name_offset, _, offset, size, _ in _SECTION.iter_unpack(self._section_table)
        }

    @functools.cached_property
    def _callees(self) -> dict[int, list[int | None]]:
        """Maps each function to the symbols that it calls. None stands for a call through a pointer."""
        callees: dict[int, list[int | None]] = defaultdict(list)
        part = _DIRECT_CALLS
        for caller, callee in struct.iter_unpack("<ii", self._global_section(b".nv.callgraph")):
            if caller == 0:  # this pair starts another part
                part = callee
            elif part == _DIRECT_CALLS:
                callees[caller].append(callee)
            elif part == _INDIRECT_CALLS:
                callees[caller].append(None)
        return callees

    def _function_attributes(self, name: str) -> Iterator[tuple[int, bytes]]:
        return _attributes(self._slice(*self._section_ranges.get(f".nv.info.{name}", (0, 0))))

    def _externs(self, index: int) -> list[int | None]:
        """Returns the undefined symbols that a function uses. The cubins of older releases have no call graph."""
        name = self._string(self._symbol_names, self._symbols[index][0])
        attributes = dict(self._function_attributes(name))
        return [symbol for (symbol,) in struct.iter_unpack("<I", attributes.get(_EXTERNS, b""))]

    def _classify(self, index: int, target: Target, depth: int) -> Body:
        """Tells whether a function is a stub, from its own code and from the functions that it calls."""
        name_offset, _, _, section = self._symbols[index]
        if section == _SHN_UNDEF:
            return Body.STUB if self._string(self._symbol_names, name_offset) in REPORTING_FUNCTIONS else Body.UNKNOWN
        if section == _SHN_XINDEX:  # the index did not fit in the symbol, so find the section by its name
            offset, size = self._section_ranges.get(f".text.{self._string(self._symbol_names, name_offset)}", (0, 0))
        else:
            _, _, offset, size, _ = _SECTION.unpack_from(self._section_table, section * _SECTION.size)
        if size > machine_code.LONGEST_STUB:
            return Body.REAL
        body, makes_calls = machine_code.classify(self._slice(offset, size), target.number)
        if not makes_calls:
            return body
        callees = self._callees.get(index) or self._externs(index)
        if not callees:
            return Body.UNKNOWN
        return Body.from_callees(
            Body.UNKNOWN if callee is None else self._body(callee, target, depth + 1) for callee in callees
        )

    def _body(self, index: int, target: Target, depth: int = 0) -> Body:
        """Classifies a function once, and remembers the result."""
        if index not in self._bodies:
            self._bodies[index] = Body.UNKNOWN  # a recursive call gets this
            if depth < MAX_CALL_DEPTH:
                self._bodies[index] = self._classify(index, target, depth)
        return self._bodies[index]

    def bodies(self, target: Target) -> dict[str, Body]:
        """Classifies each kernel, by its symbol."""
        return {symbol: self._body(index, target) for index, symbol in self._kernel_symbols.items()}

    def _spills_and_threads(self, symbol: str) -> tuple[int, int | None]:
        """Returns how many of a kernel's instructions spill or refill, and its launch bound if it has one."""
        spills = 0
        threads = None
        for attribute, value in self._function_attributes(symbol):
            if attribute == _ANNOTATIONS:
                annotations = struct.iter_unpack("<II", value[: len(value) // 8 * 8])
                spills += sum(kind == _SPILL_ANNOTATION for kind, _ in annotations)
            elif attribute in (_MAX_THREADS, _REQUIRED_THREADS):
                x, y, z = struct.unpack("<III", value)
                threads = x * y * z or None
        return spills, threads

    def kernels(self, release: Release) -> Iterator[Kernel]:
        """Yields each kernel with its resources."""
        section_ranges = self._section_ranges
        registers: dict[int, int] = {}  # by the index of the function's symbol
        stack_sizes: dict[int, int] = {}
        for attribute, value in _attributes(self._global_section(b".nv.info")):
            if attribute == _REGISTERS:
                index, count = struct.unpack("<II", value)
                registers[index] = count
            elif attribute == _STACK:
                index, size = struct.unpack("<II", value)
                stack_sizes[index] = size
        for index, symbol in self._kernel_symbols.items():
            if f".text.{symbol}" not in section_ranges or index not in registers:
                raise DamagedError("a kernel has no code, or no count of registers")
            spills, threads = self._spills_and_threads(symbol)
            stack = stack_sizes.get(index, 0)
            yield Kernel(
                symbol,
                registers=registers[index],
                stack=None if stack == _UNKNOWN_STACK else stack,
                shared=section_ranges.get(f".nv.shared.{symbol}", (0, 0))[1],
                code=section_ranges[f".text.{symbol}"][1],
                spills=spills if release >= _FIRST_TO_MARK_SPILLS else None,
                threads=threads,
            )


def read(content: bytes, *, with_resources: bool) -> Image:
    """Reads a cubin, or raises DamagedError."""
    try:
        cubin = _Cubin(content)
        target, release = cubin.target_and_release()
        kernels = tuple(cubin.kernels(release)) if with_resources else ()
        return Image(Code(ImageKind.CUBIN, target, release), len(content), cubin.bodies(target), kernels)
    except (struct.error, OverflowError, IndexError):
        raise DamagedError("a cubin is cut short or corrupt") from None
