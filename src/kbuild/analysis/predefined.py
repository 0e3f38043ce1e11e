"""The macros that a unit does not define itself: the compiler's, the host's and the toolkit headers'."""

from __future__ import annotations

import functools
import re
from collections import defaultdict
from collections.abc import Iterable

from kbuild.analysis.macros import Builtin, Macro, Token, define
from kbuild.cuda import headers, releases, targets
from kbuild.cuda.headers import Definition

_KEYWORDS = """__host__ __device__ __global__ __shared__ __constant__ __managed__ __forceinline__ __align__
    __launch_bounds__ __grid_constant__ __has_include __has_cpp_attribute __has_attribute __has_builtin
    __GNUC__ __GNUG__ __GNUC_MINOR__ __GNUC_PATCHLEVEL__ __GLIBCXX__ __FILE__ __LINE__ assert"""
_HOST = {"__linux__": 1, "__unix__": 1, "__x86_64__": 1, "__LP64__": 1, "__STDC_HOSTED__": 1, "__STDC__": 1}
_HOST |= {"__CHAR_BIT__": 8, "__SIZEOF_POINTER__": 8, "__SIZEOF_LONG__": 8, "__SIZEOF_INT128__": 16}


class Opaque(Macro):
    """Defined, to something that we do not know. It is never expanded."""


class Varying(Macro):
    """Defined differently, or not at all, on some releases."""

    def __init__(self, name: str, by_release: tuple[Macro | None, ...]) -> None:
        super().__init__(name, None, "")
        self.by_release = by_release


def on_release(macro: Macro | None, index: int) -> Macro | None:
    return macro.by_release[index] if isinstance(macro, Varying) else macro


@functools.cache
def _macro(name: str, value: str) -> Macro | None:
    return define(f"{name} {value}") if value else Opaque(name, None, "")


@functools.cache
def _combined(name: str, by_release: tuple[str | None, ...], available: int) -> Macro | None:
    distinct = {value for index, value in enumerate(by_release) if available >> index & 1}
    if len(distinct) == 1:
        value = distinct.pop()
        return None if value is None else _macro(name, value)
    return Varying(name, tuple(None if value is None else _macro(name, value) for value in by_release))


def _table(definitions: Iterable[Definition], target: str) -> dict[str, Macro]:
    values: dict[str, list[str | None]] = defaultdict(lambda: [None] * len(releases.known()))
    for name, value, where in definitions:
        for index in range(where.bit_length()):
            if where >> index & 1:
                values[name][index] = value
    available = targets.available(target)
    return {name: macro for name, row in values.items() if (macro := _combined(name, tuple(row), available))}


@functools.cache
def toolkit_macros(target: str, included: frozenset[str]) -> dict[str, Macro]:
    """The macros in force once these toolkit headers are included."""
    always = releases.everything()
    definitions = [(name, "", always) for name in _KEYWORDS.split()]
    definitions += [(name, str(value), always) for name, value in _HOST.items()]
    definitions += headers.predefined(target)
    for header in sorted(included):
        definitions += headers.defined_by(header)
    return _table(definitions, target)


def _holds_on(query: str, target: str) -> bool:
    number = int(target[3:].rstrip("af"))
    match = re.fullmatch(r"NV_(PROVIDES|IS_EXACTLY|HAS_FEATURE)_SM_(\d+)([af]?)", query)
    if match is None:
        return query in ("NV_IS_DEVICE", "NV_ANY_TARGET")
    if match[3] == "f":
        return target[-1] in "af" and number // 10 == int(match[2]) // 10 and number >= int(match[2])
    if match[3]:
        return target == f"sm_{match[2]}a"
    return number >= int(match[2]) if match[1] == "PROVIDES" else number == int(match[2])


def target_builtins(target: str) -> dict[str, Builtin]:
    """The dispatch macros of `<nv/target>`, which keep one of their arguments."""

    def holds(query: list[Token]) -> bool:
        return _holds_on("".join(token.text for token in query), target)

    def block(arguments: list[list[Token]]) -> list[Token]:
        code = arguments[0] if arguments else []
        return [Token("{"), *(code[1:-1] if code and code[0].text == "(" else code), Token("}")]

    def choose(arguments: list[list[Token]]) -> list[Token]:
        return block(arguments[1:2] if holds(arguments[0]) else arguments[2:3])

    def dispatch(arguments: list[list[Token]]) -> list[Token]:
        return block([code for query, code in zip(arguments[::2], arguments[1::2], strict=False) if holds(query)])

    return {"NV_IF_TARGET": choose, "NV_IF_ELSE_TARGET": choose, "NV_DISPATCH_TARGET": dispatch}
