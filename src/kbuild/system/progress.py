"""Lets the command line watch slow work, wherever that work was started from."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from contextlib import AbstractContextManager
from contextvars import ContextVar


class Tracker:
    """Hears which tasks start and finish. This base class shows nothing."""

    def start(self, name: str) -> None:
        """Notes that a task is running. Any thread may call it."""

    def finish(self, name: str) -> None:
        """Counts a task as done, whether or not it was started."""


def _unwatched(_title: str, _total: int) -> AbstractContextManager[Tracker]:
    return contextlib.nullcontext(Tracker())


watcher: ContextVar[Callable[[str, int], AbstractContextManager[Tracker]]] = ContextVar("watcher", default=_unwatched)


def track(title: str, total: int) -> AbstractContextManager[Tracker]:
    """Returns a context that lasts as long as `total` tasks take, with the tracker to report them to."""
    return watcher.get()(title, total)
