"""Renders the result of `profile`, as text and as a trace."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from kbuild.cache.timeline import StepRecord
from kbuild.cli.render.style import Style, duration, plural
from kbuild.cli.render.usage import size
from kbuild.system import files

_ROWS_SHOWN = 8
_MICROSECONDS = 1e6


def _cpu_seconds(records: Sequence[StepRecord]) -> float:
    return sum(record.cpu_seconds for record in records)


def _step_name(record: StepRecord) -> str:
    return " ".join(filter(None, [record.tool, record.target, "(remote)" if record.is_remote else ""]))


def _totals(records: Sequence[StepRecord], field: str) -> list[list[str]]:
    """Returns a row for each source or each tool, the costliest first."""
    groups = defaultdict(list)
    for record in records:
        groups[files.display_path(record.source) if field == "source" else record.tool].append(record)
    ranked = sorted(groups.items(), key=lambda item: -_cpu_seconds(item[1]))
    return [
        [duration(_cpu_seconds(group)), size(max(record.peak_bytes for record in group)), name]
        for name, group in ranked
    ]


def _steps(records: Sequence[StepRecord], field: str) -> list[list[str]]:
    ranked = sorted(records, key=lambda record: -getattr(record, field))
    return [
        [
            duration(record.cpu_seconds),
            size(record.peak_bytes),
            f"{files.display_path(record.source)}: {_step_name(record)}",
        ]
        for record in ranked
    ]


def text(records: Sequence[StepRecord], style: Style, verbose: bool) -> Iterator[str]:
    tables = {
        "tool": _totals(records, "tool"),
        "source": _totals(records, "source"),
        "longest steps": _steps(records, "cpu_seconds"),
        "largest steps": _steps(records, "peak_bytes"),
    }
    for title, rows in tables.items():
        yield from style.table(
            [["CPU time", "peak memory", title], *(rows if verbose else rows[:_ROWS_SHOWN])], frozenset({0, 1})
        )
        yield ""
    wall_seconds = max(record.started_at + record.wall_seconds for record in records) - records[0].started_at
    sources = plural(len({record.source for record in records}), "source")
    summary = f"{plural(len(records), 'step')} of {sources} took {duration(_cpu_seconds(records))} of CPU time"
    yield f"{summary} in {duration(wall_seconds)}."
    if (waited := sum(record.waited_seconds for record in records)) >= 1:
        yield f"Together they waited {duration(waited)} for memory."


def trace(records: Sequence[StepRecord]) -> dict[str, Any]:
    """Returns Chrome's trace events, with each step on the first track that is free when it starts."""
    free_at: list[float] = []
    events = []
    for record in records:
        track = next((index for index, time in enumerate(free_at) if time <= record.started_at), len(free_at))
        free_at[track : track + 1] = [record.started_at + record.wall_seconds]
        events.append(
            {
                "name": f"{os.path.basename(record.source)}: {_step_name(record)}",
                "cat": record.tool,
                "ph": "X",
                "ts": int((record.started_at - records[0].started_at) * _MICROSECONDS),
                "dur": int(record.wall_seconds * _MICROSECONDS),
                "pid": 1,
                "tid": track + 1,
                "args": record._asdict(),
            }
        )
    return {"traceEvents": events, "displayTimeUnit": "ms"}
