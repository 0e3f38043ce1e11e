"""Lists what must change before the entries build on one release, whatever they declare, for `check --cuda`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from kbuild.checking.entry_result import EntryResult
from kbuild.checking.libraries import Blocker
from kbuild.checking.rules.catalog import Severity
from kbuild.checking.rules.diagnostic import Diagnostic
from kbuild.cuda import releases, targets
from kbuild.cuda.releases import Release

# These rules say that an entry cannot be built at all, or that it was not judged in full.
_CODES_FOR_ANY_RELEASE = {
    *("missing-source", "unreadable-source", "unknown-target", "unknown-dependency", "gencode-mismatch"),
    *("duplicate-name", "duplicate-key", "not-generated", "damaged-lock", "foreign-file"),
}


def _blocked(manifest: str, blocker: Blocker, names: Sequence[str], release: Release) -> Iterator[Diagnostic]:
    requirement = blocker.requirement
    for name in names:
        if requirement.doubt:
            code, headline = "possibly-fails", f"{name} may fail on CUDA {release}"
            cause = f"{requirement}; {requirement.doubt}"
            fix = f"settle it with `kbuild verify --cuda {release}`"
        else:
            code, headline = "blocked", f"{name} does not build on CUDA {release}"
            cause = str(requirement)
            fix = ""
        yield Diagnostic.create(code, headline, manifest, name, requirement.location, cause, fix)


def _without_target(entries: Sequence[EntryResult], release: Release) -> Iterator[Diagnostic]:
    """Reports the targets that the release lacks. That is a warning if it leaves nothing to check."""
    skipped = [entry for entry in entries if release not in targets.available(entry.arch)]
    arches = sorted({entry.arch for entry in skipped if release not in entry.left_out_on})
    if arches:
        headline = f"CUDA {release} has no {', '.join(arches)}, so those entries were not checked"
        fix = f"build without {'that target' if len(arches) == 1 else 'those targets'} on CUDA {release}"
        note = Diagnostic.create("missing-target", headline, skipped[0].manifest, None, None, fix=fix)
        yield note._replace(severity=Severity.WARNING) if len(skipped) == len(entries) else note


def to_do(
    release: Release,
    entries: Sequence[EntryResult],
    diagnostics: Sequence[Diagnostic],
    blockers: Mapping[str, Sequence[Blocker]],
) -> list[Diagnostic]:
    """Replaces the diagnostics about declared ranges with each cause that keeps an entry from this release."""
    known_release = releases.nearest_known(release)
    result = [diagnostic for diagnostic in diagnostics if diagnostic.code in _CODES_FOR_ANY_RELEASE]
    selected = {(entry.manifest, entry.name): entry for entry in entries}
    for manifest, manifest_blockers in blockers.items():
        for blocker in manifest_blockers:
            if known_release in blocker.requirement.fails_on:
                names = [name for name in blocker.entries if (manifest, name) in selected]
                result += _blocked(manifest, blocker, names, release)
    if entries and known_release != release:
        headline = f"CUDA {release} is outside the tables, and is treated as {known_release}"
        result.append(Diagnostic.create("release-beyond-tables", headline, entries[0].manifest, None, None))
    return [*result, *_without_target(entries, known_release)]
