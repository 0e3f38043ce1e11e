"""Rewrites floors, ceilings and digests in a manifest's text, and keeps every other byte."""

from __future__ import annotations

import json
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from kbuild.cuda import releases
from kbuild.cuda.releases import Release
from kbuild.errors import ManifestError
from kbuild.project.dependencies import cake_loader
from kbuild.project.manifest import toml
from kbuild.project.manifest.document import Document
from kbuild.project.manifest.load import parse
from kbuild.project.manifest.model import Bound, Entry, Manifest
from kbuild.project.manifest.rewrite import Rewriter
from kbuild.project.manifest.spans import Pointer, Span
from kbuild.project.manifest.splices import Splice, apply_splices, diff_hunks
from kbuild.system import files

_PACKAGE_FLOOR = ("general", "cuda", "minver")
# The comment in which `init` gives its reason for a ceiling.
_REASON_FOR_CEILING = re.compile(r"^[ \t]*# (?:sm_\w+(?:, )?)+: max_cuda is .*\n", re.M)


class Edit(NamedTuple):
    """Holds a planned change to a manifest: the new text, and the splices that produced it."""

    manifest: Manifest
    text: str
    splices: Sequence[Splice]
    changes: int  # the number of values that change

    def diff(self) -> str:
        """Returns the edit as a unified diff."""
        name = files.portable(files.display_path(self.manifest.path))
        return "".join([f"--- a/{name}\n+++ b/{name}\n", *diff_hunks(self.manifest.document.text, self.splices)])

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


def _spelled(document: Document, by_target: Mapping[str, str]) -> str:
    """Returns the text of a table of floors."""
    return toml.value(by_target) if document.is_toml else json.dumps(by_target)


def _own_floors(manifest: Manifest, floors: Mapping[str, Release]) -> dict[Pointer, dict[str, str]]:
    """Returns the floors, by target, of each kernel that can no longer share the top level's min_cuda.

    The top level's value is raised only if all the kernels that take it need the same.
    """
    wanted: dict[Pointer, dict[str, str]] = defaultdict(dict)
    distinct: dict[str, set[str]] = defaultdict(set)
    raised = set()
    for entry in manifest.entries:
        if entry.min_cuda and entry.min_cuda.at[0] == "min_cuda":
            new_floor = floors.get(entry.name)
            is_raised = new_floor and entry.floor and new_floor > entry.floor
            wanted[entry.at][entry.arch] = str(new_floor) if is_raised else entry.min_cuda.text
            distinct[entry.arch].add(wanted[entry.at][entry.arch])
            if is_raised:
                raised.add(entry.at)
    if all(len(texts) == 1 for texts in distinct.values()):
        return {}
    return {at: wanted[at] for at in sorted(raised)}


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
        else:
            # One value served several targets, and only some of them need more.
            values[at] = _spelled(document, by_target)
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


def _new_ceilings(manifest: Manifest, ceilings: Mapping[str, Release]) -> dict[Pointer, Release]:
    """Returns the new value of each max_cuda that all the entries that share it can do without."""
    sharers = defaultdict(list)
    for entry in manifest.entries:
        if entry.max_cuda and "max_cuda" in entry.max_cuda.at:
            sharers[entry.max_cuda.at].append(entry.name)
    return {
        at: min(ceilings[name] for name in names)
        for at, names in sharers.items()
        if all(name in ceilings for name in names)
    }


def _remove_reasons(document: Document, table: Pointer) -> list[Splice]:
    """Returns the splices that remove the reasons that `init` gave for the max_cuda of a kernel, or of the top."""
    index = int(table[1]) if table else 0
    start = document.span(("kernels", index - 1, "sources")).end if index else 0
    end = document.span((*table, "max_cuda")).start
    if table and document.text[document.span(table).start] != "{":
        start = document.span(table).start
    return [Splice(Span(*match.span()), "") for match in _REASON_FOR_CEILING.finditer(document.text, start, end)]


def _ceiling_splices(document: Document, new_ceilings: Mapping[Pointer, Release]) -> list[Splice]:
    """Returns the splices that raise these ceilings. One that reaches the newest release is removed."""
    rewriter = Rewriter(document)
    splices = []
    by_table: dict[Pointer, dict[Pointer, Release]] = defaultdict(dict)
    for at, ceiling in new_ceilings.items():
        position = at.index("max_cuda")
        by_table[at[:position]][at[position + 1 :]] = ceiling
    for table, changes in by_table.items():
        old_value = (document.data["kernels"][table[1]] if table else document.data)["max_cuda"]
        texts = {key: str(ceiling) if ceiling < releases.known()[-1] else "" for key, ceiling in changes.items()}
        value: str | dict[str, str]
        if isinstance(old_value, dict):
            by_target = {arch: texts.get((arch,), Bound.from_value(old, ()).text) for arch, old in old_value.items()}
            value = {arch: text for arch, text in by_target.items() if text}
        else:
            value = texts[()]
        overrides_the_top = bool(table) and "max_cuda" in document.data
        if value or overrides_the_top:
            rewriter.set(table, "max_cuda", value or {})
        else:
            rewriter.remove(table, "max_cuda")
        if document.is_toml and not (value and isinstance(value, dict)):
            splices += _remove_reasons(document, table)
    return splices + rewriter.splices


def plan(
    manifest: Manifest,
    floors: Mapping[str, Release],
    refresh_digests_of: frozenset[str] = frozenset(),
    ceilings: Mapping[str, Release] = {},
) -> Edit:
    """Plans an edit that raises each named entry's floor and ceiling, and refreshes digests. It lowers nothing."""
    document = manifest.document
    own_floors = _own_floors(manifest, floors)
    set_apart = {entry.name for entry in manifest.entries if entry.at in own_floors}
    values = _floor_values(manifest, {name: floor for name, floor in floors.items() if name not in set_apart})
    for entry in manifest.entries:
        if entry.name in refresh_digests_of:
            values.update(_digest_values(entry))
    splices = [Splice(document.span(at), text) for at, text in values.items() if document.has(at)]
    if _PACKAGE_FLOOR in values and not document.has(_PACKAGE_FLOOR):
        splices.append(_new_package_floor(document, values[_PACKAGE_FLOOR]))
    new_ceilings = _new_ceilings(manifest, ceilings)
    change_count = len(splices) + len(own_floors) + len(new_ceilings)
    rewriter = Rewriter(document)
    for at, by_target in own_floors.items():
        distinct_floors = set(by_target.values())
        rewriter.set(at, "min_cuda", distinct_floors.pop() if len(distinct_floors) == 1 else by_target)
    splices += [*rewriter.splices, *_ceiling_splices(document, new_ceilings)]
    text = apply_splices(document.text, splices)
    if splices:
        parse(Document(document.path, document.encode(text)))  # raises if the edit broke the manifest
    return Edit(manifest, text, splices, change_count)
