"""Keeps what later stages learn about a text beside that text, so that both go away together."""

from __future__ import annotations

from collections.abc import Callable
from typing import Concatenate, ParamSpec, TypeVar, cast

P = ParamSpec("P")
S = TypeVar("S")
T = TypeVar("T")


class Memo:
    """Each value is filed under the function or the class that made it, which gives it its type."""

    __slots__ = ("_known",)

    def __init__(self) -> None:
        self._known: dict[object, object] = {}

    def once(self, work_out: Callable[Concatenate[S, P], T], text: S, /, *args: P.args, **_: P.kwargs) -> T:
        """Calls the function once for each `args`. `text` stands for the memo's own text, and is no part of the key."""
        if (key := (work_out, args)) not in self._known:
            self._known[key] = work_out(text, *args, **_)
        return cast(T, self._known[key])

    def part(self, kind: type[T]) -> T:
        """Returns the memo's one instance of a class, for a stage that fills it in by itself."""
        if kind not in self._known:
            self._known[kind] = kind()
        return cast(T, self._known[kind])

    def clear(self) -> None:
        self._known.clear()
