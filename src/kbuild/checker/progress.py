"""Lets the command line watch the analysis, wherever that was started from."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from contextlib import AbstractContextManager
from contextvars import ContextVar
from dataclasses import dataclass


@dataclass
class Progress:
    total: int
    done: int = 0


# Given the progress, it returns a context that lasts as long as the analysis.
watcher: ContextVar[Callable[[Progress], AbstractContextManager[object]]] = ContextVar(
    "watcher", default=contextlib.nullcontext
)
