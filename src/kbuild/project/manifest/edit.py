"""Rewrites floors and digests in a manifest's text, and keeps every other byte."""

from __future__ import annotations

import bisect
import itertools
import json
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from kbuild.cuda.releases import Release
from kbuild.errors import ManifestError
from kbuild.project.dependencies import cake_loader
from kbuild.project.manifest.document import Document
from kbuild.project.manifest.load import parse
from kbuild.project.manifest.model import Entry, Manifest
from kbuild.project.manifest.spans import Pointer, Span
from kbuild.system import files

_CONTEXT_LINES = 3
_PACKAGE_FLOOR = ("general", "cuda", "minver")


class Splice(NamedTuple):
    """Replaces a span of text with new text. An empty span makes it an insertion."""

    span: Span
    text: str


def apply_splices(text: str, splices: Iterable[Splice]) -> str:
    """Returns the text with the splices applied. They must not overlap."""
    parts = []
    copied_to = 0
    for span, replacement in sorted(splices):
        parts += [text[copied_to : span.start], replacement]
        copied_to = span.end
    return "".join([*parts, text[copied_to:]])


def _diff_lines(text: str) -> list[str]:
    """Splits text into lines for a unified diff, which marks a last line that has no newline."""
    *complete_lines, last_line = text.split("\n")
    lines = [f"{line}\n" for line in complete_lines]
    if last_line:
        lines.append(f"{last_line}\n\\ No newline at end of file\n")
    return lines


def _group_into_hunks(line_numbers: Iterable[int]) -> list[list[int]]:
    """Groups changed lines whose context lines touch or overlap."""
    hunks: list[list[int]] = []
    for number in sorted(line_numbers):
        if not hunks or number - hunks[-1][-1] > 2 * _CONTEXT_LINES + 1:
            hunks.append([])
        hunks[-1].append(number)
    return hunks


class Edit(NamedTuple):
    """Holds a planned change to a manifest: the new text, and the splices that produced it."""

    manifest: Manifest
    text: str
    splices: Sequence[Splice]

    @property
    def changes(self) -> int:
        """Returns the number of values that change."""
        return len(self.splices)

    def diff(self) -> str:
        """Returns the edit as a unified diff.

        It is built from the splices. Comparing the two texts would take quadratic time, since their lines are so alike.
        """
        text = self.manifest.document.text
        name = files.portable(files.display_path(self.manifest.path))
        old_lines = _diff_lines(text)
        line_starts = [0, *itertools.accumulate(len(line) + 1 for line in text.split("\n"))]
        splices_by_line = defaultdict(list)  # with spans relative to the start of the line
        for span, replacement in self.splices:
            number = min(bisect.bisect_right(line_starts, span.start), len(old_lines)) - 1
            start = line_starts[number]
            splices_by_line[number].append(Splice(Span(span.start - start, span.end - start), replacement))
        parts = [f"--- a/{name}\n+++ b/{name}\n"]
        shift = 0  # the number of lines that earlier hunks added
        for hunk in _group_into_hunks(splices_by_line):
            first = max(hunk[0] - _CONTEXT_LINES, 0)
            last = min(hunk[-1] + _CONTEXT_LINES + 1, len(old_lines))
            body = []
            growth = 0
            for number in range(first, last):
                if number not in splices_by_line:
                    body.append(f" {old_lines[number]}")
                    continue
                old_line = text[line_starts[number] : line_starts[number + 1]]
                new_lines = _diff_lines(apply_splices(old_line, splices_by_line[number]))
                body += [f"-{old_lines[number]}", *(f"+{line}" for line in new_lines)]
                growth += len(new_lines) - 1
            parts += [f"@@ -{first + 1},{last - first} +{first + 1 + shift},{last - first + growth} @@\n", *body]
            shift += growth
        return "".join(parts)

    def write(self) -> None:
        """Writes the new text, or raises ManifestError if the file has changed since it was read."""
        document = self.manifest.document
        try:
            if files.read_file(document.path) != document.content:
                raise ManifestError(f"{files.display_path(document.path)} changed while kbuild ran; run it again")
            files.rewrite(document.path, document.encode(self.text))
        except OSError as error:
            raise ManifestError(f"{files.display_path(document.path)}: cannot be written: {error.strerror}") from None


def _quoted(document: Document, at: Pointer, value: object) -> str:
    """Returns the value in the kind of quotes that the manifest uses at this place."""
    quote = "'" if document.text.startswith("'", document.span(at).start) else '"'
    return f"{quote}{value}{quote}"


def _floor_values(manifest: Manifest, floors: Mapping[str, Release]) -> dict[Pointer, str]:
    """Returns the new text of each manifest value that must change for the named entries to get these floors."""
    document = manifest.document
    floors_at: dict[Pointer, dict[str, str]] = defaultdict(dict)  # by target, since targets may share one value
    raised_at = set()
    resulting_floors = []
    for entry in manifest.entries:
        if not entry.min_cuda:
            continue
        new_floor = floors.get(entry.name)
        if new_floor and entry.floor and new_floor > entry.floor:
            raised_at.add(entry.min_cuda.at)
            floors_at[entry.min_cuda.at][entry.arch] = str(new_floor)
            resulting_floors.append(new_floor)
        else:
            floors_at[entry.min_cuda.at][entry.arch] = entry.min_cuda.text
            if entry.floor:
                resulting_floors.append(entry.floor)
    values = {}
    for at in raised_at:
        by_target = floors_at[at]
        if not manifest.format.has_a_floor_for_each_target:
            # The format has one value for all of a kernel's capabilities, and perhaps for all kernels.
            names = (entry.name for entry in manifest.entries if entry.min_cuda and entry.min_cuda.at == at)
            values[at] = _quoted(document, at, max(floors[name] for name in names if name in floors))
        elif len(distinct_floors := set(by_target.values())) == 1:
            values[at] = _quoted(document, at, distinct_floors.pop())
        elif document.is_toml:
            # One value served several targets, and only some of them need more.
            values[at] = "{ " + ", ".join(f'{arch} = "{text}"' for arch, text in by_target.items()) + " }"
        else:
            values[at] = json.dumps(by_target)
    toolkit_min = manifest.toolkit_min
    if toolkit_min and toolkit_min.release and resulting_floors and toolkit_min.release < min(resulting_floors):
        values[toolkit_min.at] = _quoted(document, toolkit_min.at, min(resulting_floors))
    return values


def _new_package_floor(document: Document, value: str) -> Splice:
    """Returns the splice that adds `general.cuda.minver` to a build.toml that declares no floor."""
    table = _PACKAGE_FLOOR[:-1]
    if not document.has(table):
        end = len(document.text)
        lead = "" if document.text.endswith("\n") else "\n"
        return Splice(Span(end, end), f"{lead}\n[general.cuda]\nminver = {value}\n".replace("\n", document.newline))
    span = document.span(table)
    if document.text[span.start] == "{":
        comma = "," if document.data["general"]["cuda"] else ""
        return Splice(Span(span.start + 1, span.start + 1), f" minver = {value}{comma}")
    return Splice(Span(span.end, span.end), f"{document.newline}minver = {value}")


def _digest_values(entry: Entry) -> dict[Pointer, str]:
    """Returns the new text of each outdated source digest and, if there is one, of the closure digest."""
    values = {}
    digests = []
    for source in entry.sources:
        digest = files.digest_of(entry.locate(source.path)) or source.sha256 or ""
        digests.append(digest)
        if source.sha256 is not None and source.sha256.lower() != digest:
            values[source.sha256_at] = f'"{digest}"'
    if values:
        values[(*entry.at, "closure_sha256")] = f'"{cake_loader.closure_digest(digests)}"'
    return values


def plan(manifest: Manifest, floors: Mapping[str, Release], refresh_digests_of: frozenset[str] = frozenset()) -> Edit:
    """Plans an edit that raises each named entry to its floor, and refreshes digests. It never lowers a floor."""
    document = manifest.document
    values = _floor_values(manifest, floors)
    for entry in manifest.entries:
        if entry.name in refresh_digests_of:
            values.update(_digest_values(entry))
    splices = [Splice(document.span(at), text) for at, text in values.items() if document.has(at)]
    if _PACKAGE_FLOOR in values and not document.has(_PACKAGE_FLOOR):
        splices.append(_new_package_floor(document, values[_PACKAGE_FLOOR]))
    text = apply_splices(document.text, splices)
    if splices:
        parse(Document(document.path, document.encode(text)))  # raises if the edit broke the manifest
    return Edit(manifest, text, splices)
