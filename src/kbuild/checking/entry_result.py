"""Defines the verdict on one entry."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from kbuild.cuda import releases
from kbuild.cuda.releases import NONE, Release, ReleaseSet
from kbuild.project.lock.freshness import Freshness


class EntryResult(NamedTuple):
    """Says which releases one entry builds on, and how sure that verdict is."""

    manifest: str
    name: str
    arch: str
    declared: str | None
    builds_on: ReleaseSet
    certain: bool
    declared_range: ReleaseSet
    freshness: Freshness = Freshness.NO_LOCK
    proved: ReleaseSet = NONE  # the releases whose verdict comes from a compiler
    is_floor_proved: bool = False
    is_unread: bool = False  # the budget ran out before all its sources were analysed
    doubtful: ReleaseSet = NONE  # the part of `builds_on` that may fail
    left_out_on: ReleaseSet = NONE  # as in `Entry`
    sources: Sequence[str] = ()
    by_host: bool = False
    awaits_generation: bool = False  # it needs files that the project's build has yet to generate

    @property
    def floor(self) -> Release | None:
        return self.builds_on.oldest if self.builds_on else None

    @classmethod
    def from_json(cls, manifest: str, value: Any) -> EntryResult:
        name, arch, declared, builds_on, certain, declared_range, freshness, proved, is_floor_proved, *details = value
        is_unread, doubtful, left_out_on, sources, by_host, awaits_generation = details
        return cls(
            manifest,
            name,
            arch,
            declared,
            releases.decode(builds_on),
            certain,
            releases.decode(declared_range),
            Freshness(freshness),
            releases.decode(proved),
            is_floor_proved,
            is_unread,
            releases.decode(doubtful),
            releases.decode(left_out_on),
            sources,
            by_host,
            awaits_generation,
        )
