"""Rewrites floors and digests in a manifest's text. Every other byte stays."""

from __future__ import annotations

import json
import os
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from kbuild.cuda.releases import Release
from kbuild.errors import ManifestError
from kbuild.external import cake_loader
from kbuild.manifest.document import Document
from kbuild.manifest.load import parse
from kbuild.manifest.model import Entry, Manifest
from kbuild.manifest.spans import Pointer
from kbuild.system import files


class Edit(NamedTuple):
    manifest: Manifest
    text: str
    changes: int

    def diff(self) -> str:
        import difflib

        name = files.shown(self.manifest.path)
        old, new = ([f"{line}\n" for line in text.split("\n")] for text in (self.manifest.document.text, self.text))
        for lines in (old, new):
            last = lines.pop()
            if last != "\n":
                lines.append(f"{last}\\ No newline at end of file\n")
        return "".join(difflib.unified_diff(old, new, f"a/{name}", f"b/{name}"))

    def write(self) -> None:
        document = self.manifest.document
        try:
            if files.read_file(document.path) != document.content:
                raise ManifestError(f"{files.shown(document.path)} changed while kbuild ran; run it again")
            files.write_atomically(os.path.realpath(document.path), document.encode(self.text))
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
        if len(distinct := set(by_target.values())) == 1:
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
    parts, done, changes = [], 0, 0
    for span, at in sorted((document.span(at), at) for at in values if document.span(at) != document.span(at[:-1])):
        parts += [document.text[done : span.start], values[at]]
        done, changes = span.end, changes + 1
    text = "".join(parts) + document.text[done:]
    if changes:
        parse(Document(document.path, document.encode(text)))
    return Edit(manifest, text, changes)
