"""Renders which releases each library builds on, and what blocks the others."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence

from kbuild.checking.analysis.findings import Cause
from kbuild.checking.libraries import Library, Obstacle
from kbuild.checking.results import Report
from kbuild.checking.rules.support import Support
from kbuild.cli.render import kernels, text
from kbuild.cli.render.style import Style, plural, safe
from kbuild.cuda import releases, targets
from kbuild.cuda.releases import Release, ReleaseSet
from kbuild.system import files

_PLACES_SHOWN = 3
_NAMES_SHOWN = 3
_CAUSES_SHOWN = 20
_MARKDOWN_MARKS = {"ok": "yes", "?": "maybe", "x": "no"}


def _mark(library: Library, release: Release) -> tuple[str, str]:
    """Returns a release's mark and the role that colours it."""
    if release in library.with_fewer_targets:
        return "~", "warning"
    if release in library.doubtful:
        return "?", "warning"
    if release in library.builds_on:
        return "OK" if release in library.proved else "ok", "good"
    return "X" if release in library.proved else "x", "error"


def _alike(libraries: Sequence[Library]) -> list[list[Library]]:
    """Groups the libraries that have the same marks and obstacles. A library comes before the programs that hold it."""
    groups = defaultdict(list)
    for library in sorted(libraries, key=lambda library: len(library.entries)):
        marks = tuple(_mark(library, release) for release in releases.known())
        causes = frozenset((obstacle.cause, *obstacle.places) for obstacle in library.obstacles)
        groups[library.manifest, marks, causes].append(library)
    return list(groups.values())


def _names(group: Sequence[Library]) -> str:
    shown = ", ".join(library.name for library in group[:_NAMES_SHOWN])
    return shown + (f" and {plural(len(group) - _NAMES_SHOWN, 'other')}" if len(group) > _NAMES_SHOWN else "")


def _targets_missing_on(library: Library, missing: ReleaseSet) -> str:
    arches = {entry.arch for entry in library.entries if missing - targets.available(entry.arch) - entry.left_out_on}
    return ", ".join(arch for arch in targets.known() if arch in arches)


def _answer(group: Sequence[Library]) -> str:
    library = group[0]
    verdict = kernels.verdict(Support(library.builds_on, library.doubtful & library.builds_on))
    line = f"{_names(group)}: {verdict}"
    for first, last in library.with_fewer_targets.runs():
        run = releases.between(first, last)
        line += f"; without {_targets_missing_on(library, run)}, {'perhaps ' if run & library.doubtful else ''}on {run}"
    return f"{line}."


def answers(libraries: Sequence[Library]) -> list[str]:
    """Returns a line for each distinct verdict."""
    groups: dict[object, list[Library]] = defaultdict(list)
    for group in _alike(libraries):
        library = group[0]
        groups[library.builds_on, library.doubtful, library.with_fewer_targets] += group
    return [safe(_answer(group)) for group in groups.values()]


def _places(obstacle: Obstacle, verbose: bool) -> str:
    places = list(dict.fromkeys(f"{files.display_path(place.path)}:{place.line}" for place in obstacle.places))
    if verbose or len(places) <= _PLACES_SHOWN:
        return ", ".join(places)
    return f"{', '.join(places[:_PLACES_SHOWN])} and {len(places) - _PLACES_SHOWN:,} more"


def _sections(library: Library) -> list[tuple[str, str, list[Obstacle]]]:
    """Returns a heading, a role and the obstacles for each range of releases: the newest first, and doubts last."""
    groups = defaultdict(list)
    for obstacle in library.obstacles:
        groups[bool(obstacle.doubt), obstacle.fails_on].append(obstacle)
    sections = []
    for is_doubt, failing in sorted(groups, key=lambda key: (key[0], -key[1].lateness)):
        heading = f"CUDA {failing} {'may be' if is_doubt else 'is'} blocked by"
        sections.append((heading, "warning" if is_doubt else "error", groups[is_doubt, failing]))
    return sections


def _cause(obstacle: Obstacle) -> str:
    cause = f"{obstacle.cause}; {obstacle.doubt}" if obstacle.doubt else obstacle.cause
    return cause if obstacle.kind is Cause.TARGET else f"{cause} ({plural(len(obstacle.sources), 'source')})"


def _page(group: Sequence[Library], style: Style, verbose: bool) -> Iterator[str]:
    library = group[0]
    yield from style.wrap("", _answer(group))
    marks = {release: _mark(library, release) for release in releases.known()}
    yield from ("", *kernels.strip({"": marks}, style))
    if library.with_fewer_targets:
        yield from style.wrap("  ", "~ builds once the targets that the release lacks are dropped.")
    if library.proved:
        yield from style.wrap("  ", "Capitals are the compilers' verdicts, from kbuild.lock.")
    for heading, role, obstacles in _sections(library):
        yield from ("", style.paint(f"{heading}:", role))
        shown = obstacles if verbose else obstacles[:_CAUSES_SHOWN]
        for obstacle in shown:
            yield from style.wrap("  ", _cause(obstacle), indent=4)
            if obstacle.places:
                yield from style.wrap("    at ", _places(obstacle, verbose), "frame", indent=7)
        if len(shown) < len(obstacles):
            yield f"  and {plural(len(obstacles) - len(shown), 'other cause')} (--verbose lists them)"


def page(report: Report, declared_wrongly: int, style: Style, verbose: bool) -> Iterator[str]:
    """Yields each library's row of releases with its obstacles, the findings, and how many entries declare too much."""
    for group in _alike(report.libraries):
        yield from (*_page(group, style, verbose), "")
    yield from text.diagnostics(report.diagnostics, style, verbose)
    if declared_wrongly:
        count = plural(declared_wrongly, "entry declares", "entries declare")
        yield from style.wrap("", f"{count} a release that is blocked; `kbuild check` says which.")
    if any(library.builds_on - library.proved for library in report.libraries):
        yield from style.wrap(
            "", "Small letters are from reading. `kbuild verify --lock` has the compilers confirm them."
        )


def _plain(words: str) -> str:
    """Returns text that Markdown shows as it is."""
    return re.sub(r"([\\`*_\[\]<>|&~$@#!]|(?<=www)\.|:(?=//))", r"\\\1", safe(words))


def markdown(report: Report) -> Iterator[str]:
    """Yields a table of the releases that each library builds on, and a list of the report's findings."""
    groups = _alike(report.libraries)
    if groups:
        yield f"| CUDA | {' | '.join(_plain(_names(group)) for group in groups)} |"
        yield "|---" * (len(groups) + 1) + "|"
        rows: list[tuple[list[Release], list[str]]] = []
        for release in releases.known():
            cells = [_markdown_cell(group[0], release) for group in groups]
            if rows and rows[-1][1] == cells:
                rows[-1][0].append(release)
            else:
                rows.append(([release], cells))
        for run, cells in reversed(rows):
            yield f"| {run[0]}{f' to {run[-1]}' if len(run) > 1 else ''} | {' | '.join(cells)} |"
    if report.diagnostics:
        yield ""
    for first, *others in text.grouped(report.diagnostics):
        places = dict.fromkeys(text.where(finding.location) for finding in (first, *others) if finding.location)
        at = f" ({', '.join(places)})" if places else ""
        yield f"- **{first.severity}:** {_plain((first.cause if others and first.cause else first.message) + at)}"


def _markdown_cell(library: Library, release: Release) -> str:
    mark, _ = _mark(library, release)
    if mark == "~":
        word = "maybe" if release in library.doubtful else "yes"
        return f"{word}, without {_plain(_targets_missing_on(library, releases.only(release)))}"
    return _MARKDOWN_MARKS[mark.lower()] + (" (compiled)" if mark == "OK" else "")
