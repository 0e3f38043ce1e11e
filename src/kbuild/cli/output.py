"""Results go to stdout; progress and logs go to stderr."""

from __future__ import annotations

import contextlib
import functools
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from kbuild.checker.progress import Progress
from kbuild.checker.results import Report
from kbuild.errors import KbuildError
from kbuild.report import github, machine, sarif, text
from kbuild.report.style import Style, safe

REPORT_FORMATS = ("text", "concise", "json", "github", "sarif")
_PATIENCE = 2.0  # seconds
_STDERR = 2


def _is_a_terminal() -> bool:
    return sys.stderr is not None and sys.stderr.isatty()


def show(lines: str | Iterable[str]) -> None:
    if whole := lines if isinstance(lines, str) else "\n".join(lines):
        if sys.stdout is None:
            raise KbuildError("stdout is closed; redirect it to /dev/null instead")
        encoding = sys.stdout.encoding or "utf-8"
        print(whole.encode(encoding, "replace").decode(encoding), flush=True)


def log(message: str) -> None:
    if sys.stderr is None:
        return
    with contextlib.suppress(OSError):
        print("\n".join(map(safe, message.split("\n"))), file=sys.stderr, flush=True)


@functools.cache
def warn(message: str) -> None:
    """Each warning is given once."""
    log(f"warning: {message}")


def failure(message: str, *, as_json: bool) -> None:
    log(f"error: {message}")
    if as_json and sys.stdout is not None:
        show(machine.dumps({"error": message, "entries": [], "diagnostics": []}))


def show_report(report: Report, output_format: str, verbose: bool) -> None:
    if output_format == "text":
        show(text.render(report, Style.of_stdout(), verbose))
    elif output_format == "sarif":
        show(sarif.render(report))
    elif output_format == "json":
        show(machine.dumps(machine.fields(report)))
    else:
        show(github.render(report) if output_format == "github" else machine.concise(report))
    if report.left:
        (show if output_format == "text" else log)(text.left_unread(report))


@contextlib.contextmanager
def analysis_progress(state: Progress) -> Iterator[None]:
    """Says how far a slow analysis is. A timer does it, since a thread would keep the workers from being forked."""
    if not state.total or not hasattr(signal, "setitimer") or threading.current_thread() is not threading.main_thread():
        yield
        return
    started, on_terminal = time.monotonic(), _is_a_terminal()

    def tell(*_: object) -> None:
        line = f"analysing: {state.done} of {state.total} units done, {time.monotonic() - started:.0f} s"
        with contextlib.suppress(OSError):
            os.write(_STDERR, (f"\r{line}\x1b[K" if on_terminal else f"{line}\n").encode())

    handler = signal.signal(signal.SIGALRM, tell)
    timer = signal.setitimer(signal.ITIMER_REAL, _PATIENCE, 0.5 if on_terminal else 10)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, *timer)
        signal.signal(signal.SIGALRM, handler)
        if on_terminal and time.monotonic() - started >= _PATIENCE:
            os.write(_STDERR, b"\r\x1b[K")


@contextlib.contextmanager
def progress(title: str) -> Iterator[Callable[[int, int], None]]:
    """Yields a function that takes (done, total). There is a bar only on a terminal, and only once there is work."""
    with contextlib.ExitStack() as stack:
        bars: list[tuple[Any, Any]] = []

        def update(done: int, total: int) -> None:
            if not _is_a_terminal():
                return
            if not bars:
                from rich.console import Console
                from rich.progress import MofNCompleteColumn
                from rich.progress import Progress as Bar

                columns = (*Bar.get_default_columns(), MofNCompleteColumn())
                bar = stack.enter_context(Bar(*columns, console=Console(stderr=True), transient=True))
                bars.append((bar, bar.add_task(title)))
            bars[0][0].update(bars[0][1], completed=done, total=total)

        yield update
