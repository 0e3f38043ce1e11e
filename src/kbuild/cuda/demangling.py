"""Turns C++ symbols into the names that people read."""

from __future__ import annotations

import functools
import re

_LONGEST_SYMBOL = 1 << 15


@functools.lru_cache(maxsize=1 << 16)
def demangle(symbol: str) -> str:
    """Returns the declaration that the symbol stands for. An `extern "C"` name or a damaged symbol stays as it is."""
    if not symbol.startswith("_Z") or len(symbol) >= _LONGEST_SYMBOL:
        return symbol
    import cpp_demangle

    try:
        return str(cpp_demangle.demangle(symbol))
    except ValueError:
        return symbol


def qualified_name(declaration: str) -> str:
    """Returns a kernel's name with its namespaces, and without its template arguments and parameters."""
    without_anonymous = declaration.removeprefix("void ").replace("(anonymous namespace)", "")
    return re.split(r"[<(]", without_anonymous, maxsplit=1)[0]
