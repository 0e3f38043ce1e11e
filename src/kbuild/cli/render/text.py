"""Renders the default report: each cause once, with its source lines and the entries that share it."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from kbuild.checking.results import Report
from kbuild.checking.rules.catalog import Severity
from kbuild.checking.rules.diagnostic import Diagnostic
from kbuild.cli.render.style import Style, plural, safe
from kbuild.project.manifest.model import COMMAND_LINE
from kbuild.project.sources.location import Location
from kbuild.system import encoding, files
from kbuild.system.privacy import Boundary

_ORDER = (Severity.ERROR, Severity.WARNING, Severity.NOTE)
_OTHERS_SHOWN = 3
_WIDEST = 120
_CUT = "..."


def where(location: Location) -> str:
    return f"{files.display_path(location.path)}:{location.line}:{location.column}"


def selector(diagnostic: Diagnostic) -> str:
    if diagnostic.manifest.endswith(COMMAND_LINE):
        return diagnostic.entry or ""
    return files.display_path(diagnostic.manifest) + (f"#{diagnostic.entry}" if diagnostic.entry else "")


def _line_at(location: Location, boundary: Boundary) -> str | None:
    """Returns the source line at a location, or None if it may not be quoted or cannot be read."""
    if not location.length or not boundary.may_quote(location.path):
        return None
    try:
        content = files.read_file(location.path)
    except OSError:
        return None
    lines = encoding.to_unicode(content).split("\n", location.line)
    return lines[location.line - 1].rstrip() if location.line <= len(lines) else None


def _safe_fragment(text: str) -> str:
    """Does what `safe` does, for text that will not start a line, and so may keep a leading `::`."""
    return safe("|" + text)[1:]


def _around(before: str, rest: str, length: int, room: int) -> tuple[str, str]:
    """Returns a line's two halves, cut to fit so that the span at the start of `rest` has context on both sides."""
    if len(before) + len(rest) <= room:
        return before, rest
    context = (room - min(length, room // 2)) // 2
    keep = max(context, room - len(rest))
    if len(before) > keep:
        before = _CUT + before[len(before) - keep + len(_CUT) :].lstrip()
    if len(before) + len(rest) > room:
        rest = rest[: room - len(before) - len(_CUT)] + _CUT
    return before, rest


def snippet(
    location: Location,
    manifest: str,
    style: Style,
    role: str,
    after: str = "",
    label: str = "",
    quotable: Sequence[str] = (),
) -> list[str]:
    """Returns the place, its line with the span underlined, and a label."""
    lines = style.wrap("  --> ", where(location) + after, "frame")
    source = _line_at(location, Boundary.around(manifest, quotable))
    if source is None:
        return lines + (style.wrap("   = ", label, "frame") if label else [])
    gutter = max(len(str(location.line)), 3)
    room = (style.width or _WIDEST) - gutter - 2
    before = _safe_fragment(source[: location.column - 1].expandtabs(4))
    rest = _safe_fragment(source[location.column - 1 :].expandtabs(4))
    before, rest = _around(before, rest, location.length, room)
    marks = " " * len(before) + style.paint("^" * max(min(location.length, len(rest)), 1), role)
    blank = style.paint(" " * gutter + "|", "frame")
    inline = label and (style.width is None or len(before) + location.length + len(label) < room)
    lines += [blank, f"{style.paint(f'{location.line:>{gutter}}|', 'frame')} {_safe_fragment(before + rest)}"]
    lines.append(f"{blank} {marks}{' ' + safe(label) if inline else ''}")
    return lines + (style.wrap("   = ", label, "frame") if label and not inline else [])


def reached(chain: Sequence[str]) -> str:
    shown = [*chain[:2], "...", *chain[-2:]] if len(chain) > 5 else chain
    return f", reached from {' -> '.join(shown)}" if chain else ""


def _finding(diagnostic: Diagnostic, style: Style) -> list[str]:
    role = diagnostic.severity
    headline, label = (diagnostic.headline, diagnostic.cause) if diagnostic.headline else (diagnostic.cause, "")
    lines = style.wrap(f"{role}[{diagnostic.code}]: ", headline, role, indent=2)
    if diagnostic.declared_at and diagnostic.declared_at != diagnostic.location:
        lines += snippet(diagnostic.declared_at, diagnostic.manifest, style, role)
    if diagnostic.location:
        lines += snippet(
            diagnostic.location, diagnostic.manifest, style, role, reached(diagnostic.chain), label, diagnostic.quotable
        )
    elif label:
        lines += style.wrap("   = ", label, "frame")
    return lines + (style.wrap("   = fix: ", diagnostic.fix, "frame") if diagnostic.fix else [])


def _others(group: Sequence[Diagnostic], style: Style, verbose: bool) -> Iterator[str]:
    if len(group) <= _OTHERS_SHOWN or verbose:
        for diagnostic in group:
            if diagnostic.location and not diagnostic.cause:
                yield from style.wrap("   = also: ", f"{where(diagnostic.location)}: {diagnostic.message}", "frame")
            else:
                yield from style.wrap("   = also: ", selector(diagnostic), "frame")
        return
    manifests = [path for path, _ in Counter(diagnostic.manifest for diagnostic in group).most_common()]
    text = f"{len(group):,} more"
    if all(diagnostic.entry for diagnostic in group):
        text = plural(len(group), "more entry", "more entries")
    if len(manifests) > 1:
        text += f", in {files.display_path(manifests[0])} and {plural(len(manifests) - 1, 'other manifest')}"
    elif not manifests[0].endswith(COMMAND_LINE):
        text += f" of {files.display_path(manifests[0])}"
    yield from style.wrap("   = the same in ", f"{text} (--verbose lists them)", "frame")


def _other_places(first: Diagnostic, others: Sequence[Diagnostic], style: Style) -> Iterator[str]:
    """Lists every other place of one cause, since each has to be edited, and counts the entries."""
    for place in sorted({other.location for other in others if other.location and other.location != first.location}):
        yield from style.wrap("   = also: ", where(place), "frame")
    if count := len({selector(other) for other in others} - {selector(first)}):
        yield from style.wrap("   = the same in ", plural(count, "more entry", "more entries"), "frame")


def grouped(findings: Sequence[Diagnostic]) -> list[list[Diagnostic]]:
    """Groups the findings by cause: the most severe first, and then the commonest."""
    groups = defaultdict(list)
    for diagnostic in findings:
        groups[diagnostic.severity, diagnostic.code, diagnostic.cause or diagnostic.fix].append(diagnostic)
    return sorted(groups.values(), key=lambda group: (_ORDER.index(group[0].severity), -len(group)))


def diagnostics(findings: Sequence[Diagnostic], style: Style, verbose: bool = False) -> Iterator[str]:
    for first, *others in grouped(findings):
        yield from _finding(first, style)
        if first.code == "blocked":
            yield from _other_places(first, others, style)
        else:
            yield from _others(others, style, verbose)
        yield ""


def closing_line(report: Report) -> str:
    manifests = len({entry.manifest for entry in report.entries if not entry.manifest.endswith(COMMAND_LINE)})
    counts = [plural(count, severity) for severity in _ORDER if (count := report.count(severity))]
    fixable = sum(bool(diagnostic.needs or diagnostic.allows) for diagnostic in report.diagnostics)
    line = f"Checked {plural(len(report.entries) - report.unread_count, 'entry', 'entries')}"
    line += f" in {plural(manifests, 'manifest')}: " if manifests else ": "
    line += ", ".join(counts) or "no findings"
    if fixable:
        line += f" ({fixable:,} fixable with --fix)"
    if report.baselined:
        line += f"; {report.baselined:,} more in the baseline"
    return f"{line}."


def left_unread(report: Report) -> str:
    return f"The budget left {plural(report.unread_count, 'entry', 'entries')} unread; `kbuild check` reads them."


def render(report: Report, style: Style, verbose: bool = False) -> str:
    return "\n".join([*diagnostics(report.diagnostics, style, verbose), *style.wrap("", closing_line(report))])
