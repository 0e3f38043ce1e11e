"""Lets the command line show the progress of the analysis, whichever code started it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from contextlib import AbstractContextManager
from contextvars import ContextVar
from dataclasses import dataclass


@dataclass
class Progress:
    """Counts the items of work in a run, and how many of them are done."""

    total: int = 0
    done: int = 0

    def set(self, done: int, total: int) -> None:
        self.done = done
        self.total = total


# The analysis calls this with its `Progress`, and runs inside the context manager that the call returns.
watcher: ContextVar[Callable[[Progress], AbstractContextManager[object]]] = ContextVar(
    "watcher", default=contextlib.nullcontext
)
