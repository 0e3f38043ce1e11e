"""The result of `compile`, as text and as JSON."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from kbuild.cli.render.style import Style, plural, safe
from kbuild.compiling import logs
from kbuild.compiling.results import Built, Status
from kbuild.system import files

_ROLES = {Status.COMPILED: "good", Status.CACHED: "dim", Status.SKIPPED: "warning", Status.FAILED: "error"}
_LISTED = 24
_LOG_LINES = 12


def quoted(log: str, everything: bool) -> Iterator[str]:
    """A compiler's words, set off from ours."""
    lines = (log if everything else logs.without_warnings(log)).strip("\n").splitlines()
    lines = lines if everything else [line for line in lines if line.strip()]
    yield from (f"    | {safe(line.expandtabs(4))}" for line in lines[: None if everything else _LOG_LINES])
    if not everything and len(lines) > _LOG_LINES:
        yield f"    | ... {len(lines) - _LOG_LINES} more lines (--verbose shows them)"


def _resources(results: Sequence[Built], style: Style) -> list[str]:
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


def text(results: Sequence[Built], style: Style, verbose: bool, why: bool) -> Iterator[str]:
    skipped = defaultdict(list)
    for built in results:
        lead = f"{built.status!s:>8} "
        if built.status is Status.SKIPPED:
            skipped[built.reason].append(built.entry.name)
        elif built.status is Status.FAILED:
            yield from style.wrap(lead, f"{built.entry.name}: {built.reason}", "error")
            yield from quoted(built.log, verbose)
        elif verbose or len(results) <= _LISTED or (why and built.why):
            detail = f": {built.why}" if why and built.why else f" -> {', '.join(map(files.shown, built.outputs))}"
            yield style.paint(lead, _ROLES[built.status]) + safe(built.entry.name + detail)
            if verbose:
                yield from quoted(built.log, True)
    for reason, names in skipped.items():
        who = ", ".join(names) if len(names) <= 4 or verbose else f"{names[0]} and {len(names) - 1:,} others"
        yield from style.wrap(" skipped ", f"{who}: {reason}", "warning")
    yield from _resources(results, style)
    counts = Counter(built.status for built in results)
    warnings = sum(logs.count_warnings(built.log) for built in results if built.status is Status.COMPILED)
    line = ", ".join(f"{counts[status]:,} {status}" for status in Status if counts[status])
    if warnings and not verbose:
        line += f"; {plural(warnings, 'compiler warning')} (--verbose shows them)"
    yield f"{line or 'Nothing is in this shard'}."
