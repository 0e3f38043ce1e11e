"""The result of `verify`, as text and as JSON."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from kbuild.checking.fields import report_fields
from kbuild.checking.results import Report
from kbuild.cli.render import builds
from kbuild.cli.render.style import Style, plural
from kbuild.cli.render.text import diagnostics
from kbuild.verifying.case import Case
from kbuild.verifying.conclude import true_floor
from kbuild.verifying.trials import Verdict

_MARKS = {Verdict.BUILDS: "ok", Verdict.FAILS: "FAIL", Verdict.PARTIAL: "part", Verdict.UNPROVED: "?"}
_LISTED = 40


def fields(cases: Sequence[Case], report: Report) -> dict[str, Any]:
    result = report_fields(report)
    for item, case in zip(result["entries"], cases, strict=True):
        floor = true_floor(case)
        item["proved_floor"] = floor and str(floor)
        item["left"] = [str(release) for release in sorted(case.left)]
        item["trials"] = [
            {"cuda": str(release), "status": trial.verdict, "reason": trial.reason or None, "cached": trial.cached}
            for release, trial in sorted(case.trials.items())
        ]
    return result


def text(cases: Sequence[Case], report: Report, style: Style, verbose: bool, find: bool) -> Iterator[str]:
    yield from diagnostics(report.diagnostics, style, verbose)
    for case in cases:
        for release, trial in case.trials.items():
            if verbose and trial.log:
                yield from style.wrap("", f"{case.entry.name} on CUDA {release}:")
                yield from builds.quoted(trial.log, True)
    tried = sorted({release for case in cases for release in case.trials})
    if len(cases) <= _LISTED or verbose:
        rows = [["entry", "declared", *map(str, tried), "true floor"]]
        for case in cases:
            marks = [_MARKS[case.trials[release].verdict] if release in case.trials else "" for release in tried]
            rows.append([case.entry.name, str(case.entry.floor or ""), *marks, str(true_floor(case) or "?")])
        yield from (*style.table(rows if find else [row[:-1] for row in rows]), "")
    counts = Counter(trial.verdict for case in cases for trial in case.trials.values())
    words = {
        Verdict.BUILDS: "built",
        Verdict.FAILS: "failed",
        Verdict.PARTIAL: "partly proved",
        Verdict.UNPROVED: "unproved",
    }
    outcomes = ", ".join(f"{counts[status]:,} {word}" for status, word in words.items() if counts[status])
    extent = f"{plural(len(cases), 'entry', 'entries')} on {plural(len(tried), 'release')}"
    yield f"Tried {extent}: {outcomes or 'nothing to try'}."
