"""Results go to stdout; progress and logs go to stderr."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from kbuild.checker.results import Report
from kbuild.report import machine
from kbuild.report.style import Style, safe

REPORT_FORMATS = ("text", "concise", "json", "github", "sarif")


def show(text: str | Iterable[str]) -> None:
    text = text if isinstance(text, str) else "\n".join(text)
    if text:
        encoding = sys.stdout.encoding or "utf-8"
        print(text.encode(encoding, "replace").decode(encoding), flush=True)


def log(message: str) -> None:
    print("\n".join(map(safe, message.split("\n"))), file=sys.stderr, flush=True)


def failure(message: str, *, as_json: bool) -> None:
    log(f"error: {message}")
    if as_json:
        show(machine.dumps({"error": message, "entries": [], "diagnostics": []}))


def show_report(report: Report, output_format: str, verbose: bool) -> None:
    if output_format == "text":
        from kbuild.report import text

        show(text.render(report, Style.of_stdout(), verbose))
    elif output_format == "sarif":
        from kbuild.report import sarif

        show(sarif.render(report))
    elif output_format == "json":
        show(machine.dumps(machine.fields(report)))
    else:
        show(machine.github(report) if output_format == "github" else machine.concise(report))


@contextlib.contextmanager
def progress(title: str) -> Iterator[Callable[[int, int], None]]:
    """Yields a function that takes (done, total). There is a bar only on a terminal, and only once there is work."""
    with contextlib.ExitStack() as stack:
        bars: list[tuple[Any, Any]] = []

        def update(done: int, total: int) -> None:
            if not sys.stderr.isatty():
                return
            if not bars:
                from rich.console import Console
                from rich.progress import MofNCompleteColumn, Progress

                columns = (*Progress.get_default_columns(), MofNCompleteColumn())
                bar = stack.enter_context(Progress(*columns, console=Console(stderr=True), transient=True))
                bars.append((bar, bar.add_task(title)))
            bars[0][0].update(bars[0][1], completed=done, total=total)

        yield update
