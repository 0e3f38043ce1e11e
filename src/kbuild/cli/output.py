"""Writes results to stdout, and logs to stderr."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Iterable

from kbuild.checking.fields import report_fields
from kbuild.checking.results import Report
from kbuild.cli.render import github, machine, sarif, text
from kbuild.cli.render.style import Style, safe
from kbuild.errors import KbuildError

REPORT_FORMATS = ("text", "concise", "json", "github", "sarif")


def show(lines: str | Iterable[str]) -> None:
    """Prints a result, with a stand-in for each character that stdout cannot encode."""
    result = lines if isinstance(lines, str) else "\n".join(lines)
    if not result:
        return
    if sys.stdout is None:
        raise KbuildError("stdout is closed; redirect it to /dev/null instead")
    encoding = sys.stdout.encoding or "utf-8"
    print(result.encode(encoding, "replace").decode(encoding), flush=True)


def log(message: str) -> None:
    """Prints a message on stderr. A closed or full stderr does not stop the command."""
    if sys.stderr is None:
        return
    with contextlib.suppress(OSError):
        print("\n".join(map(safe, message.split("\n"))), file=sys.stderr, flush=True)


@functools.cache
def warn(message: str) -> None:
    """Logs a warning, unless the same one was logged before."""
    log(f"warning: {message}")


def failure(message: str, *, as_json: bool) -> None:
    """Reports why the command could not do its job."""
    log(f"error: {message}")
    if as_json and sys.stdout is not None:
        show(machine.dumps({"error": message, "entries": [], "diagnostics": []}))


def show_report(report: Report, output_format: str, verbose: bool) -> None:
    """Prints a report in one of the `REPORT_FORMATS`."""
    if output_format == "text":
        show(text.render(report, Style.of_stdout(), verbose))
    elif output_format == "sarif":
        show(sarif.render(report))
    elif output_format == "json":
        show(machine.dumps(report_fields(report)))
    elif output_format == "markdown":
        from kbuild.cli.render import libraries

        show(libraries.markdown(report))
    elif output_format == "github":
        show(github.render(report))
    else:
        show(machine.concise(report))
    if report.unread_count and output_format == "text":
        show(text.left_unread(report))
    elif report.unread_count:
        log(text.left_unread(report))
