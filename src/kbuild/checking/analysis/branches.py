"""Finds which branches each release takes at the `#if` conditions around some changed lines."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from kbuild.checking.analysis import boundaries
from kbuild.checking.analysis.settings import Settings
from kbuild.cuda.releases import Release, ReleaseSet
from kbuild.errors import SourceError
from kbuild.project.sources.reader import Reader
from kbuild.project.sources.text import SourceFile

# The conditions that are true on one release, each as the path of its file and its offset.
TrueConditions = frozenset[tuple[str, int]]


def _guarding_directives(source: SourceFile, spans: Sequence[range]) -> Iterator[range]:
    """Yields the offsets of each directive whose branch, or a later branch of the same `#if`, holds a changed line."""
    directives = source.directives
    next_branch = source.next_branch
    for index in next_branch:
        last = index
        while last in next_branch:
            last = next_branch[last]
        if any(span.start <= directives[last].end and directives[index].start < span.stop for span in spans):
            yield range(directives[index].start, directives[index].end + 1)


def true_conditions_by_release(
    reader: Reader,
    path: str,
    root: str,
    target: str,
    variants: Sequence[tuple[Settings, ReleaseSet]],
    changed: Mapping[str, Sequence[range]],
) -> dict[Release, TrueConditions]:
    """Returns the conditions that hold on each release, on the device pass and the host pass together."""
    true_conditions: dict[Release, set[tuple[str, int]]] = defaultdict(set)
    try:
        guards: dict[str, list[range]] = {}
        for changed_path, spans in changed.items():
            if source := reader.text_of(changed_path):
                guards[changed_path] = list(_guarding_directives(source, spans))
        if not any(guards.values()):
            return {}
        for run in boundaries.all_passes(reader, path, root, target, variants):
            for place, result, _ in run.conditions:
                if any(place.start in guard for guard in guards.get(place.file.path, ())):
                    for release in result.true_on & run.releases:
                        true_conditions[release].add((place.file.path, place.start))
    except (SourceError, RecursionError):
        return {}
    return {release: frozenset(places) for release, places in true_conditions.items()}
