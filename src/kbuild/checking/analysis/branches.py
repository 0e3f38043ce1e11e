"""Which way each release goes at the conditions around some changed lines."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from kbuild.checking.analysis import boundaries
from kbuild.checking.analysis.settings import Settings
from kbuild.cuda.releases import Release, ReleaseSet
from kbuild.errors import SourceError
from kbuild.project.sources.reader import Reader
from kbuild.project.sources.text import SourceFile

# The conditions that hold, each as its file and its offset.
View = frozenset[tuple[str, int]]


def _guarding(source: SourceFile, spans: Sequence[range]) -> Iterator[range]:
    """The directives whose branch, or a later one of the same `#if`, holds a changed line."""
    directives, following = source.directives, source.next_branch
    for index in following:
        last = index
        while last in following:
            last = following[last]
        if any(span.start <= directives[last].end and directives[index].start < span.stop for span in spans):
            yield range(directives[index].start, directives[index].end + 1)


def views(
    reader: Reader,
    path: str,
    root: str,
    target: str,
    variants: Sequence[tuple[Settings, ReleaseSet]],
    changed: Mapping[str, Sequence[range]],
) -> dict[Release, View]:
    """Returns the conditions that hold on each release, on the device pass and the host pass together."""
    found: dict[Release, set[tuple[str, int]]] = defaultdict(set)
    try:
        guards = {name: list(_guarding(one, spans)) for name, spans in changed.items() if (one := reader.text_of(name))}
        for run in boundaries.passes_of(reader, path, root, target, variants) if any(guards.values()) else ():
            for place, truth, _ in run.tests:
                if any(place.start in guard for guard in guards.get(place.file.path, ())):
                    for release in truth.true_on & run.releases:
                        found[release].add((place.file.path, place.start))
    except (SourceError, RecursionError):
        return {}
    return {release: frozenset(held) for release, held in found.items()}
