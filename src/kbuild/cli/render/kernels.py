"""What `explain` shows of a kernel: its targets side by side, and each reason once."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from kbuild.checking.analysis.findings import Cause, Requirement
from kbuild.checking.assess import Assessment
from kbuild.checking.rules.catalog import Severity
from kbuild.checking.rules.diagnostic import Diagnostic
from kbuild.checking.rules.support import Support
from kbuild.cli.render import text
from kbuild.cli.render.style import Style
from kbuild.cuda import releases, targets
from kbuild.cuda.releases import Release, ReleaseSet
from kbuild.project.lock.freshness import Freshness
from kbuild.project.manifest.model import Entry
from kbuild.system import files

_CELL = 5
_DECLARED = "declared"


class _Row(NamedTuple):
    """Targets that agree on all of this share a row."""

    declares: str
    declared: ReleaseSet
    available: ReleaseSet
    support: Support
    proved: ReleaseSet

    @classmethod
    def of(cls, assessment: Assessment) -> _Row:
        entry, declared = assessment.entry, assessment.result.declared
        declares = f"{declared} to {entry.ceiling}" if entry.ceiling else str(declared)
        return cls(
            declares,
            entry.declared_range,
            targets.available(entry.arch),
            Support.of(assessment.requirements),
            assessment.result.proved,
        )

    def mark(self, release: Release) -> tuple[str, str]:
        if release in self.support.doubtful:
            return "?", "warning"
        if release in self.support.builds_on:
            return "OK" if release in self.proved else "ok", "good"
        return ("X" if release in self.proved else "x", "error") if release in self.available else ("-", "dim")


def verdict(support: Support) -> str:
    """It reads on from an entry's name."""
    builds_on, doubtful = support
    if not builds_on:
        return "builds on no CUDA release"
    if doubtful == builds_on:
        return f"may build on CUDA {builds_on}"
    return f"builds on CUDA {builds_on - doubtful}" + (f"; may also on {doubtful}" if doubtful else "")


def _strip(rows: dict[_Row, list[str]], style: Style) -> Iterator[str]:
    """The releases side by side, in as many bands as the terminal needs."""
    labels = [arches[0] if len(arches) == 1 else f"{arches[0]} +{len(arches) - 1}" for arches in rows.values()]
    width, known = max(map(len, (*labels, _DECLARED))), releases.known()
    per_band = max(((style.width or 200) - width - 2) // _CELL, 1)
    for band in (known[start : start + per_band] for start in range(0, len(known), per_band)):
        yield f"  {'CUDA':<{width}}" + "".join(f"{release!s:>{_CELL}}" for release in band)
        for label, row in zip(labels, rows, strict=True):
            marks = map(row.mark, band)
            yield f"  {label:<{width}}" + "".join(style.paint(f"{mark:>{_CELL}}", role) for mark, role in marks)
            if any(release in row.declared for release in band) and len(rows) == 1:
                cells = (" ====" if release in row.declared else " " * _CELL for release in band)
                yield f"  {_DECLARED:<{width}}{''.join(cells)}".rstrip()


def _shared(found: Iterable[tuple[Requirement, str]]) -> dict[Requirement, list[str]]:
    """Each requirement once, with the targets that have it."""
    arches = defaultdict(list)
    first: dict[Requirement, Requirement] = {}
    for requirement, arch in found:
        # Why one is met differs from target to target, and matters to nobody.
        alike = requirement._replace(live_on=releases.NONE)
        arches[first.setdefault(alike if alike.fails_on else alike._replace(reason=""), alike)].append(arch)
    return arches


def _requirement(requirement: Requirement, on: str, entry: Entry, style: Style) -> Iterator[str]:
    if not requirement.fails_on:
        lead, role = f"met{on}: ", "good"
    elif requirement.doubt:
        lead, role = f"may rule out {requirement.fails_on}{on}: ", "warning"
    else:
        lead, role = f"rules out {requirement.fails_on}{on}: ", "error"
    reason = f"{requirement}; {requirement.doubt}" if requirement.doubt else str(requirement)
    yield from style.wrap(lead, reason, role, indent=2)
    if requirement.location:
        yield from text.snippet(
            requirement.location,
            entry.manifest,
            style,
            role,
            text.reached(requirement.chain),
            quotable=entry.quotable_dirs,
        )


def _reasons(assessments: Sequence[Assessment], style: Style) -> Iterator[str]:
    """The strip shows which releases lack a target."""
    found = _shared(
        (one, assessment.entry.arch)
        for assessment in assessments
        for one in assessment.requirements
        if one.kind is not Cause.TARGET
    )
    binding = sorted((one for one in found if one.fails_on), key=lambda one: one.fails_on.lateness, reverse=True)
    met = sorted((one for one in found if not one.fails_on and one.isa), key=lambda one: releases.named(one.isa))
    for requirement in (*binding, *reversed(met)):
        arches = list(dict.fromkeys(found[requirement]))
        on = "" if len(arches) == len(assessments) else f" on {', '.join(arches)}"
        yield from _requirement(requirement, on, assessments[0].entry, style)


def _without_its_cause(diagnostic: Diagnostic) -> Diagnostic:
    """The cause of a wrong declaration has been shown already."""
    if diagnostic.severity is Severity.OFF:
        diagnostic = diagnostic._replace(severity=Severity.NOTE)
    is_shown = diagnostic.declared_at and diagnostic.kind is not Cause.TARGET
    return diagnostic._replace(location=None, cause="") if is_shown else diagnostic


def page(
    assessments: Sequence[Assessment], of_manifest: Sequence[Diagnostic], style: Style, verbose: bool
) -> Iterator[str]:
    """The assessments are of one kernel's entries."""
    first = assessments[0].entry
    rows: dict[_Row, list[str]] = defaultdict(list)
    for assessment in assessments:
        rows[_Row.of(assessment)].append(assessment.entry.arch)
    yield from style.wrap("", f"{files.shown(first.manifest)}#{first.program if len(assessments) > 1 else first.name}")
    for row, arches in rows.items():
        yield from style.wrap("  ", f"{', '.join(arches)}: declares CUDA {row.declares}; {verdict(row.support)}")
    yield from ("", *_strip(rows, style))
    if any(row.proved for row in rows):
        yield from style.wrap("  ", "Capitals are a compiler's verdicts, from kbuild.lock.")
    elif any(one.result.freshness is Freshness.STALE for one in assessments):
        yield from style.wrap("  ", "Its proof in kbuild.lock is stale, so this is from reading alone.")
    yield ""
    if reasons := list(_reasons(assessments, style)):
        yield from (*reasons, "")
    found = [*of_manifest, *(one for assessment in assessments for one in assessment.diagnostics)]
    shown = [_without_its_cause(one) for one in found if verbose or one.severity is not Severity.OFF]
    lines = list(text.diagnostics(shown, style, verbose))
    if any(diagnostic.severity in (Severity.ERROR, Severity.WARNING) for diagnostic in found):
        yield from lines[:-1]
    else:
        yield from (
            *lines,
            style.paint(
                "Every min_cuda holds." if len(rows) > 1 else f"min_cuda {assessments[0].result.declared} holds.",
                "good",
            ),
        )


def scanned(assessment: Assessment, style: Style, everything: bool) -> Iterator[str]:
    """Gives, for `scan`, the verdict and a line for each of the main things that rule out releases."""
    yield from style.wrap("", f"{assessment.entry.name} {verdict(Support.of(assessment.requirements))}")
    binding = [one for one in assessment.requirements if one.fails_on]
    binding.sort(key=lambda one: (bool(one.doubt), -one.fails_on.lateness))
    for one in binding if everything else binding[:3]:
        place = f" ({text.where(one.location)})" if one.location else ""
        yield from style.wrap("  possibly: " if one.doubt else "  ", f"{one}{place}", "warning")
