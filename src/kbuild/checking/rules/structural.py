"""Checks a manifest itself, without analysing its sources."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from kbuild.checking.rules.catalog import Severity
from kbuild.checking.rules.diagnostic import Diagnostic, location_of
from kbuild.cuda import commandline, releases, targets
from kbuild.errors import near_misses
from kbuild.project.dependencies import known
from kbuild.project.manifest import native
from kbuild.project.manifest.globs import is_glob
from kbuild.project.manifest.model import Bound, Entry, Manifest
from kbuild.project.manifest.spans import Pointer, Span
from kbuild.project.sources.reader import Reader
from kbuild.project.sources.text import SourceFile
from kbuild.system import encoding, files


def _diagnostic(
    manifest: Manifest, code: str, entry: Entry | None, at: Pointer | Span, message: str, fix: str
) -> Diagnostic:
    name = entry.name if entry else None
    return Diagnostic.create(code, message, manifest.path, name, location_of(manifest.document, at), fix=fix)


def is_release(bound: Bound | None) -> bool:
    """Tells whether a min_cuda or a max_cuda is given, and names a release that exists."""
    return bound is not None and bound.release is not None and releases.exists(bound.release)


def _check_bound(manifest: Manifest, entry: Entry | None, bound: Bound) -> Iterator[Diagnostic]:
    """Reports a bound that is not a release, or that lies outside the tables."""
    release = bound.release
    known_releases = releases.known()
    if release is None or not releases.exists(release):
        fix = 'write a release such as "12.9"'
        if release:
            previous = max(candidate for candidate in known_releases if candidate < release)
            fix = f"{previous} is followed by {releases.nearest_known(release)}; write the one that you mean, in quotes"
        yield _diagnostic(manifest, "unknown-release", entry, bound.at, f"{bound.text!r} is not a CUDA release", fix)
    elif not known_releases[0] <= release <= known_releases[-1]:
        message = f"CUDA {release} is outside the tables, and is treated as {releases.nearest_known(release)}"
        yield _diagnostic(manifest, "release-beyond-tables", entry, bound.at, message, "")


def _check_range(manifest: Manifest, entry: Entry) -> Iterator[Diagnostic]:
    for bound in (entry.min_cuda, entry.max_cuda):
        if bound:
            yield from _check_bound(manifest, entry, bound)
    if entry.max_cuda and entry.floor and entry.ceiling and entry.ceiling < entry.floor:
        message = f"max_cuda {entry.ceiling} is below min_cuda {entry.floor}"
        yield _diagnostic(manifest, "unknown-release", entry, entry.max_cuda.at, message, "correct one of them")


def _unknown_target(manifest: Manifest, entry: Entry) -> Diagnostic:
    newest = releases.known()[-1]
    message = f"no release up to {newest} has the target {entry.arch!r}"
    suggestion = " or ".join(near_misses(entry.arch, targets.known())) or "a target such as sm_90a"
    is_native = entry.at[:1] == ("kernels",)
    at = native.place_of(manifest.document, entry.at, "targets") if is_native else (*entry.at, "arch")
    diagnostic = _diagnostic(manifest, "unknown-target", entry, at, message, f"write {suggestion}")
    may_be_newer_than_tables = targets.parse(entry.arch) and entry.floor and entry.floor > newest
    return diagnostic._replace(severity=Severity.WARNING) if may_be_newer_than_tables else diagnostic


def _check_target(manifest: Manifest, entry: Entry) -> Iterator[Diagnostic]:
    """Reports an unknown target, or gencode flags that do not build the target."""
    if not targets.is_known(entry.arch):
        yield _unknown_target(manifest, entry)
        return
    for words, at in entry.gencodes:
        if commandline.parse(words).virtual_target(entry.arch) is None:
            message = f"{' '.join(words) or 'an empty list of flags'} does not build {entry.arch}"
            yield _diagnostic(manifest, "gencode-mismatch", entry, at, message, f"write {targets.gencode(entry.arch)}")


def _matches_with_lf_endings(source: SourceFile | None, digest: str) -> bool:
    """Tells whether the source would have this digest if its CRLF line endings were LF."""
    return source is not None and files.digest(encoding.to_bytes(source.text.replace("\r\n", "\n"))) == digest.lower()


def _check_duplicates(manifest: Manifest) -> Iterator[Diagnostic]:
    for pointer, span in manifest.document.repeated_keys():
        message = f"the key {pointer[-1]!r} appears twice, and the later value wins"
        yield _diagnostic(manifest, "duplicate-key", None, span, message, "remove one of them")
    names: set[str] = set()
    for entry in manifest.entries:
        if entry.name in names:
            message = f"{entry.name} is the name of an earlier entry too"
            yield _diagnostic(manifest, "duplicate-name", entry, (*entry.at, "name"), message, "rename or remove one")
        names.add(entry.name)


def _check_dependencies(manifest: Manifest, entries: Sequence[Entry]) -> Iterator[Diagnostic]:
    """Reports each unknown name in a `depends` list once, though many entries may share the list."""
    unknown_names = {}
    for entry in entries:
        for name, at in entry.depends:
            if all(dependency.name != name for dependency in entry.dependencies):
                unknown_names[at] = name
    for at, name in unknown_names.items():
        fix = f"map it to its folders under [tool.kbuild.dependencies], or write one of {', '.join(known.NAMES)}"
        yield _diagnostic(manifest, "unknown-dependency", None, at, f"there is no dependency {name!r}", fix)


def _check_format_rules(manifest: Manifest, entries: Sequence[Entry]) -> Iterator[Diagnostic]:
    """Reports what kbuild can read, but the tool that owns the manifest's format would reject."""
    entries_by_name = {entry.name: entry for entry in entries}
    for problem in manifest.format.find_incompatibilities(manifest):
        if problem.entry is None or problem.entry in entries_by_name:
            entry = entries_by_name.get(problem.entry or "")
            diagnostic = _diagnostic(manifest, problem.code, entry, problem.at, problem.message, problem.fix)
            yield diagnostic if problem.is_certain else diagnostic._replace(severity=Severity.WARNING)


def _check_sources(manifest: Manifest, entry: Entry, reader: Reader) -> Iterator[Diagnostic]:
    """Reports the entry's sources that are missing, or that do not match their recorded digests."""
    for source in entry.sources:
        path = entry.locate(source.path)
        state = reader.look(path)
        if state.is_absent and not entry.is_yet_to_be_generated(source.path):
            message = f"{source.path} matches no file" if is_glob(source.path) else f"{source.path} does not exist"
            fix = "restore it, or correct the path, which is relative to the manifest"
            yield _diagnostic(manifest, "missing-source", entry, source.at, message, fix)
        elif state.digest and source.sha256 is not None and source.sha256.lower() != state.digest:
            message = f"{source.path} has changed since its digest was recorded"
            fix = "export the package again, or run `kbuild check --fix --update-digests`"
            if _matches_with_lf_endings(reader.text_of(path), source.sha256):
                message = f"{source.path} does not match its digest only because it has CRLF line endings"
                fix = "add `* -text` to a .gitattributes beside the manifest, and check the package out again"
            yield _diagnostic(manifest, "digest-mismatch", entry, source.sha256_at, message, fix)


def _check_toolkit_min(manifest: Manifest, toolkit_min: Bound) -> Iterator[Diagnostic]:
    """Reports a requires.cuda_toolkit.min that is not a release, or is not the lowest min_cuda."""
    for diagnostic in _check_bound(manifest, None, toolkit_min):
        if diagnostic.severity is Severity.ERROR:
            yield diagnostic
    if not is_release(toolkit_min) or not all(is_release(entry.min_cuda) for entry in manifest.entries):
        return
    lowest = min((entry.floor for entry in manifest.entries if entry.floor), default=None)
    if toolkit_min.release and lowest and toolkit_min.release != lowest:
        message = f"requires.cuda_toolkit.min is {toolkit_min.release}, but the lowest min_cuda is {lowest}"
        mismatch = _diagnostic(manifest, "toolkit-min-mismatch", None, toolkit_min.at, message, f'set it to "{lowest}"')
        if toolkit_min.release < lowest:
            yield mismatch._replace(fix=f'set it to "{lowest}" (kbuild check --fix)', needs=lowest)
        else:
            yield mismatch._replace(severity=Severity.WARNING)


def _expected_sources(manifest: Manifest) -> set[str]:
    """Returns the paths of the manifest's sources, except the ones that the build has yet to generate."""
    paths = set()
    for entry in manifest.entries:
        for source in entry.sources:
            if not (entry.generated and entry.is_yet_to_be_generated(source.path)):
                paths.add(entry.locate(source.path))
    return paths


def check_manifest(manifest: Manifest, entries: Sequence[Entry], reader: Reader) -> Iterator[Diagnostic]:
    """Reports the problems of the manifest as a whole, and of the given entries of it."""
    yield from _check_duplicates(manifest)
    yield from _check_dependencies(manifest, entries)
    yield from _check_format_rules(manifest, entries)
    if manifest.toolkit_min:
        yield from _check_toolkit_min(manifest, manifest.toolkit_min)
    paths = _expected_sources(manifest)
    lacks_every_source = len(paths) > 1 and all(reader.look(path).is_absent for path in paths)
    if lacks_every_source:
        first_source = manifest.entries[0].sources[0]
        message = f"none of the manifest's {len(paths)} sources exists, starting with {first_source.path}"
        fix = "check the source release rather than an installed wheel, or correct the paths"
        yield _diagnostic(manifest, "missing-source", None, first_source.at, message, fix)
    for entry in entries:
        yield from _check_target(manifest, entry)
        yield from _check_range(manifest, entry)
        if not lacks_every_source:
            yield from _check_sources(manifest, entry, reader)
