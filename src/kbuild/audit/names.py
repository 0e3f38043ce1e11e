"""Kernels' names as people read them, and as they stay from one build to the next."""

from __future__ import annotations

import functools
import re

import cpp_demangle

_LONGEST = 1 << 15
# Under -rdc a static kernel gets the module id before its symbol, and the id changes with the folder.
_STATIC = re.compile(r"__nv_static_(\d{1,4})_")
# These namespaces hold the module id too, or CUB's and Thrust's version and the command's targets.
_VARYING = re.compile(r"\b(?:_INTERNAL_\w+|(?:CUB|THRUST|_V)_\d{6}_(?:SM_)?[\d_]+(?:NS)?)::")


@functools.cache
def demangled(symbol: str) -> str:
    if static := _STATIC.match(symbol):
        symbol = symbol[static.end() + int(static[1]) + 1 :] or symbol
    try:
        name: str = cpp_demangle.demangle(symbol) if symbol.startswith("_Z") and len(symbol) < _LONGEST else symbol
    except ValueError:
        return symbol
    return _VARYING.sub("", name).removeprefix("void ")


def template_of(name: str) -> str:
    return re.split(r"[<(]", name.replace("(anonymous namespace)", ""), maxsplit=1)[0]


@functools.cache
def template_of_symbol(symbol: str) -> str:
    return template_of(demangled(symbol))
