"""The result of `compile`, as text and as JSON."""

from __future__ import annotations

import functools
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from kbuild import files
from kbuild.compiler.results import Built
from kbuild.report.style import Style, plural, safe

_ROLES = {"compiled": "good", "cached": "dim", "skipped": "warning", "failed": "error"}
_WARNING = re.compile(r"\bwarning\b\s*(?:#\S+)?\s*:")
_WARNING_BLOCK = re.compile(r"^(?:.*\bwarning\b\s*(?:#\S+)?\s*:|Remark: ).*\n(?:[ \t].*\n|\n)*", re.M)
_LISTED = 24
_LOG_LINES = 12


def fields(results: Sequence[Built], why: bool) -> dict[str, Any]:
    shown = functools.cache(files.shown)
    entries = []
    for built in results:
        entry = built.entry
        item: dict[str, Any] = {"manifest": shown(entry.manifest), "name": entry.name, "arch": entry.arch}
        item |= {"status": built.status, "engine": built.engine, "cuda": built.cuda}
        item["outputs"] = list(map(files.shown, built.outputs))
        item |= {"reason": built.reason} if built.status in ("skipped", "failed") else {}
        item |= {"log": built.log} if built.status == "failed" and built.log else {}
        item |= {"why": built.why} if why and built.why else {}
        item |= {"kernels": [kernel._asdict() for kernel in built.kernels]} if built.kernels is not None else {}
        entries.append(item)
    return {"entries": entries}


def quoted(log: str, everything: bool) -> Iterator[str]:
    """A compiler's words, set off from ours."""
    lines = (log if everything else _WARNING_BLOCK.sub("", log + "\n")).strip("\n").splitlines()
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
        lead = f"{built.status:>8} "
        if built.status == "skipped":
            skipped[built.reason].append(built.entry.name)
        elif built.status == "failed":
            yield from style.wrap(lead, f"{built.entry.name}: {built.reason}", "error")
            yield from quoted(built.log, verbose)
        elif verbose or len(results) <= _LISTED or (why and built.why):
            detail = f": {built.why}" if why and built.why else f" -> {', '.join(map(files.shown, built.outputs))}"
            yield style.paint(lead, _ROLES[built.status]) + safe(built.entry.name + detail)
            yield from quoted(built.log, True) if verbose else ()
    for reason, names in skipped.items():
        who = ", ".join(names) if len(names) <= 4 or verbose else f"{names[0]} and {len(names) - 1:,} others"
        yield from style.wrap(" skipped ", f"{who}: {reason}", "warning")
    yield from _resources(results, style)
    counts = Counter(built.status for built in results)
    warnings = sum(len(_WARNING.findall(built.log)) for built in results if built.status == "compiled")
    line = (
        ", ".join(f"{counts[status]:,} {status}" for status in _ROLES if counts[status]) or "Nothing is in this shard"
    )
    yield (
        line + f"; {plural(warnings, 'compiler warning')} (--verbose shows them)" * bool(warnings and not verbose) + "."
    )
