"""The built-in and the vector types of CUDA C++, in one spelling each."""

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
    return re.sub(r" (?=\W)|(?<=\W) ", "", " ".join(_QUALIFIERS.sub(" ", spelled).split()))


@functools.lru_cache(maxsize=4096)
def built_in(name: str) -> str | None:
    name = re.sub(r"^(?:::)?(?:cuda::)?(?:std::)?", "", name)
    parts = name.split()
    if len(parts) > 1 and set(parts) <= {"unsigned", "signed", "int", "short", "long"}:
        size = " ".join(part for part in parts if part in ("short", "long")) or "int"
        name = f"unsigned {size}" if "unsigned" in parts else size
    name = _ALIASES.get(name, name)
    return name if name.removeprefix("unsigned ") in _SIZES or _VECTOR.fullmatch(name) else None


def spellings(name: str) -> list[str]:
    return [name, *(alias for alias, meant in _ALIASES.items() if meant == name)]


def is_arithmetic(name: str) -> bool:
    return name.removeprefix("unsigned ") in _SIZES and not name.startswith(("__half", "__nv", "void"))


def size(name: str) -> int | None:
    if name.endswith("*"):
        return 8
    if vector := _VECTOR.fullmatch(name):
        return _SIZES[vector[1].replace("longlong", "long")] * int(vector[2])
    return _SIZES.get(name.removeprefix("unsigned "))


def of_literal(text: str) -> str | None:
    if text in ("true", "false"):
        return "bool"
    if integer := re.fullmatch(
        r"(0[xX][0-9a-fA-F]{1,16}|0[bB][01]{1,64}|0[0-7]{0,22}|[1-9][0-9]{0,19})([uUlL]{0,3})", text
    ):
        digits, suffix = integer[1], integer[2].lower()
        number = int(digits, 8 if digits[0] == "0" and digits.isdigit() else 0)
        for kind in ("int", "long", "long long")[suffix.count("l") :]:
            if "u" not in suffix and number < 1 << 8 * _SIZES[kind] - 1:
                return kind
            if ("u" in suffix or digits[0] == "0") and number < 1 << 8 * _SIZES[kind]:
                return f"unsigned {kind}"
    if number_match := re.fullmatch(r"(?:[0-9]+\.[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]{1,2})?([fF]?)", text):
        return "float" if number_match[1] else "double"
    return "char" if re.fullmatch(r"'.+'", text) and text[1] != " " else None


def result_of(function: str) -> str | None:
    """What one of the toolkit's conversions gives, which its name tells: `__float2half_rn` gives `__half`."""
    match = re.fullmatch(
        r"__(?:float|double|half|bfloat16|int|uint)(?:s2|2?2)(half2?|bfloat162?|float2?)(?:_r[nzud])?", function
    )
    return match and built_in(match[1].replace("bfloat", "nv_bfloat"))
