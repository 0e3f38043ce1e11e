"""Kernels by the names that they have in the source."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from kbuild.cuda import instances
from kbuild.cuda.demangling import demangle
from kbuild.errors import SelectionError, did_you_mean

_MOST_LISTED = 20
# What a demangler adds to an integer: a cast, or a suffix.
_DRESSING = re.compile(r"(?<=[<,])\([\w: ]+\)(?=-?\d)|(?<=\d)[ul]+\b(?=[,>])")


def demangled(symbol: str) -> str:
    return demangle(symbol).replace("(anonymous namespace)::", "")


def _outermost(text: str) -> Iterator[int]:
    """The positions that are inside no bracket. An opening bracket is outside itself."""
    depth = 0
    for position, character in enumerate(text):
        if not depth:
            yield position
        depth += (character in "<([{") - (character in ">)]}")


def _split(text: str) -> list[str]:
    commas = [position for position in _outermost(text) if text[position] == ","]
    parts = (text[start + 1 : end].strip() for start, end in zip([-1, *commas], [*commas, len(text)], strict=True))
    return list(filter(None, parts))


def _plain(name: str) -> str:
    """The same for every way of writing a name that differs only in spaces and in how its integers are dressed."""
    return _DRESSING.sub("", re.sub(r"\s*([^\w\s])\s*", r"\1", " ".join(name.split()))).removeprefix("::")


class Readable(NamedTuple):
    name: str  # with its namespaces and its template arguments
    parameters: list[str] | None  # their C++ types, if the symbol has them

    @classmethod
    def of(cls, text: str) -> Readable:
        text = text.removeprefix("void ")
        opening = next((position for position in _outermost(text) if text[position] == "("), None)
        return cls(text, None) if opening is None else cls(text[:opening], _split(text[opening + 1 : -1]))

    def __str__(self) -> str:
        return self.name if self.parameters is None else f"{self.name}({', '.join(self.parameters)})"

    @property
    def shorter(self) -> set[str]:
        """Drops the name's leading namespaces, or its last template arguments, which may be defaults."""
        scopes, _, rest = _plain(self.name).partition("<")
        parts, arguments = scopes.split("::"), _split(rest[:-1])
        tails = ["", *(f"<{','.join(arguments[: count + 1])}>" for count in range(len(arguments)))]
        return {"::".join(parts[n:]) + tail for n in range(len(parts)) for tail in tails}


def _instance(marker: Readable) -> tuple[int, Readable]:
    index, pointer_type, address = _split(marker.name[len(instances.MARKER) + 1 : -1])
    target = address.removeprefix("&")
    name = Readable.of(target[1:-1] if target.startswith("(") else target).name
    return int(index), Readable(name, _split(pointer_type.partition("(*)")[2][1:-1]))


def is_marker(symbol: str) -> bool:
    return symbol.startswith(f"_Z{len(instances.MARKER)}{instances.MARKER}I")


class Index:
    def __init__(self, owner: str, cubins: Iterable[tuple[Iterable[str], Sequence[str]]]) -> None:
        """Each cubin comes as its symbols, and the expressions that it instantiates."""
        self._owner = owner
        self.readable: dict[str, Readable] = {}
        self._asked_for: dict[str, str] = {}
        for symbols, expressions in cubins:
            own = {symbol: Readable.of(demangled(symbol)) for symbol in symbols}
            self.readable.update((symbol, one) for symbol, one in own.items() if not is_marker(symbol))
            for marker in (one for symbol, one in own.items() if is_marker(symbol) and one.name != symbol):
                self._note(own, expressions, *_instance(marker))

    def _note(self, own: Mapping[str, Readable], expressions: Sequence[str], index: int, target: Readable) -> None:
        for symbol, one in own.items():
            if one == target or one == (target.name.rpartition("::")[2], None):
                self._asked_for[_plain(expressions[index])] = symbol
                self.readable[symbol] = one._replace(parameters=target.parameters)

    def symbol(self, name: str) -> str:
        """An exact name goes first. A shorter one will do if it fits one kernel alone."""
        wanted = _plain(name)
        if name in self.readable or wanted in self._asked_for:
            return self._asked_for.get(wanted, name)
        everything = self.readable.items()
        found = [symbol for symbol, one in everything if wanted in (_plain(one.name), _plain(str(one)))]
        found = found or [symbol for symbol, one in everything if wanted in one.shorter]
        if len(found) == 1:
            return found[0]
        if found:
            listed = ", ".join(sorted(str(self.readable[symbol]) for symbol in found)[:_MOST_LISTED])
            raise SelectionError(f"{self._owner} has {len(found)} kernels named {name}; name one of {listed}")
        names = sorted({one.name for one in self.readable.values()})
        listed = ", ".join(names[:_MOST_LISTED]) + (", ..." if len(names) > _MOST_LISTED else "")
        hint = f'; pass instantiate=["{name}"] to compile it' if "<" in name else did_you_mean(name, names)
        raise SelectionError(f"{self._owner} has no kernel named {name}, only {listed or 'none at all'}{hint}")
