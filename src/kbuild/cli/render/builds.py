"""Renders the result of `compile` as text."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from kbuild.cli.render.style import Style, duration, plural, safe
from kbuild.compiling import logs
from kbuild.compiling.results import BuildResult, Status
from kbuild.system import files

_ROLES = {Status.COMPILED: "good", Status.CACHED: "dim", Status.SKIPPED: "warning", Status.FAILED: "error"}
_MOST_ENTRIES_LISTED = 24
_MOST_SKIPPED_NAMED = 4
_LOG_LINES = 12


class Detail(NamedTuple):
    """Says how much to show of each entry."""

    verbose: bool
    why: bool  # what changed since it was last built
    paths: bool  # where its outputs are


def quote_log(log: str, verbose: bool) -> Iterator[str]:
    """Yields a compiler's log, set off from kbuild's words: all of it, or the first lines that are not warnings."""
    if verbose:
        lines = log.strip("\n").splitlines()
    else:
        lines = [line for line in logs.without_warnings(log).splitlines() if line.strip()]
    shown = lines if verbose else lines[:_LOG_LINES]
    yield from (f"    | {safe(line.expandtabs(4))}" for line in shown)
    if len(shown) < len(lines):
        yield f"    | ... {len(lines) - len(shown)} more lines (--verbose shows them)"


def _resources(results: Sequence[BuildResult], style: Style) -> list[str]:
    rows = [
        [
            built.entry.name,
            kernel.name,
            str(kernel.registers),
            f"{kernel.spill_stores}/{kernel.spill_loads}",
            str(kernel.stack),
            str(kernel.shared),
        ]
        for built in results
        for kernel in built.kernels or ()
    ]
    heading = ["entry", "kernel", "registers", "spill stores/loads", "stack", "static shared"]
    return [*style.table([heading, *rows], frozenset(range(2, 6))), ""] if rows else []


def _lead(status: Status) -> str:
    return f"{status!s:>8} "


def _success(built: BuildResult, style: Style, detail: Detail) -> Iterator[str]:
    line = built.entry.name
    if detail.why and built.why:
        line += f": {built.why}"
    elif detail.paths:
        line += f" -> {', '.join(map(files.display_path, built.outputs))}"
    yield style.paint(_lead(built.status), _ROLES[built.status]) + safe(line)
    if detail.verbose:
        yield from quote_log(built.log, verbose=True)


def _skipped(results: Sequence[BuildResult], style: Style, verbose: bool) -> Iterator[str]:
    """Yields one line for each reason to skip."""
    names_by_reason = defaultdict(list)
    for built in results:
        if built.status is Status.SKIPPED:
            names_by_reason[built.reason].append(built.entry.name)
    for reason, names in names_by_reason.items():
        if verbose or len(names) <= _MOST_SKIPPED_NAMED:
            entries = ", ".join(names)
        else:
            entries = f"{names[0]} and {len(names) - 1:,} others"
        yield from style.wrap(_lead(Status.SKIPPED), f"{entries}: {reason}", "warning")


def _summary(results: Sequence[BuildResult], verbose: bool) -> str:
    counts = Counter(built.status for built in results)
    summary = ", ".join(f"{counts[status]:,} {status}" for status in Status if counts[status])
    warnings = sum(logs.count_warnings(built.log) for built in results if built.status is Status.COMPILED)
    if warnings and not verbose:
        summary += f"; {plural(warnings, 'compiler warning')} (--verbose shows them)"
    return summary or "Nothing is in this shard"


def text(results: Sequence[BuildResult], style: Style, detail: Detail, seconds: float) -> Iterator[str]:
    """Yields a line for each entry, or only for the failures if there are many, and then a summary."""
    lists_all = detail.verbose or len(results) <= _MOST_ENTRIES_LISTED
    for built in results:
        if built.status is Status.FAILED:
            yield from style.wrap(_lead(built.status), f"{built.entry.name}: {built.reason}", "error")
            yield from quote_log(built.log, detail.verbose)
        elif built.status is Status.SKIPPED:
            continue
        elif lists_all or (detail.why and built.why):
            yield from _success(built, style, detail)
    yield from _skipped(results, style, detail.verbose)
    yield from _resources(results, style)
    yield f"{_summary(results, detail.verbose)}. Took {duration(seconds)}."
