"""`init --update`: adds the sources that a manifest lacks and drops those that are gone. Every other byte stays."""

from __future__ import annotations

import json
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from kbuild.adopt import draft
from kbuild.adopt.compilation import Compilation
from kbuild.adopt.draft import Drafted, Drafter
from kbuild.errors import ManifestError
from kbuild.manifest import toml
from kbuild.manifest.document import Document
from kbuild.manifest.edit import Splice, changed
from kbuild.manifest.model import Format, Manifest
from kbuild.manifest.spans import Pointer, Span
from kbuild.sources.includes import Scanner
from kbuild.system import files

_COMMA = re.compile(r"\s*,[ \t]*")
_TABLE_OF_ITS_OWN = re.compile(r"^[ \t]*\[\[?(?!\s*kernels\.)\s*[\w\"']", re.M)


class Update(NamedTuple):
    text: str
    added: list[Drafted]
    removed: list[str]  # sources


def usual_targets(manifest: Manifest) -> tuple[str, ...]:
    by_kernel: dict[Pointer, list[str]] = {}
    for entry in manifest.entries:
        by_kernel.setdefault(entry.at, []).append(entry.arch)
    return next((listed for listed, _ in Counter(map(tuple, by_kernel.values())).most_common(1)), ())


def _without_items(document: Document, at: Pointer, gone: set[int], count: int) -> Iterator[Splice]:
    """Each goes with the comma after it, and the last that stays loses its own if nothing follows any more."""
    text = document.text
    for index in range(count):
        start, end = document.span((*at, index))
        comma = _COMMA.match(text, end)
        if index in gone:
            end = comma.end() if comma else end
            line = text.rfind("\n", 0, start)
            is_alone = not text[line + 1 : start].strip() and text[end : end + 1] in ("\n", "\r")
            yield Splice(Span(line - text.endswith("\r", 0, line) if is_alone else start, end), "")
        elif comma and index < count - 1 and gone >= set(range(index + 1, count)):
            yield Splice(Span(comma.end() - len(comma[0].lstrip()), comma.end()), "")


def _without_table(document: Document, index: int) -> Splice:
    """With the comments inside it and right above it, and not those that lead the next."""
    text, header = document.text, document.span(("kernels", index))
    ends = [document.span(("kernels", index, key)).end for key in document.data["kernels"][index]]
    following = _TABLE_OF_ITS_OWN.search(text, max(ends))
    lines = text[max(ends) : following.start() if following else len(text)].splitlines(keepends=True)
    while following and len(lines) > 1 and lines[-1].lstrip().startswith("#"):
        lines.pop()
    above = text[: header.start].splitlines(keepends=True)
    while above and above[-1].lstrip(" \t").startswith("#"):
        above.pop()
    return Splice(Span(len("".join(above)), max(ends) + len("".join(lines))), "")


def _dropping(manifest: Manifest) -> tuple[str, list[str]]:
    document = manifest.document
    gone = {
        source.at: source.path
        for entry in manifest.entries
        for source in entry.sources
        if not os.path.lexists(entry.locate(source.path))
    }
    splices: list[Splice] = []
    emptied = set()
    for index, kernel in enumerate(document.data["kernels"]):
        at, count = ("kernels", index, "sources"), len(kernel["sources"])
        lost = {n for n in range(count) if (*at, n) in gone}
        if len(lost) == count:
            emptied.add(index)
        elif lost:
            splices += _without_items(document, at, lost, count)
    if _has_tables(document):
        splices += (_without_table(document, index) for index in emptied)
    else:
        splices += _without_items(document, ("kernels",), emptied, len(document.data["kernels"]))
    return changed(document.text, splices), sorted(set(gone.values()))


def _has_tables(document: Document) -> bool:
    """As `[[kernels]]`, rather than as the items of one list."""
    return document.is_toml and not document.has(("kernels",))


def _adding(document: Document, kernels: Sequence[Drafted]) -> str:
    text = document.text
    if _has_tables(document):
        tables = "".join(f"\n{draft.spelled_kernel(kernel)}" for kernel in kernels)
        return (text.rstrip("\r\n") + document.newline if kernels else text) + tables.replace("\n", document.newline)
    spell = toml.value if document.is_toml else lambda table: json.dumps(table, indent=2, ensure_ascii=False)
    items = ",".join(f"\n{spell(kernel.table)}" for kernel in kernels).replace("\n", f"{document.newline}    ")
    count = len(document.data["kernels"])
    end = document.span(("kernels", count - 1)).end if count else document.span(("kernels",)).start + 1
    return text[:end] + ("," if count and kernels else "") + items + text[end:]


def plan(manifest: Manifest, compilations: Sequence[Compilation], drafter: Drafter, *, infer_depends: bool) -> Update:
    document = manifest.document
    if manifest.format is not Format.NATIVE:
        raise ManifestError(f"{files.shown(manifest.path)}: only a kbuild/1 manifest can be updated")
    scanner, used = Scanner(), set[str]()
    for entry in manifest.entries:
        sources = [entry.locate(source.path) for source in entry.sources]
        used.update(map(os.path.realpath, scanner.closure(sources, list(map(entry.locate, entry.include_dirs))).files))
    new = [one for one in compilations if os.path.realpath(one.source) not in used]
    shared = {key: value for key, value in document.data.items() if key != "kernels"}
    tables = drafter.tables(new, {kernel["name"] for kernel in document.data["kernels"]}, infer_depends=infer_depends)
    added = drafter.floors(shared, [draft.without(table, shared) for table in tables])
    text, removed = _dropping(manifest)
    return Update(_adding(Document(document.path, document.encode(text)), added), added, removed)
