"""Results go to stdout; logs go to stderr."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Iterable

from kbuild.checking.fields import report_fields
from kbuild.checking.results import Report
from kbuild.cli import progress
from kbuild.cli.render import github, machine, sarif, text
from kbuild.cli.render.style import Style, safe
from kbuild.errors import KbuildError

REPORT_FORMATS = ("text", "concise", "json", "github", "sarif")


def show(lines: str | Iterable[str]) -> None:
    if whole := lines if isinstance(lines, str) else "\n".join(lines):
        if sys.stdout is None:
            raise KbuildError("stdout is closed; redirect it to /dev/null instead")
        encoding = sys.stdout.encoding or "utf-8"
        progress.clear()
        print(whole.encode(encoding, "replace").decode(encoding), flush=True)


def log(message: str) -> None:
    if sys.stderr is None:
        return
    with contextlib.suppress(OSError):
        progress.clear()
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
        show(machine.dumps(report_fields(report)))
    else:
        show(github.render(report) if output_format == "github" else machine.concise(report))
    if report.left:
        (show if output_format == "text" else log)(text.left_unread(report))
