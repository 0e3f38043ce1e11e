"""Renders what `explain` shows of a kernel: its targets side by side, and each reason once."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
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
    """Holds what one row of the release strip shows. Targets that agree on all of it share the row."""

    declares: str
    declared: ReleaseSet
    available: ReleaseSet
    support: Support
    proved: ReleaseSet

    @classmethod
    def from_assessment(cls, assessment: Assessment) -> _Row:
        entry = assessment.entry
        declared = assessment.result.declared
        declares = f"{declared} to {entry.ceiling}" if entry.ceiling else str(declared)
        return cls(
            declares,
            entry.declared_range,
            targets.available(entry.arch),
            Support.from_requirements(assessment.requirements),
            assessment.result.proved,
        )

    def mark(self, release: Release) -> tuple[str, str]:
        """Returns a release's mark and the role that colours it."""
        if release in self.support.doubtful:
            return "?", "warning"
        if release in self.support.builds_on:
            return "OK" if release in self.proved else "ok", "good"
        if release in self.available:
            return "X" if release in self.proved else "x", "error"
        return "-", "dim"


def verdict(support: Support) -> str:
    """Returns a phrase to follow an entry's name, such as "builds on CUDA 12.9+"."""
    builds_on, doubtful = support
    if not builds_on:
        return "builds on no CUDA release"
    if doubtful == builds_on:
        return f"may build on CUDA {builds_on}"
    return f"builds on CUDA {builds_on - doubtful}" + (f"; may also on {doubtful}" if doubtful else "")


def strip(
    rows: Mapping[str, Mapping[Release, tuple[str, str]]], style: Style, declared: ReleaseSet = releases.NONE
) -> Iterator[str]:
    """Yields the releases side by side, with each row's marks and their roles, in bands that fit the terminal."""
    width = max(map(len, (*rows, _DECLARED if any(rows) else "CUDA")))
    known = releases.known()
    per_band = max(((style.width or 200) - width - 2) // _CELL, 1)
    for band in (known[start : start + per_band] for start in range(0, len(known), per_band)):
        yield f"  {'CUDA':<{width}}" + "".join(f"{release!s:>{_CELL}}" for release in band)
        for label, marks in rows.items():
            cells = (style.paint(f"{mark:>{_CELL}}", role) for mark, role in (marks[release] for release in band))
            yield f"  {label:<{width}}{''.join(cells)}"
        if any(release in declared for release in band):
            cells = (" ====" if release in declared else " " * _CELL for release in band)
            yield f"  {_DECLARED:<{width}}{''.join(cells)}".rstrip()


def _strip(rows: dict[_Row, list[str]], style: Style) -> Iterator[str]:
    marks = {}
    for row, arches in rows.items():
        label = arches[0] if len(arches) == 1 else f"{arches[0]} +{len(arches) - 1}"
        marks[label] = {release: row.mark(release) for release in releases.known()}
    return strip(marks, style, next(iter(rows)).declared if len(rows) == 1 else releases.NONE)


def _targets_by_requirement(pairs: Iterable[tuple[Requirement, str]]) -> dict[Requirement, list[str]]:
    """Returns each requirement once, with the targets that have it."""
    arches = defaultdict(list)
    first: dict[Requirement, Requirement] = {}
    for requirement, arch in pairs:
        requirement = requirement._replace(live_on=releases.NONE)
        # Why a requirement is met differs from target to target, and matters to nobody.
        identity = requirement if requirement.fails_on else requirement._replace(reason="")
        arches[first.setdefault(identity, requirement)].append(arch)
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
    """Yields the requirements, the most binding first. It leaves out missing targets, which the strip shows."""
    by_requirement = _targets_by_requirement(
        (requirement, assessment.entry.arch)
        for assessment in assessments
        for requirement in assessment.requirements
        if requirement.kind is not Cause.TARGET
    )
    binding = [requirement for requirement in by_requirement if requirement.fails_on]
    binding.sort(key=lambda requirement: requirement.fails_on.lateness, reverse=True)
    met = [requirement for requirement in by_requirement if not requirement.fails_on and requirement.isa]
    met.sort(key=lambda requirement: releases.named(requirement.isa))
    for requirement in (*binding, *reversed(met)):
        arches = list(dict.fromkeys(by_requirement[requirement]))
        on = "" if len(arches) == len(assessments) else f" on {', '.join(arches)}"
        yield from _requirement(requirement, on, assessments[0].entry, style)


def _without_its_cause(diagnostic: Diagnostic) -> Diagnostic:
    """Strips the cause from a finding about a declaration, since the page has shown that cause already."""
    if diagnostic.severity is Severity.OFF:
        diagnostic = diagnostic._replace(severity=Severity.NOTE)
    is_shown = diagnostic.declared_at and diagnostic.kind is not Cause.TARGET
    return diagnostic._replace(location=None, cause="") if is_shown else diagnostic


def page(
    assessments: Sequence[Assessment], manifest_findings: Sequence[Diagnostic], style: Style, verbose: bool
) -> Iterator[str]:
    """Yields the page of one kernel, from the assessments of its entries."""
    first = assessments[0].entry
    rows: dict[_Row, list[str]] = defaultdict(list)
    for assessment in assessments:
        rows[_Row.from_assessment(assessment)].append(assessment.entry.arch)
    yield from style.wrap(
        "", f"{files.display_path(first.manifest)}#{first.program if len(assessments) > 1 else first.name}"
    )
    for row, arches in rows.items():
        yield from style.wrap("  ", f"{', '.join(arches)}: declares CUDA {row.declares}; {verdict(row.support)}")
    yield from ("", *_strip(rows, style))
    if any(row.proved for row in rows):
        yield from style.wrap("  ", "Capitals are a compiler's verdicts, from kbuild.lock.")
    elif any(assessment.result.freshness is Freshness.STALE for assessment in assessments):
        yield from style.wrap("  ", "Its proof in kbuild.lock is stale, so this is from reading alone.")
    yield ""
    if reasons := list(_reasons(assessments, style)):
        yield from (*reasons, "")
    findings = [*manifest_findings, *(finding for assessment in assessments for finding in assessment.diagnostics)]
    shown = [_without_its_cause(finding) for finding in findings if verbose or finding.severity is not Severity.OFF]
    lines = list(text.diagnostics(shown, style, verbose))
    if any(diagnostic.severity in (Severity.ERROR, Severity.WARNING) for diagnostic in findings):
        yield from lines[:-1]
    else:
        yield from lines
        conclusion = "Every min_cuda holds." if len(rows) > 1 else f"min_cuda {assessments[0].result.declared} holds."
        yield style.paint(conclusion, "good")


def scanned(assessment: Assessment, style: Style, verbose: bool) -> Iterator[str]:
    """Gives, for `scan`, the verdict and a line for each of the main things that rule out releases."""
    yield from style.wrap("", f"{assessment.entry.name} {verdict(Support.from_requirements(assessment.requirements))}")
    binding = [requirement for requirement in assessment.requirements if requirement.fails_on]
    binding.sort(key=lambda requirement: (bool(requirement.doubt), -requirement.fails_on.lateness))
    shown = binding if verbose else binding[:3]
    for requirement in shown:
        place = f" ({text.where(requirement.location)})" if requirement.location else ""
        yield from style.wrap("  possibly: " if requirement.doubt else "  ", f"{requirement}{place}", "warning")
