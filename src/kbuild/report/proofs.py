"""The result of `verify`, as text and as JSON."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from kbuild.checker.results import Report
from kbuild.proof.conclude import true_floor
from kbuild.proof.trials import Verdict
from kbuild.proof.verify import Proof
from kbuild.report import builds, machine
from kbuild.report.style import Style, plural
from kbuild.report.text import diagnostics

_MARKS = {Verdict.BUILDS: "ok", Verdict.FAILS: "FAIL", Verdict.PARTIAL: "part", Verdict.UNPROVED: "?"}
_LISTED = 40


def fields(proofs: Sequence[Proof], report: Report) -> dict[str, Any]:
    result = machine.fields(report)
    for item, proof in zip(result["entries"], proofs, strict=True):
        floor = true_floor(proof)
        item["proved_floor"] = floor and str(floor)
        item["trials"] = [
            {"cuda": str(release), "status": trial.verdict, "reason": trial.reason or None, "cached": trial.cached}
            for release, trial in sorted(proof.trials.items())
        ]
    return result


def text(proofs: Sequence[Proof], report: Report, style: Style, verbose: bool, find: bool) -> Iterator[str]:
    yield from diagnostics(report.diagnostics, style, verbose)
    for proof in proofs:
        for release, trial in proof.trials.items():
            if verbose and trial.log:
                yield from style.wrap("", f"{proof.entry.name} on CUDA {release}:")
                yield from builds.quoted(trial.log, True)
    tried = sorted({release for proof in proofs for release in proof.trials})
    if len(proofs) <= _LISTED or verbose:
        rows = [["entry", "declared", *map(str, tried), "true floor"]]
        for proof in proofs:
            marks = [_MARKS[proof.trials[release].verdict] if release in proof.trials else "" for release in tried]
            rows.append([proof.entry.name, str(proof.entry.floor or ""), *marks, str(true_floor(proof) or "?")])
        yield from (*style.table(rows if find else [row[:-1] for row in rows]), "")
    counts = Counter(trial.verdict for proof in proofs for trial in proof.trials.values())
    words = {
        Verdict.BUILDS: "built",
        Verdict.FAILS: "failed",
        Verdict.PARTIAL: "partly proved",
        Verdict.UNPROVED: "unproved",
    }
    outcomes = ", ".join(f"{counts[status]:,} {word}" for status, word in words.items() if counts[status])
    extent = f"{plural(len(proofs), 'entry', 'entries')} on {plural(len(tried), 'release')}"
    yield f"Tried {extent}: {outcomes or 'nothing to try'}."
