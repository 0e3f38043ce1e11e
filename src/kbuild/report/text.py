"""The default report: each cause once, with its source lines and the entries that share it."""

from __future__ import annotations

import codecs
import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from kbuild import files
from kbuild.analysis.findings import Location
from kbuild.checker.results import Report
from kbuild.manifest.model import COMMAND_LINE
from kbuild.report.style import Style, plural, safe
from kbuild.rules.diagnostic import Diagnostic

_ORDER = {"error": 0, "warning": 1, "note": 2}
_OTHERS_SHOWN = 3
_WIDEST = 120


def where(location: Location) -> str:
    return f"{files.shown(location.path)}:{location.line}:{location.column}"


def selector(diagnostic: Diagnostic) -> str:
    if diagnostic.manifest.endswith(COMMAND_LINE):
        return diagnostic.entry or ""
    return files.shown(diagnostic.manifest) + f"#{diagnostic.entry}" * bool(diagnostic.entry)


def _line_at(location: Location, project: str) -> str | None:
    if not location.length or not files.is_within(os.path.realpath(location.path), project):
        return None
    try:
        content = files.read_file(location.path)
    except OSError:
        return None
    codec = "utf-16" if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    lines = content.decode(codec, "replace").split("\n", location.line)
    return lines[location.line - 1].rstrip() if location.line <= len(lines) else None


def snippet(location: Location, manifest: str, style: Style, role: str, after: str = "", label: str = "") -> list[str]:
    """The place, its line with the span underlined, and a label."""
    lines = style.wrap("  --> ", where(location) + after, "frame")
    source = _line_at(location, files.project_of(manifest))
    if source is None:
        return lines + (style.wrap("   = ", label, "frame") if label else [])
    gutter = max(len(str(location.line)), 3)
    room = (style.width or _WIDEST) - gutter - 2
    before = safe("|" + source[: location.column - 1].expandtabs(4))[1:]
    rest = safe("|" + source[location.column - 1 :].expandtabs(4))[1:]
    if len(before) > room // 2:
        before = "..." + before[-(room // 3) :]
    if len(before + rest) > room:
        rest = rest[: room - len(before) - 3] + "..."
    marks = " " * len(before) + style.paint("^" * max(min(location.length, len(rest)), 1), role)
    blank = style.paint(" " * gutter + "|", "frame")
    inline = label and (style.width is None or len(before) + location.length + len(label) < room)
    lines += [blank, f"{style.paint(f'{location.line:>{gutter}}|', 'frame')} {safe('|' + before + rest)[1:]}"]
    lines.append(f"{blank} {marks}{' ' + safe(label) if inline else ''}")
    return lines + (style.wrap("   = ", label, "frame") if label and not inline else [])


def reached(chain: Sequence[str]) -> str:
    shown = [*chain[:2], "...", *chain[-2:]] if len(chain) > 5 else chain
    return f", reached from {' -> '.join(shown)}" if chain else ""


def one(diagnostic: Diagnostic, style: Style) -> list[str]:
    role, cause = diagnostic.severity, diagnostic.cause
    headline = diagnostic.message.removesuffix(f": {cause}") if cause else diagnostic.message
    label = cause if headline != diagnostic.message else ""
    lines = style.wrap(f"{role}[{diagnostic.code}]: ", headline, role, indent=2)
    if diagnostic.declared_at and diagnostic.declared_at != diagnostic.location:
        lines += snippet(diagnostic.declared_at, diagnostic.manifest, style, role)
    if diagnostic.location:
        lines += snippet(diagnostic.location, diagnostic.manifest, style, role, reached(diagnostic.chain), label)
    elif label:
        lines += style.wrap("   = ", label, "frame")
    fix = diagnostic.fix.replace("`kbuild verify`", f"`kbuild verify '{selector(diagnostic)}'`")
    return lines + (style.wrap("   = fix: ", fix, "frame") if fix else [])


def _others(group: Sequence[Diagnostic], style: Style, everything: bool) -> Iterator[str]:
    if len(group) <= _OTHERS_SHOWN or everything:
        for diagnostic in group:
            same = diagnostic.cause or not diagnostic.location
            text = (
                selector(diagnostic)
                if same or not diagnostic.location
                else f"{where(diagnostic.location)}: {diagnostic.message}"
            )
            yield from style.wrap("   = also: ", text, "frame")
        return
    counts = Counter(diagnostic.manifest for diagnostic in group)
    some = ", ".join(f"{count} in {files.shown(path)}" for path, count in counts.most_common(2))
    more = f", and more in {plural(len(counts) - 2, 'other manifest')}" if len(counts) > 2 else ""
    yield from style.wrap("   = also: ", f"{len(group):,} more: {some}{more} (--verbose lists them)", "frame")


def diagnostics(found: Sequence[Diagnostic], style: Style, everything: bool = False) -> Iterator[str]:
    groups = defaultdict(list)
    for diagnostic in found:
        groups[_ORDER[diagnostic.severity], diagnostic.code, diagnostic.cause or diagnostic.fix].append(diagnostic)
    for _, (first, *others) in sorted(groups.items(), key=lambda item: (item[0][0], -len(item[1]))):
        yield from one(first, style)
        yield from _others(others, style, everything)
        yield ""


def closing_line(report: Report) -> str:
    manifests = len({entry.manifest for entry in report.entries if not entry.manifest.endswith(COMMAND_LINE)})
    counts = [plural(count, severity) for severity in _ORDER if (count := report.count(severity))]
    fixable = sum(bool(diagnostic.needs) for diagnostic in report.diagnostics)
    line = f"Checked {plural(len(report.entries), 'entry', 'entries')}"
    line += f" in {plural(manifests, 'manifest')}: " if manifests else ": "
    line += ", ".join(counts) or "no findings"
    line += f" ({fixable:,} fixable with --fix)" * bool(fixable)
    return line + f"; {report.baselined:,} more in the baseline" * bool(report.baselined) + "."


def render(report: Report, style: Style, everything: bool = False) -> str:
    return "\n".join([*diagnostics(report.diagnostics, style, everything), *style.wrap("", closing_line(report))])
