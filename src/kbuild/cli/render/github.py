"""Renders a report as GitHub's workflow commands: one for each cause, since GitHub shows only ten of a kind."""

from __future__ import annotations

import os

from kbuild.checking.results import Report
from kbuild.checking.rules.catalog import Severity
from kbuild.cli.render import text
from kbuild.cli.render.style import safe
from kbuild.project.sources.location import Location
from kbuild.system import files
from kbuild.system.privacy import project_of

_NAMED = 10


def from_the_top(path: str) -> str:
    """Names a file as GitHub knows it: from the repository's root, with forward slashes."""
    top = project_of(os.path.join(os.getcwd(), "file"))
    real = os.path.join(os.path.realpath(os.path.dirname(path)), os.path.basename(path))
    return files.portable(files.relative(real, top) if files.is_within(real, top) else files.display_path(path))


def _escaped(line: str, *, in_property: bool = False) -> str:
    line = safe(line).replace("%", "%25")
    return line.replace(":", "%3A").replace(",", "%2C") if in_property else line


def render(report: Report) -> str:
    commands = []
    for first, *others in text.grouped(report.diagnostics):
        level = "notice" if first.severity is Severity.NOTE else first.severity
        path, line, column, _ = first.location or Location(first.manifest, 1, 1)
        place = f"file={_escaped(from_the_top(path), in_property=True)},line={line},col={column}"
        lines = [first.message]
        if first.fix:
            lines.append(f"fix: {first.fix}")
        for diagnostic in others[:_NAMED]:
            lines.append(f"also: {text.selector(diagnostic) if diagnostic.cause else diagnostic.message}")
        if len(others) > _NAMED:
            lines.append(f"and {len(others) - _NAMED:,} more")
        commands.append(f"::{level} {place},title=kbuild {first.code}::{'%0A'.join(map(_escaped, lines))}")
    return "\n".join(commands)
