"""Gives each built-in and vector type of CUDA C++ one canonical spelling, and knows its size."""

from __future__ import annotations

import functools
import re

_SIZES = {"bool": 1, "char": 1, "signed char": 1, "short": 2, "int": 4, "long": 8, "long long": 8}
_SIZES |= {"float": 4, "double": 8, "__half": 2, "__half2": 4, "__nv_bfloat16": 2, "__nv_bfloat162": 4}
_SIZES |= {"__nv_fp8_e4m3": 1, "__nv_fp8_e5m2": 1, "__int128": 16, "void": 0}
_ALIASES = {
    "half": "__half",
    "half2": "__half2",
    "nv_half": "__half",
    "nv_half2": "__half2",
    "nv_bfloat16": "__nv_bfloat16",
    "nv_bfloat162": "__nv_bfloat162",
    "int8_t": "signed char",
    "int16_t": "short",
    "int32_t": "int",
    "int64_t": "long",
    "uint8_t": "unsigned char",
    "uint16_t": "unsigned short",
    "uint32_t": "unsigned int",
    "uint64_t": "unsigned long",
    "size_t": "unsigned long",
    "uintptr_t": "unsigned long",
    "unsigned": "unsigned int",
    "uint": "unsigned int",
    "signed": "int",
    "ptrdiff_t": "long",
    "intptr_t": "long",
    "__int128_t": "__int128",
    "__uint128_t": "unsigned __int128",
}
_QUALIFIERS = re.compile(
    r"\b(?:const|volatile|constexpr|static|inline|extern|typename|struct|enum|union|class|register|mutable|friend|virtual"
    r"|__(?:restrict|restrict__|shared__|device__|host__|constant__|forceinline__|inline__|grid_constant__))\b|&"
)
_VECTOR = re.compile(r"u?(char|short|int|long|longlong|float|double)([1-4])(?:_\d+a)?")


@functools.lru_cache(maxsize=4096)
def without_qualifiers(spelled: str) -> str:
    """Removes qualifiers, specifiers, references and needless spaces from a type."""
    return re.sub(r" (?=\W)|(?<=\W) ", "", " ".join(_QUALIFIERS.sub(" ", spelled).split()))


@functools.lru_cache(maxsize=4096)
def built_in(name: str) -> str | None:
    """Returns the canonical spelling of a built-in or a vector type; None for any other type."""
    name = re.sub(r"^(?:::)?(?:cuda::)?(?:std::)?", "", name)
    parts = name.split()
    if len(parts) > 1 and set(parts) <= {"unsigned", "signed", "int", "short", "long"}:
        size = " ".join(part for part in parts if part in ("short", "long")) or "int"
        name = f"unsigned {size}" if "unsigned" in parts else size
    name = _ALIASES.get(name, name)
    return name if name.removeprefix("unsigned ") in _SIZES or _VECTOR.fullmatch(name) else None


def spellings(name: str) -> list[str]:
    """Returns a canonical type name and its aliases."""
    return [name, *(alias for alias, meant in _ALIASES.items() if meant == name)]


def is_arithmetic(name: str) -> bool:
    return name.removeprefix("unsigned ") in _SIZES and not name.startswith(("__half", "__nv", "void"))


def size(name: str) -> int | None:
    """Returns the size in bytes of a pointer or a canonically spelled type; None if it is not known."""
    if name.endswith("*"):
        return 8
    if vector := _VECTOR.fullmatch(name):
        return _SIZES[vector[1].replace("longlong", "long")] * int(vector[2])
    return _SIZES.get(name.removeprefix("unsigned "))


def literal_type(text: str) -> str | None:
    """Returns the type of a literal; None if the text is not a literal that is understood."""
    if text in ("true", "false"):
        return "bool"
    if integer := re.fullmatch(
        r"(0[xX][0-9a-fA-F]{1,16}|0[bB][01]{1,64}|0[0-7]{0,22}|[1-9][0-9]{0,19})([uUlL]{0,3})", text
    ):
        digits, suffix = integer[1], integer[2].lower()
        is_decimal = digits[0] != "0"
        is_octal = not is_decimal and digits.isdigit()
        number = int(digits, 8 if is_octal else 0)
        may_be_unsigned = "u" in suffix or not is_decimal
        for kind in ("int", "long", "long long")[suffix.count("l") :]:
            bits = 8 * _SIZES[kind]
            if "u" not in suffix and number < (1 << (bits - 1)):
                return kind
            if may_be_unsigned and number < (1 << bits):
                return f"unsigned {kind}"
    if number_match := re.fullmatch(r"(?:[0-9]+\.[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]{1,2})?([fF]?)", text):
        return "float" if number_match[1] else "double"
    return "char" if re.fullmatch(r"'.+'", text) and text[1] != " " else None


def result_of(function: str) -> str | None:
    """Returns the result type of a toolkit conversion, judging by its name: `__half` for `__float2half_rn`."""
    match = re.fullmatch(
        r"__(?:float|double|half|bfloat16|int|uint)(?:s2|2?2)(half2?|bfloat162?|float2?)(?:_r[nzud])?", function
    )
    return built_in(match[1].replace("bfloat", "nv_bfloat")) if match else None
