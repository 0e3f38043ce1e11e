"""Splits PTX into statements, and describes a statement by its features.

A feature is a short string. Support for a statement is a function of its features alone:

    .global  .f32  .f16#2     modifiers; "#2" is the second type, state space or layout
    operands=3                the operand count
    2:scalar  2:{8}  2:[1]    the shape of the second operand: scalar, vector of 8, address
    2/32  2/pred  2/imm  2=4  its width and value. These are *details*: they may be unknown
"""

from __future__ import annotations

import functools
import re
from collections.abc import Container, Iterator, Mapping, Sequence
from typing import NamedTuple

_COMMENT = re.compile(r'"[^"\n]*"|(//[^\n]*|/\*.*?(?:\*/|\Z))', re.S)
_NEXT = re.compile(
    r"""(?:[\s{};]+ | [\w$%=]+[ \t]*:(?!:) | @\s*!?\s*[\w$%\[\]]+ | \#[^\n]*)*
    (?: (?P<directive>
          \.(?:version|target|address_size|file|loc\w*)\b[^\n;]*
        | \.(?:section|nv_intermediate_source_section)\b[^}]*
        | \.(?:"[^"\n]*"|[^;{}="])*(?:=[^;]*)? )
      | (?P<mnemonic>[^\s;{}\[(,]+(?:\s+\.[\w:.]+)*)(?P<operands>[^;]*) )?""",
    re.X,
)
_ORDERED_MODIFIER = re.compile(
    r"(?P<type>[bsuf]\d+(?:x\d+)?|bf16(?:x2)?|tf32|pred|u?e\dm\d(?:p\d)?(?:x\d)?|s2f6x2)"
    r"|(?P<space>global|local|const|(?:shared|param)(?:::\w+)?)"
    r"|(?P<layout>row|col)"
    r"|(?P<priority>L2::evict_\w+)"
)
_INTEGER = re.compile(r"-?(?:0[xX][0-9a-fA-F]+|0|[1-9][0-9]*)(?=U?$)")
_REGISTERS = re.compile(r"\.reg\s*(?:\.v\d\s*)?\.(\w+)\s+(.*)", re.S)
_NAME = re.compile(r"[\w$%]+")
# Immediates up to this value can be enumerators, which releases add to.
_LARGEST_ENUMERATOR = 31


class PtxStatement(NamedTuple):
    """Holds one instruction or directive, and its offset in the text."""

    offset: int
    mnemonic: str  # "st.global.v8.b32"; for a directive, its whole text
    operands: tuple[str, ...]

    @property
    def is_directive(self) -> bool:
        return self.mnemonic.startswith(".")

    def __str__(self) -> str:
        return f"{self.mnemonic} {', '.join(self.operands)}".rstrip() + ";"


class Form(NamedTuple):
    """Describes a statement by its instruction's name and its features."""

    name: str
    features: frozenset[str]
    vague: frozenset[str]  # prefixes of the details that are not known, such as "2/" and "2="


def statements(text: str) -> Iterator[PtxStatement]:
    """Yields the instructions and directives of the text, without comments, labels and predicates."""
    if "/" in text:
        text = _COMMENT.sub(lambda match: " " * len(match[0]) if match[1] else match[0], text)
    for match in _NEXT.finditer(text):
        if match["directive"]:
            yield PtxStatement(match.start("directive"), match["directive"].rstrip(), ())
        elif match["mnemonic"]:
            mnemonic = "".join(match["mnemonic"].split())
            yield PtxStatement(match.start("mnemonic"), mnemonic, split_operands(match["operands"]))


def split_operands(text: str) -> tuple[str, ...]:
    """Splits the text at the commas that are outside all brackets."""
    operands = []
    depth = start = 0
    # A plain vector is skipped whole, since one may have hundreds of registers.
    for mark in re.finditer(r"\{[^(){}\[\]]*\}|([,(){}\[\]])", text):
        if not mark[1]:
            continue
        if mark[0] != ",":
            depth += 1 if mark[0] in "({[" else -1
        elif depth == 0:
            operands.append(text[start : mark.start()].strip())
            start = mark.end()
    last = text[start:].strip()
    return (*operands, last) if last or operands else ()


def type_width(name: str) -> str | None:
    """Returns the width of a register of this PTX type, as a detail spells it: "32" or "pred"."""
    if match := re.fullmatch(r"[a-z]+(\d+)(?:x(\d))?", name):
        return str(int(match[1]) * int(match[2] or 1))
    return "pred" if name == "pred" else None


def declared_registers(directive: str) -> dict[str, str]:
    """Maps each register that a `.reg` directive declares to its width. `r<4>` is listed by its stem, `r`."""
    match = _REGISTERS.match(directive)
    if not match or not (width := type_width(match[1])):
        return {}
    return {name.partition("<")[0].strip(): width for name in match[2].split(",")}


@functools.lru_cache(maxsize=4096)
def modifier_class(modifier: str) -> str | None:
    """Returns the class, such as "type", of a modifier whose order within its class matters; None for any other."""
    match = _ORDERED_MODIFIER.fullmatch(modifier)
    return match.lastgroup if match else None


def split_mnemonic(mnemonic: str, names: Container[str]) -> tuple[str, list[str]]:
    """Returns the longest instruction name that starts `mnemonic`, or else its first word, and the modifiers."""
    words = mnemonic.split(".")
    for count in range(min(len(words), 6), 1, -1):
        name = ".".join(words[:count])
        if name in names:
            return name, words[count:]
    return words[0], words[1:]


def modifier_features(modifiers: Sequence[str]) -> list[str]:
    """Returns a feature for each modifier, numbering the second and later ones of a class: ".f32", ".f16#2"."""
    features = []
    seen: dict[str, int] = {}
    for modifier in modifiers:
        group = modifier_class(modifier) or f".{modifier}"
        rank = seen[group] = seen.get(group, 0) + 1
        features.append(f".{modifier}" if rank == 1 else f".{modifier}#{rank}")
    return features


def is_detail(feature: str) -> bool:
    """Tells whether the feature is an operand's width or value."""
    return feature[0].isdigit() and ":" not in feature


def _shape(operand: str) -> str:
    """Returns the shape of an operand, as a feature spells it."""
    if operand.startswith("["):
        parts = split_operands(operand[1 : operand.rfind("]")])
        vector = f"+{_shape(parts[-1])}" if parts and parts[-1].startswith("{") else ""
        return f"[{len(parts)}]{vector}"
    if operand.startswith("{"):
        length = operand[1:-1].count(",") + 1
        return f"{{{length}}}" + ("|" if "|" in operand else "")
    if operand.startswith("("):
        return "list"
    return "pair" if "|" in operand else "scalar"


def _width(operand: str, widths: Mapping[str, str]) -> str | None:
    """Returns the width of an operand's first register, or "imm" or "sink"; None if it is not known."""
    match = _NAME.search(operand)
    if match is None:
        return None
    name = match[0]
    if name[0].isdigit():
        return "imm"
    if name == "_":
        return "sink"
    if name[0] == "%" and name[1:].isdigit():
        return widths.get(name)
    return widths.get(name) or widths.get(name.rstrip("0123456789"))


def form_of(statement: PtxStatement, names: Container[str], widths: Mapping[str, str]) -> Form:
    """Returns the form of an instruction. `widths` maps register names to widths, and may be incomplete."""
    name, modifiers = split_mnemonic(statement.mnemonic, names)
    features = {*modifier_features(modifiers), f"operands={len(statement.operands)}"}
    vague = set()
    for position, operand in enumerate(statement.operands, 1):
        features.add(f"{position}:{_shape(operand[:1] + operand[1:].strip())}")
        width = _width(operand, widths)
        if width is None:
            vague |= {f"{position}/", f"{position}="}
            continue
        features.add(f"{position}/{width}")
        if integer := _INTEGER.match(operand):
            if 0 <= (value := int(integer[0][:24], 0)) <= _LARGEST_ENUMERATOR:
                features.add(f"{position}={value}")
        elif width == "imm" and operand.startswith("%"):
            vague.add(f"{position}=")
    return Form(name, frozenset(features), frozenset(vague))
