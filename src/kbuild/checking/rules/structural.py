"""Findings about a manifest itself, whatever its sources say."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from kbuild.checking.rules.catalog import Severity
from kbuild.checking.rules.diagnostic import Diagnostic, location_of
from kbuild.cuda import commandline, releases, targets
from kbuild.errors import near_misses
from kbuild.project.dependencies import known
from kbuild.project.manifest.globs import is_glob
from kbuild.project.manifest.model import Bound, Entry, Manifest
from kbuild.project.manifest.spans import Pointer, Span
from kbuild.project.sources.reader import Reader
from kbuild.project.sources.text import SourceFile
from kbuild.system import encoding, files


def _finding(
    manifest: Manifest, code: str, entry: Entry | None, at: Pointer | Span, message: str, fix: str
) -> Diagnostic:
    name = entry.name if entry else None
    return Diagnostic.of(code, message, manifest.path, name, location_of(manifest.document, at), fix=fix)


def is_release(bound: Bound | None) -> bool:
    return bound is not None and bound.release is not None and releases.exists(bound.release)


def _of_bound(manifest: Manifest, entry: Entry | None, bound: Bound) -> Iterator[Diagnostic]:
    release, measured = bound.release, releases.known()
    if release is None or not releases.exists(release):
        fix = 'write a release such as "12.9"'
        if release:
            before = max(other for other in measured if other < release)
            fix = f"{before} is followed by {releases.nearest_known(release)}; write the one that you mean, in quotes"
        yield _finding(manifest, "unknown-release", entry, bound.at, f"{bound.text!r} is not a CUDA release", fix)
    elif not measured[0] <= release <= measured[-1]:
        message = f"CUDA {release} is outside the tables, and is treated as {releases.nearest_known(release)}"
        yield _finding(manifest, "release-beyond-tables", entry, bound.at, message, "")


def _of_target(manifest: Manifest, entry: Entry) -> Iterator[Diagnostic]:
    if not targets.is_known(entry.arch):
        may_be_new = targets.parse(entry.arch) and entry.floor and entry.floor > releases.known()[-1]
        message = f"no release up to {releases.known()[-1]} has the target {entry.arch!r}"
        fix = f"write {' or '.join(near_misses(entry.arch, targets.known())) or 'a target such as sm_90a'}"
        at = (*entry.at, "targets" if entry.at[:1] == ("kernels",) else "arch")
        found = _finding(manifest, "unknown-target", entry, at, message, fix)
        yield found._replace(severity=Severity.WARNING) if may_be_new else found
        return
    for words, at in entry.gencodes:
        if commandline.parse(words).virtual_target(entry.arch) is None:
            message = f"{' '.join(words) or 'an empty list of flags'} does not build {entry.arch}"
            yield _finding(manifest, "gencode-mismatch", entry, at, message, f"write {targets.gencode(entry.arch)}")


def _differs_in_line_endings(source: SourceFile | None, digest: str) -> bool:
    return source is not None and files.digest(encoding.to_bytes(source.text.replace("\r\n", "\n"))) == digest.lower()


def _of_dependencies(manifest: Manifest, entries: Sequence[Entry]) -> Iterator[Diagnostic]:
    unknown = {
        at: name
        for entry in entries
        for name, at in entry.depends
        if all(one.name != name for one in entry.dependencies)
    }
    for at, name in unknown.items():
        fix = f"map it to its folders under [tool.kbuild.dependencies], or write one of {', '.join(known.NAMES)}"
        yield _finding(manifest, "unknown-dependency", None, at, f"there is no dependency {name!r}", fix)


def _of_the_formats_owner(manifest: Manifest, entries: Sequence[Entry]) -> Iterator[Diagnostic]:
    selected = {entry.name: entry for entry in entries}
    for one in manifest.format.objections(manifest):
        if one.entry is None or one.entry in selected:
            found = _finding(manifest, one.code, selected.get(one.entry or ""), one.at, one.message, one.fix)
            yield found if one.is_certain else found._replace(severity=Severity.WARNING)


def _of_sources(manifest: Manifest, entry: Entry, reader: Reader) -> Iterator[Diagnostic]:
    for source in entry.sources:
        seen = reader.look(entry.locate(source.path))
        if seen.is_absent and not entry.is_yet_to_be_generated(source.path):
            fix = "restore it, or correct the path, which is relative to the manifest"
            yield _finding(
                manifest,
                "missing-source",
                entry,
                source.at,
                f"{source.path} matches no file" if is_glob(source.path) else f"{source.path} does not exist",
                fix,
            )
        elif seen.digest and source.sha256 is not None and source.sha256.lower() != seen.digest:
            message = f"{source.path} has changed since its digest was recorded"
            fix = "export the package again, or run `kbuild check --fix --update-digests`"
            if _differs_in_line_endings(reader.text_of(entry.locate(source.path)), source.sha256):
                message = f"{source.path} does not match its digest only because it has CRLF line endings"
                fix = "add `* -text` to a .gitattributes beside the manifest, and check the package out again"
            yield _finding(manifest, "digest-mismatch", entry, source.sha256_at, message, fix)


def _of_generated_sources(manifest: Manifest, entries: Sequence[Entry]) -> Iterator[Diagnostic]:
    if waiting := [entry for entry in entries if entry.awaited]:
        count = "1 entry was" if len(waiting) == 1 else f"{len(waiting):,} entries were"
        message = f"{count} not checked, because the build has yet to generate their sources"
        yield _finding(manifest, "not-generated", None, ("generated",), message, "configure the build, and check again")


def _of_toolkit_min(manifest: Manifest, stated: Bound) -> Iterator[Diagnostic]:
    yield from (found for found in _of_bound(manifest, None, stated) if found.severity is Severity.ERROR)
    lowest = min((entry.floor for entry in manifest.entries if entry.floor), default=None)
    sound = all(is_release(bound) for bound in (stated, *(entry.min_cuda for entry in manifest.entries)))
    if sound and stated.release and lowest and stated.release != lowest:
        message = f"requires.cuda_toolkit.min is {stated.release}, but the lowest min_cuda is {lowest}"
        found = _finding(manifest, "toolkit-min-mismatch", None, stated.at, message, f'set it to "{lowest}"')
        if stated.release < lowest:
            yield found._replace(fix=f'set it to "{lowest}" (kbuild check --fix)', needs=lowest)
        else:
            yield found._replace(severity=Severity.WARNING)


def findings(manifest: Manifest, entries: Sequence[Entry], reader: Reader) -> Iterator[Diagnostic]:
    for pointer, span in manifest.document.repeated_keys():
        message = f"the key {pointer[-1]!r} appears twice, and the later value wins"
        yield _finding(manifest, "duplicate-key", None, span, message, "remove one of them")
    names: set[str] = set()
    for entry in manifest.entries:
        if entry.name in names:
            message = f"{entry.name} is the name of an earlier entry too"
            yield _finding(manifest, "duplicate-name", entry, (*entry.at, "name"), message, "rename or remove one")
        names.add(entry.name)
    yield from _of_dependencies(manifest, entries)
    yield from _of_the_formats_owner(manifest, entries)
    if manifest.toolkit_min:
        yield from _of_toolkit_min(manifest, manifest.toolkit_min)
    yield from _of_generated_sources(manifest, entries)
    paths = {
        entry.locate(source.path)
        for entry in manifest.entries
        for source in entry.sources
        if not (entry.generated and entry.is_yet_to_be_generated(source.path))
    }
    sourceless = len(paths) > 1 and all(reader.look(path).is_absent for path in paths)
    if sourceless:
        first = manifest.entries[0].sources[0]
        message = f"none of the manifest's {len(paths)} sources exists, starting with {first.path}"
        fix = "check the source release rather than an installed wheel, or correct the paths"
        yield _finding(manifest, "missing-source", None, first.at, message, fix)
    for entry in entries:
        yield from _of_target(manifest, entry)
        for bound in filter(None, (entry.min_cuda, entry.max_cuda)):
            yield from _of_bound(manifest, entry, bound)
        if entry.max_cuda and entry.floor and entry.ceiling and entry.ceiling < entry.floor:
            message = f"max_cuda {entry.ceiling} is below min_cuda {entry.floor}"
            yield _finding(manifest, "unknown-release", entry, entry.max_cuda.at, message, "correct one of them")
        if not sourceless:
            yield from _of_sources(manifest, entry, reader)
