"""Finds a kernel's symbol from the name that the kernel has in the source.

A marker is an empty kernel that `cuda.instances` adds for each expression that the caller asks to instantiate. Its
template arguments hold the expression's index, and the type and address of the kernel that the expression names.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from kbuild.cuda import instances
from kbuild.cuda.demangling import demangle
from kbuild.errors import SelectionError, did_you_mean

_MOST_LISTED = 20
# Matches the cast or the suffix that a demangler adds to an integer template argument, as in `(char)7` or `7u`.
_INTEGER_DECORATION = re.compile(r"(?<=[<,])\([\w: ]+\)(?=-?\d)|(?<=\d)[ul]+\b(?=[,>])")


def _demangle(symbol: str) -> str:
    return demangle(symbol).replace("(anonymous namespace)::", "")


def _top_level_positions(text: str) -> Iterator[int]:
    """Yields the positions that are outside all brackets. An outermost opening bracket counts as outside."""
    depth = 0
    for position, character in enumerate(text):
        if not depth:
            yield position
        if character in "<([{":
            depth += 1
        elif character in ">)]}":
            depth -= 1


def _split_arguments(text: str) -> list[str]:
    """Splits the text at the commas that are outside all brackets, and drops empty parts."""
    parts = []
    start = 0
    for position in _top_level_positions(text):
        if text[position] == ",":
            parts.append(text[start:position].strip())
            start = position + 1
    parts.append(text[start:].strip())
    return [part for part in parts if part]


def _normalise(name: str) -> str:
    """Removes optional spaces, the casts and suffixes of integers, and a leading `::`, so that names compare equal."""
    single_spaced = " ".join(name.split())
    compact = re.sub(r"\s*([^\w\s])\s*", r"\1", single_spaced)
    return _INTEGER_DECORATION.sub("", compact).removeprefix("::")


class Signature(NamedTuple):
    """Holds a kernel's demangled name and parameter types."""

    name: str  # with its namespaces and its template arguments
    parameters: list[str] | None  # their C++ types, if the symbol has them

    @classmethod
    def parse(cls, text: str) -> Signature:
        """Parses a demangled symbol."""
        text = text.removeprefix("void ")
        for position in _top_level_positions(text):
            if text[position] == "(":
                return cls(text[:position], _split_arguments(text[position + 1 : -1]))
        return cls(text, None)

    def __str__(self) -> str:
        return self.name if self.parameters is None else f"{self.name}({', '.join(self.parameters)})"

    @property
    def full_names(self) -> tuple[str, str]:
        """Returns the normalised name, without and with the parameter types."""
        return _normalise(self.name), _normalise(str(self))

    @property
    def abbreviations(self) -> set[str]:
        """Returns the names that drop leading namespaces, or trailing template arguments, which may be defaults."""
        qualified_name, _, rest = _normalise(self.name).partition("<")
        scopes = qualified_name.split("::")
        arguments = _split_arguments(rest[:-1])
        suffixes = [""]
        for count in range(1, len(arguments) + 1):
            suffixes.append(f"<{','.join(arguments[:count])}>")
        names = set()
        for start in range(len(scopes)):
            stem = "::".join(scopes[start:])
            for suffix in suffixes:
                names.add(stem + suffix)
        return names


def _parse_marker(marker: Signature) -> tuple[int, Signature]:
    """Returns the index of the marker's expression, and the signature of the kernel that the expression names."""
    index, pointer_type, address = _split_arguments(marker.name[len(instances.MARKER) + 1 : -1])
    target = address.removeprefix("&")
    if target.startswith("("):
        target = target[1:-1]
    parameter_list = pointer_type.partition("(*)")[2]
    return int(index), Signature(Signature.parse(target).name, _split_arguments(parameter_list[1:-1]))


def is_marker(symbol: str) -> bool:
    return symbol.startswith(f"_Z{len(instances.MARKER)}{instances.MARKER}I")


class KernelIndex:
    """Maps the names that a user may give an entry's kernels to their symbols."""

    def __init__(self, entry_name: str, cubins: Iterable[tuple[Iterable[str], Sequence[str]]]) -> None:
        """Indexes the cubins. Each is given as its symbols and the expressions that it instantiates."""
        self._entry_name = entry_name
        self.signature_by_symbol: dict[str, Signature] = {}  # by symbol, without the markers
        self._symbol_by_expression: dict[str, str] = {}
        for symbols, expressions in cubins:
            signatures = {symbol: Signature.parse(_demangle(symbol)) for symbol in symbols}
            markers = []
            for symbol, signature in signatures.items():
                if not is_marker(symbol):
                    self.signature_by_symbol[symbol] = signature
                elif signature.name != symbol:  # a symbol that cannot be demangled comes back unchanged
                    markers.append(signature)
            for marker in markers:
                index, target = _parse_marker(marker)
                self._add_instance(signatures, expressions, index, target)

    def _add_instance(
        self, signatures: Mapping[str, Signature], expressions: Sequence[str], index: int, target: Signature
    ) -> None:
        """Records which of a cubin's kernels the expression at `index` names, and that kernel's parameter types."""
        # The symbol of an `extern "C"` kernel has neither namespaces nor parameter types.
        as_c_kernel = Signature(target.name.rpartition("::")[2], None)
        for symbol, signature in signatures.items():
            if signature in (target, as_c_kernel):
                self._symbol_by_expression[_normalise(expressions[index])] = symbol
                self.signature_by_symbol[symbol] = signature._replace(parameters=target.parameters)

    def symbol(self, name: str) -> str:
        """Returns the symbol of the kernel with this name, or raises SelectionError.

        An exact name takes precedence. An abbreviation is accepted if it fits exactly one kernel.
        """
        normalised_name = _normalise(name)
        if normalised_name in self._symbol_by_expression:
            return self._symbol_by_expression[normalised_name]
        if name in self.signature_by_symbol:
            return name
        kernels = self.signature_by_symbol.items()
        matches = [symbol for symbol, signature in kernels if normalised_name in signature.full_names]
        if not matches:
            matches = [symbol for symbol, signature in kernels if normalised_name in signature.abbreviations]
        if not matches:
            raise self._not_found_error(name)
        if len(matches) > 1:
            choices = sorted(str(self.signature_by_symbol[symbol]) for symbol in matches)
            listing = ", ".join(choices[:_MOST_LISTED])
            raise SelectionError(f"{self._entry_name} has {len(matches)} kernels named {name}; name one of {listing}")
        return matches[0]

    def _not_found_error(self, name: str) -> SelectionError:
        names = sorted({signature.name for signature in self.signature_by_symbol.values()})
        listing = ", ".join(names[:_MOST_LISTED])
        if len(names) > _MOST_LISTED:
            listing += ", ..."
        hint = f'; pass instantiate=["{name}"] to compile it' if "<" in name else did_you_mean(name, names)
        return SelectionError(f"{self._entry_name} has no kernel named {name}, only {listing or 'none at all'}{hint}")
