"""Rewrites floors and digests in a manifest's text. Every other byte stays."""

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

_CONTEXT = 3
_PACKAGE_FLOOR = ("general", "cuda", "minver")


class Splice(NamedTuple):
    span: Span
    text: str


def changed(text: str, changes: Iterable[Splice]) -> str:
    parts, done = [], 0
    for span, new in sorted(changes):
        parts += [text[done : span.start], new]
        done = span.end
    return "".join([*parts, text[done:]])


def _lines(text: str) -> list[str]:
    *whole, last = text.split("\n")
    return [f"{line}\n" for line in whole] + ([f"{last}\n\\ No newline at end of file\n"] if last else [])


class Edit(NamedTuple):
    manifest: Manifest
    text: str
    places: Sequence[Splice]

    @property
    def changes(self) -> int:
        return len(self.places)

    def diff(self) -> str:
        """Builds the patch from the known places.

        Comparing the two texts would take quadratic time, since their lines are so alike.
        """
        document, name = self.manifest.document, files.portable(files.shown(self.manifest.path))
        old = _lines(document.text)
        starts = [0, *itertools.accumulate(len(line) + 1 for line in document.text.split("\n"))]
        by_line = defaultdict(list)
        for change in self.places:
            by_line[min(bisect.bisect_right(starts, change.span.start), len(old)) - 1].append(change)
        hunks: list[list[int]] = []
        for number in sorted(by_line):
            if not hunks or number - hunks[-1][-1] > 2 * _CONTEXT + 1:
                hunks.append([])
            hunks[-1].append(number)
        parts, shift = [f"--- a/{name}\n+++ b/{name}\n"], 0
        for hunk in hunks:
            first, last, body, growth = max(hunk[0] - _CONTEXT, 0), min(hunk[-1] + _CONTEXT + 1, len(old)), [], 0
            for number in range(first, last):
                if number not in by_line:
                    body.append(f" {old[number]}")
                    continue
                start = starts[number]
                local = (Splice(Span(span.start - start, span.end - start), text) for span, text in by_line[number])
                new = _lines(changed(document.text[start : starts[number + 1]], local))
                body += [f"-{old[number]}", *(f"+{line}" for line in new)]
                growth += len(new) - 1
            parts += [f"@@ -{first + 1},{last - first} +{first + 1 + shift},{last - first + growth} @@\n", *body]
            shift += growth
        return "".join(parts)

    def write(self) -> None:
        document = self.manifest.document
        try:
            if files.read_file(document.path) != document.content:
                raise ManifestError(f"{files.shown(document.path)} changed while kbuild ran; run it again")
            files.rewrite(document.path, document.encode(self.text))
        except OSError as error:
            raise ManifestError(f"{files.shown(document.path)}: cannot be written: {error.strerror}") from None


def _quoted(document: Document, at: Pointer, value: object) -> str:
    quote = "'" if document.text.startswith("'", document.span(at).start) else '"'
    return f"{quote}{value}{quote}"


def _floor_values(manifest: Manifest, floors: Mapping[str, Release]) -> dict[Pointer, str]:
    document = manifest.document
    sharing: dict[Pointer, dict[str, str]] = defaultdict(dict)
    raised = set()
    lowest = []
    for entry in manifest.entries:
        if entry.min_cuda:
            wanted = floors.get(entry.name) if entry.floor else None
            if wanted and entry.floor and wanted > entry.floor:
                raised.add(entry.min_cuda.at)
                sharing[entry.min_cuda.at][entry.arch] = str(wanted)
                lowest.append(wanted)
            else:
                sharing[entry.min_cuda.at][entry.arch] = entry.min_cuda.text
                if entry.floor:
                    lowest.append(entry.floor)
    values = {}
    for at in raised:
        by_target = sharing[at]
        if not manifest.format.has_a_floor_for_each_target:
            # It has one value for all of a kernel's capabilities, and perhaps for all its kernels.
            names = (entry.name for entry in manifest.entries if entry.min_cuda and entry.min_cuda.at == at)
            values[at] = _quoted(document, at, max(floors[name] for name in names if name in floors))
        elif len(distinct := set(by_target.values())) == 1:
            values[at] = _quoted(document, at, distinct.pop())
        elif document.is_toml:
            # One value served several targets, and only some of them need more.
            values[at] = "{ " + ", ".join(f'{arch} = "{text}"' for arch, text in by_target.items()) + " }"
        else:
            values[at] = json.dumps(by_target)
    stated = manifest.toolkit_min
    if stated and stated.release and lowest and stated.release < min(lowest):
        values[stated.at] = _quoted(document, stated.at, min(lowest))
    return values


def _new_package_floor(document: Document, value: str) -> Splice:
    """For a build.toml that declared none."""
    table = _PACKAGE_FLOOR[:-1]
    if not document.has(table):
        end = len(document.text)
        lead = "" if document.text.endswith("\n") else "\n"
        return Splice(Span(end, end), f"{lead}\n[general.cuda]\nminver = {value}\n".replace("\n", document.newline))
    span = document.span(table)
    if document.text[span.start] == "{":
        return Splice(
            Span(span.start + 1, span.start + 1),
            f" minver = {value}" + ("," if document.data["general"]["cuda"] else ""),
        )
    return Splice(Span(span.end, span.end), f"{document.newline}minver = {value}")


def _digest_values(entry: Entry) -> dict[Pointer, str]:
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
    """Raise each named entry to its floor; none is ever lowered."""
    document = manifest.document
    values = _floor_values(manifest, floors)
    for entry in manifest.entries:
        if entry.name in refresh_digests_of:
            values.update(_digest_values(entry))
    changes = [Splice(document.span(at), text) for at, text in values.items() if document.has(at)]
    if _PACKAGE_FLOOR in values and not document.has(_PACKAGE_FLOOR):
        changes.append(_new_package_floor(document, values[_PACKAGE_FLOOR]))
    text = changed(document.text, changes)
    if changes:
        parse(Document(document.path, document.encode(text)))
    return Edit(manifest, text, changes)
