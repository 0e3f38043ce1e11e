"""Caches the results of later stages beside the text that they came from, so that both are freed together."""

from __future__ import annotations

from collections.abc import Callable
from typing import Concatenate, ParamSpec, TypeVar, cast

P = ParamSpec("P")
S = TypeVar("S")
T = TypeVar("T")


class Memo:
    """Caches values under the function or the class that made them, which gives each value its type."""

    __slots__ = ("_values",)

    def __init__(self) -> None:
        self._values: dict[object, object] = {}

    def once(self, compute: Callable[Concatenate[S, P], T], text: S, /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Returns `compute(text, *args)`, and calls it only once for each `args`.

        `text` stands for the memo's own text, so it is not part of the key. Neither are keyword arguments.
        """
        key = (compute, args)
        if key not in self._values:
            self._values[key] = compute(text, *args, **kwargs)
        return cast(T, self._values[key])

    def part(self, kind: type[T]) -> T:
        """Returns the memo's one instance of a class, for a stage that fills it in by itself."""
        if kind not in self._values:
            self._values[kind] = kind()
        return cast(T, self._values[kind])

    def clear(self) -> None:
        self._values.clear()
