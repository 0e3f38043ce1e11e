"""Lets the command line watch the analysis, wherever that was started from."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from contextlib import AbstractContextManager
from contextvars import ContextVar
from dataclasses import dataclass


@dataclass
class Progress:
    total: int = 0
    done: int = 0

    def set(self, done: int, total: int) -> None:
        self.done, self.total = done, total


# Given the progress, it returns a context that lasts as long as the analysis.
watcher: ContextVar[Callable[[Progress], AbstractContextManager[object]]] = ContextVar(
    "watcher", default=contextlib.nullcontext
)
