"""Works out which releases a whole library builds on, and what blocks the others.

A library is a program or a library that a manifest names under `links` and `linked_into`, or else the whole manifest.
It builds on a release only if each of its entries does.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from kbuild.checking.analysis.findings import Cause, Requirement
from kbuild.checking.entry_result import EntryResult
from kbuild.checking.rules.support import target_requirement
from kbuild.cuda import releases, targets
from kbuild.cuda.releases import ReleaseSet
from kbuild.project.manifest.linking import Links
from kbuild.project.manifest.model import Entry, Manifest
from kbuild.project.sources.location import Location
from kbuild.system import files


class Blocker(NamedTuple):
    """Holds a requirement, and the entries and the sources that it affects."""

    requirement: Requirement
    entries: list[str]
    sources: list[str]  # as the manifest spells them

    @classmethod
    def from_json(cls, value: Any) -> Blocker:
        requirement, entries, sources = value
        return cls(Requirement.from_json(requirement), entries, sources)


class Obstacle(NamedTuple):
    """Describes one cause that blocks some releases of a library, wherever it stands."""

    cause: str
    kind: Cause
    fails_on: ReleaseSet
    doubt: str  # empty if it is certain
    places: list[Location]
    entries: list[str]
    sources: list[str]


def members(manifest: Manifest, entries: Sequence[Entry]) -> dict[str, list[int]]:
    """Returns the indexes in `entries` of each library's. The name is empty for a manifest that names none."""
    if not manifest.links:
        shared_names = {entry.linked_into for entry in manifest.entries}
        name = ", ".join(shared_names.pop()) if len(shared_names) == 1 else ""
        return {name: list(range(len(entries)))}
    indexes = defaultdict(list)
    for index, entry in enumerate(entries):
        indexes[entry.program].append(index)
    return {
        name: sorted(index for kernel in kernels for index in indexes[kernel])
        for name, kernels in Links(manifest).kernels_by_library().items()
    }


class Library:
    """Holds the verdict on one library. Each part is worked out when it is first asked for."""

    def __init__(
        self, manifest: str, name: str, entries: Sequence[EntryResult], blockers: Sequence[Blocker], *, is_loose: bool
    ) -> None:
        """Takes the `blockers` of the whole manifest. `is_loose` says that each entry is built and loaded alone."""
        self.manifest = manifest
        self.link_name = name
        self.entries = entries
        self.is_loose = is_loose
        self._blockers = blockers

    @property
    def name(self) -> str:
        return self.link_name or files.display_path(self.manifest)

    @functools.cached_property
    def builds_on(self) -> ReleaseSet:
        """Returns the releases on which no entry is certain to fail."""
        return releases.intersection(entry.builds_on | entry.left_out_on for entry in self.entries) & self._built_at_all

    @functools.cached_property
    def _built_at_all(self) -> ReleaseSet:
        return releases.union(targets.available(entry.arch) - entry.left_out_on for entry in self.entries)

    @functools.cached_property
    def with_fewer_targets(self) -> ReleaseSet:
        """Returns the other releases on which every kernel builds, once the targets that they lack are dropped."""
        buildable: dict[str, ReleaseSet] = defaultdict(lambda: releases.NONE)
        for entry in self.entries:
            buildable[entry.name.removesuffix(f"_{entry.arch}")] |= entry.builds_on
        failing = releases.union(
            targets.available(entry.arch) - entry.builds_on - entry.left_out_on for entry in self.entries
        )
        return releases.intersection(buildable.values()) - failing - self.builds_on

    @functools.cached_property
    def doubtful(self) -> ReleaseSet:
        """Returns the releases on which an entry may fail, though none is certain to."""
        in_doubt = releases.union(entry.doubtful - entry.left_out_on for entry in self.entries)
        return in_doubt & (self.builds_on | self.with_fewer_targets)

    @property
    def certain(self) -> bool:
        return not self.doubtful & self.builds_on

    @functools.cached_property
    def proved(self) -> ReleaseSet:
        """Returns the releases on which compilers built every entry, or rejected one."""
        built = releases.intersection((entry.proved & entry.builds_on) | entry.left_out_on for entry in self.entries)
        rejected = releases.union(entry.proved - entry.builds_on - entry.left_out_on for entry in self.entries)
        return (built & self.builds_on) | rejected

    def _missing_targets(self) -> Iterator[Obstacle]:
        names = defaultdict(list)
        for entry in self.entries:
            lacking = releases.everything() - targets.available(entry.arch) - (entry.left_out_on & self._built_at_all)
            names[entry.arch, lacking].append(entry.name)
        for (arch, lacking), entry_names in names.items():
            if lacking:
                yield Obstacle(str(target_requirement(arch)), Cause.TARGET, lacking, "", [], entry_names, [])

    def _own_blockers(self) -> Iterator[tuple[Requirement, Blocker]]:
        """Yields the library's blockers, each with the wording of the widest requirement about that subject and place.

        The wording names releases, so it differs between targets that exist on different ones.
        """
        own_names = {entry.name for entry in self.entries}
        blockers = [blocker for blocker in self._blockers if not own_names.isdisjoint(blocker.entries)]
        alike: dict[object, list[Requirement]] = defaultdict(list)
        for blocker in sorted(blockers, key=lambda blocker: -len(blocker.requirement.fails_on)):
            requirement = blocker.requirement
            earlier = alike[requirement.subject, requirement.location, requirement.doubt]
            earlier.append(requirement)
            covering = (
                other
                for other in earlier
                if other is requirement or (other.kind is not Cause.PTX and not requirement.fails_on - other.fails_on)
            )
            yield next(covering), blocker

    def _grouped_blockers(self) -> Iterator[Obstacle]:
        """Joins the blockers that say the same thing in different places."""
        groups = defaultdict(list)
        for requirement, blocker in self._own_blockers():
            groups[str(requirement), requirement.kind, requirement.doubt].append(blocker)
        own_names = {entry.name for entry in self.entries}
        own_sources = {source for entry in self.entries for source in entry.sources}
        for (cause, kind, doubt), blockers in groups.items():
            fails_on = releases.union(blocker.requirement.fails_on for blocker in blockers)
            places = sorted({blocker.requirement.location for blocker in blockers if blocker.requirement.location})
            names = sorted(own_names.intersection(name for blocker in blockers for name in blocker.entries))
            sources = sorted(own_sources.intersection(source for blocker in blockers for source in blocker.sources))
            yield Obstacle(cause, kind, fails_on, doubt, places, names, sources)

    @functools.cached_property
    def obstacles(self) -> list[Obstacle]:
        """Returns what blocks a release or puts it in doubt, with those that affect the most sources first."""
        obstacles = [*self._grouped_blockers(), *self._missing_targets()]
        return sorted(obstacles, key=lambda obstacle: (-len(obstacle.sources), obstacle.cause))
