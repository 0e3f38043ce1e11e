"""Finds the kernels and device symbols that an object needs from other objects, and those that it defines."""

from __future__ import annotations

import re
import struct
from collections.abc import Iterator
from typing import NamedTuple

from kbuild.cuda import demangling, module_id
from kbuild.system import encoding

_SECTION = struct.Struct("<4xI16xQQI20x")  # sh_type, sh_offset, sh_size, sh_link
_SYMBOL = struct.Struct("<IBBH16x")  # st_name, st_info, st_other, st_shndx
_SYMBOL_TABLE = 2  # SHT_SYMTAB
_LOCAL = 0  # STB_LOCAL
_WEAK = 2  # STB_WEAK
_HIDDEN = 2  # STV_HIDDEN
_KERNEL_DECLARATION = re.compile(r"__attribute__\(\(global\)\)[^;{]*")
_DECLARED = re.compile(r"(\w+)\s*(?:<[^;{()]*>)?\s*\(")
_SCOPE = re.compile(
    r"""\bnamespace\s+(?!__attribute__)(\w+)[^;{}=]*\{|extern\s*"C\+*"\s*\{|[{}]|"(?:[^"\\\n]|\\.)*"|'[{}"]'"""
)
_IN_PTX = re.compile(
    r"^\.(extern|visible|weak) (?:\.func\s+(?:\([^)]*\)\s*)?|\.entry\s+"
    r"|\.(?:global|const)\s+(?:\.\S+(?: \d+)?\s+)+)([\w$]+)",
    re.M,
)


class Symbols(NamedTuple):
    """Lists an object's symbols by their mangled names. A kernel counts by the host function that launches it."""

    needed: list[str]  # kernels
    defined: dict[str, str]  # kernels, each "exported", "hidden" (within one link) or "local" (within this object)
    unique: list[str]  # those of them that no other object may define
    needed_on_device: list[str]
    defined_on_device: list[str]


class _Symbol(NamedTuple):
    """Holds one entry of an ELF symbol table."""

    name: str
    binding: int
    is_hidden: bool
    is_defined: bool

    @property
    def visibility(self) -> str:
        if self.binding == _LOCAL:
            return "local"
        return "hidden" if self.is_hidden else "exported"


def _elf_symbols(content: bytes) -> Iterator[_Symbol]:
    """Yields the symbols of a 64-bit little-endian ELF file, and nothing for any other content."""
    if not content.startswith(b"\x7fELF\x02\x01"):
        return
    (start,) = struct.unpack_from("<Q", content, 40)
    (count,) = struct.unpack_from("<H", content, 60)
    # A count that does not fit in the file's header is stored as the size of the first section.
    count = count or _SECTION.unpack_from(content, start)[2]
    sections = list(_SECTION.iter_unpack(content[start : start + count * _SECTION.size]))
    for kind, offset, size, link in sections:
        if kind != _SYMBOL_TABLE:
            continue
        for name_offset, info, visibility, section in _SYMBOL.iter_unpack(content[offset : offset + size]):
            name_start = sections[link][1] + name_offset
            name = encoding.to_text(content[name_start : content.index(b"\0", name_start)])
            yield _Symbol(name, info >> 4, (visibility & 3) == _HIDDEN, section != 0)


def plain_name(symbol: str) -> str:
    """Returns a function's name without its namespaces, template arguments and parameters."""
    return demangling.qualified_name(demangling.demangle(symbol)).rpartition("::")[2]


def _namespaces(text: str) -> Iterator[tuple[str, int, int]]:
    """Yields the name, the start and the end of each outermost namespace that has a name."""
    opened: list[re.Match[str]] = []
    for match in _SCOPE.finditer(text):
        if match[0].endswith("{"):
            opened.append(match)
        elif match[0] == "}" and opened:
            closed = opened.pop()
            if closed[1] and all(outer[0].startswith("extern") for outer in opened):
                yield closed[1], closed.start(), match.end()


def _foreign_scopes(symbol: str, host_text: str) -> list[range]:
    """Returns the spans of the outermost namespaces that cannot hold the symbol."""
    if not symbol.startswith("_Z"):
        return []
    scopes = []
    for namespace, start, end in _namespaces(host_text):
        mangled = f"{len(namespace)}{namespace}"
        if namespace == "std":
            mangled += "|S"  # the abbreviations St, Sa, Ss and so on
        if not re.match(rf"_ZN[rVKRO]*(?:{mangled})", symbol):
            scopes.append(range(start, end))
    return scopes


def _may_be_a_host_function(symbol: str, host_text: str) -> bool:
    """Tells whether a non-kernel of this name may be declared in a namespace that could hold the symbol."""
    name = plain_name(symbol)
    foreign = _foreign_scopes(symbol, host_text)
    for use in re.finditer(rf"{re.escape(name)}\s*(?:<[^;{{()]*>)?\s*\(", host_text):
        statement = re.split("[;{}]", host_text[max(use.start() - 2000, 0) : use.start()])[-1]
        could_declare = "<<<" not in use[0] and not re.search(r"(?:\w|::|\.|->)\Z", statement)
        is_in_scope = not any(use.start() in scope for scope in foreign)
        if could_declare and is_in_scope and "__attribute__((global))" not in statement:
            return True
    return False


def _has_module_id(symbol: str) -> bool:
    return module_id.is_in(encoding.to_bytes(symbol))


def read_object(content: bytes, host_text: str, relocatable_ptx: str) -> Symbols:
    """Returns the symbols of an object file. `host_text` is the preprocessed source, which says what is a kernel."""
    kernel_names = {name for text in _KERNEL_DECLARATION.findall(host_text) for name in _DECLARED.findall(text)}
    needed, defined = [], []
    for symbol in _elf_symbols(content):
        if plain_name(symbol.name) not in kernel_names or _has_module_id(symbol.name):
            continue
        if symbol.is_defined:
            defined.append(symbol)
        # From CUDA 12.8 a kernel is hidden, which tells it from a host function of the same name.
        elif symbol.is_hidden or not _may_be_a_host_function(symbol.name, host_text):
            needed.append(symbol.name)
    on_device = [(linkage, name) for linkage, name in _IN_PTX.findall(relocatable_ptx) if not _has_module_id(name)]
    return Symbols(
        needed,
        {symbol.name: symbol.visibility for symbol in defined},
        [symbol.name for symbol in defined if symbol.binding not in (_LOCAL, _WEAK)],
        sorted({name for linkage, name in on_device if linkage == "extern"}),
        sorted({name for linkage, name in on_device if linkage != "extern"}),
    )
