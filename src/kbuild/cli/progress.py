"""Says on stderr how far slow work is. A timer does it, since a thread would keep workers from being forked."""

from __future__ import annotations

import contextlib
import os
import signal
import threading
import time
from collections.abc import Iterator

from kbuild.checking.reading.progress import Progress

_CLEAR_LINE = "\r\x1b[K"
_PATIENCE = 2.0  # seconds
_STDERR = 2


@contextlib.contextmanager
def shown(title: str, things: str, state: Progress, *, in_logs: bool = True) -> Iterator[None]:
    """On a terminal one line is rewritten. Elsewhere there is a line every ten seconds, if `in_logs`."""
    started, on_terminal = time.monotonic(), os.isatty(_STDERR)
    has_a_timer = hasattr(signal, "setitimer") and threading.current_thread() is threading.main_thread()
    if not has_a_timer or not (on_terminal or in_logs):
        yield
        return

    def tell(*_: object) -> None:
        line = f"{title}: {state.done} of {state.total} {things} done, {time.monotonic() - started:.0f} s"
        if state.total:
            with contextlib.suppress(OSError):
                os.write(_STDERR, (_CLEAR_LINE + line if on_terminal else f"{line}\n").encode())

    handler = signal.signal(signal.SIGALRM, tell)
    timer = signal.setitimer(signal.ITIMER_REAL, _PATIENCE, 0.5 if on_terminal else 10)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, *timer)
        signal.signal(signal.SIGALRM, handler)
        if on_terminal and time.monotonic() - started >= _PATIENCE:
            os.write(_STDERR, _CLEAR_LINE.encode())


def of_analysis(state: Progress) -> contextlib.AbstractContextManager[None]:
    return shown("analysing", "units", state) if state.total else contextlib.nullcontext()


def clear() -> None:
    """Takes the line off the terminal, so that other output does not land behind it."""
    if hasattr(signal, "getitimer") and signal.getitimer(signal.ITIMER_REAL)[1] and os.isatty(_STDERR):
        os.write(_STDERR, _CLEAR_LINE.encode())
