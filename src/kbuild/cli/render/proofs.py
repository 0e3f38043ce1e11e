"""Renders the result of `verify`, as text and as JSON."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from kbuild.checking.fields import report_fields
from kbuild.checking.results import Report
from kbuild.cli.render import builds
from kbuild.cli.render.style import Style, duration, plural
from kbuild.cli.render.text import diagnostics
from kbuild.cuda.releases import Release
from kbuild.verifying.case import Case
from kbuild.verifying.conclude import true_floor
from kbuild.verifying.run import Outcome
from kbuild.verifying.trials import Verdict

_MARKS = {Verdict.BUILDS: "ok", Verdict.FAILS: "FAIL", Verdict.PARTIAL: "part", Verdict.UNPROVED: "?"}
_WORDS = {
    Verdict.BUILDS: "built",
    Verdict.FAILS: "failed",
    Verdict.PARTIAL: "partly proved",
    Verdict.UNPROVED: "unproved",
}
_MOST_ENTRIES_LISTED = 40


def fields(cases: Sequence[Case], report: Report) -> dict[str, Any]:
    """Returns the JSON of `check`, with each entry's trials added."""
    result = report_fields(report)
    for item, case in zip(result["entries"], cases, strict=True):
        floor = true_floor(case)
        item["proved_floor"] = str(floor) if floor else None
        item["left"] = [str(release) for release in sorted(case.over_budget)]
        item["trials"] = [
            {"cuda": str(release), "status": trial.verdict, "reason": trial.reason or None, "cached": trial.cached}
            for release, trial in sorted(case.trials.items())
        ]
    return result


def _logs(cases: Sequence[Case], style: Style) -> Iterator[str]:
    for case in cases:
        for release, trial in case.trials.items():
            if trial.log:
                yield from style.wrap("", f"{case.entry.name} on CUDA {release}:")
                yield from builds.quote_log(trial.log, verbose=True)


def _table(cases: Sequence[Case], tried: Sequence[Release], style: Style, with_floor: bool) -> list[str]:
    rows = [["entry", "declared", *map(str, tried), "true floor"]]
    for case in cases:
        marks = [_MARKS[case.trials[release].verdict] if release in case.trials else "" for release in tried]
        rows.append([case.entry.name, str(case.entry.floor or ""), *marks, str(true_floor(case) or "?")])
    return style.table(rows if with_floor else [row[:-1] for row in rows])


def text(outcome: Outcome, style: Style, seconds: float, *, verbose: bool, find: bool) -> Iterator[str]:
    """Yields the findings, a row for each entry unless there are many, and a summary."""
    cases = outcome.cases
    yield from diagnostics(outcome.report.diagnostics, style, verbose)
    if verbose:
        yield from _logs(cases, style)
    tried = sorted({release for case in cases for release in case.trials})
    if verbose or len(cases) <= _MOST_ENTRIES_LISTED:
        yield from _table(cases, tried, style, with_floor=find)
        yield ""
    counts = Counter(trial.verdict for case in cases for trial in case.trials.values())
    verdicts = ", ".join(f"{counts[verdict]:,} {word}" for verdict, word in _WORDS.items() if counts[verdict])
    extent = f"{plural(len(cases), 'entry', 'entries')} on {plural(len(tried), 'release')}"
    yield f"Tried {extent}: {verdicts or 'nothing to try'}. Took {duration(seconds)}."
