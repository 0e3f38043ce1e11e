"""The kernels and device symbols that an object needs from other objects, and those that it gives them."""

from __future__ import annotations

import re
import struct
from collections.abc import Iterator
from typing import NamedTuple

from kbuild.cuda import demangling, module_id
from kbuild.system import encoding

_SECTION, _SYMBOL = struct.Struct("<4xI16xQQI20x"), struct.Struct("<IBBH16x")
_SYMBOL_TABLE, _LOCAL, _WEAK, _HIDDEN = 2, 0, 2, 2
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
    """By their mangled names. A kernel counts by the host function that launches it."""

    needed: list[str]  # kernels
    defined: dict[str, str]  # kernels, each "exported", "hidden" (within one link) or "local" (within this object)
    unique: list[str]  # those of them that no other object may define
    needed_on_device: list[str]
    defined_on_device: list[str]


class _Symbol(NamedTuple):
    name: str
    binding: int
    is_hidden: bool
    is_defined: bool


def _of_elf(content: bytes) -> Iterator[_Symbol]:
    if not content.startswith(b"\x7fELF\x02\x01"):
        return
    start, count = struct.unpack_from("<Q", content, 40)[0], struct.unpack_from("<H", content, 60)[0]
    count = count or _SECTION.unpack_from(content, start)[2]
    sections = list(_SECTION.iter_unpack(content[start : start + count * _SECTION.size]))
    for kind, offset, size, link in sections:
        for name, info, other, section in (
            _SYMBOL.iter_unpack(content[offset : offset + size]) if kind == _SYMBOL_TABLE else ()
        ):
            first = sections[link][1] + name
            text = encoding.to_text(content[first : content.index(b"\0", first)])
            yield _Symbol(text, info >> 4, other & 3 == _HIDDEN, section != 0)


def plain_name(symbol: str) -> str:
    """A function's own name, without its namespaces, template arguments and parameters."""
    return demangling.qualified_name(demangling.demangle(symbol)).rpartition("::")[2]


def _namespaces(text: str) -> Iterator[tuple[str, int, int]]:
    """The outermost ones that have a name, each with its start and its end."""
    opened: list[re.Match[str]] = []
    for match in _SCOPE.finditer(text):
        if match[0].endswith("{"):
            opened.append(match)
        elif match[0] == "}" and opened:
            closed = opened.pop()
            if closed[1] and all(outer[0].startswith("extern") for outer in opened):
                yield closed[1], closed.start(), match.end()


def _may_be_a_host_function(symbol: str, host_text: str) -> bool:
    """Is anything of this name declared, in a namespace that could hold the symbol, that is no kernel?"""
    name = plain_name(symbol)
    foreign = [
        range(start, end)
        for space, start, end in (_namespaces(host_text) if symbol.startswith("_Z") else ())
        if not re.match(rf"_ZN[rVKRO]*(?:{len(space)}{space}{'|S' * (space == 'std')})", symbol)
    ]
    for use in re.finditer(rf"{re.escape(name)}\s*(?:<[^;{{()]*>)?\s*\(", host_text):
        statement = re.split("[;{}]", host_text[max(use.start() - 2000, 0) : use.start()])[-1]
        could_declare = "<<<" not in use[0] and not re.search(r"(?:\w|::|\.|->)\Z", statement)
        is_in_scope = not any(use.start() in scope for scope in foreign)
        if could_declare and is_in_scope and "__attribute__((global))" not in statement:
            return True
    return False


def of_object(content: bytes, host_text: str, relocatable_ptx: str) -> Symbols:
    """`host_text` is the preprocessed source, which says what is a kernel."""
    kernels = {name for text in _KERNEL_DECLARATION.findall(host_text) for name in _DECLARED.findall(text)}
    found = [
        one
        for one in _of_elf(content)
        if plain_name(one.name) in kernels and not module_id.is_in(encoding.to_bytes(one.name))
    ]
    # From CUDA 12.8 a kernel is hidden, which tells it from a host function of the same name.
    needed = [
        one.name
        for one in found
        if not one.is_defined and (one.is_hidden or not _may_be_a_host_function(one.name, host_text))
    ]
    defined = [one for one in found if one.is_defined]
    on_device = [
        (kind, name) for kind, name in _IN_PTX.findall(relocatable_ptx) if not module_id.is_in(encoding.to_bytes(name))
    ]
    return Symbols(
        needed,
        {one.name: "local" if one.binding == _LOCAL else "hidden" if one.is_hidden else "exported" for one in defined},
        [one.name for one in defined if one.binding not in (_LOCAL, _WEAK)],
        sorted({name for kind, name in on_device if kind == "extern"}),
        sorted({name for kind, name in on_device if kind != "extern"}),
    )
