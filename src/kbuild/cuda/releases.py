"""CUDA releases, and sets of them.

A set of releases is an `int` whose bit i stands for `known()[i]`, so intersecting is `&`.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable
from typing import NamedTuple

from kbuild.cuda.tables import table

ReleaseSet = int


class Release(NamedTuple):
    major: int
    minor: int

    def __str__(self) -> str:
        return f"{self.major}.{self.minor}"


@functools.cache
def parse(text: str) -> Release | None:
    """Read "12.9" or "12.9.1"; the patch level plays no part."""
    match = re.fullmatch(r"\s*([0-9]{1,3})\.([0-9]{1,3})(?:\.[0-9]+)*\s*", text)
    return Release(int(match[1]), int(match[2])) if match else None


def named(text: str) -> Release:
    """Like `parse`, for text that is known to be a release."""
    release = parse(text)
    if release is None:
        raise ValueError(f"{text!r} is not a CUDA release")
    return release


@functools.cache
def known() -> tuple[Release, ...]:
    """The releases that the tables were measured on, oldest first."""
    return tuple(map(named, table("releases")["ptx_isa"]))


def exists(release: Release) -> bool:
    """False for a gap in the numbering, such as 12.7. Outside the tables, anything may exist."""
    return release in known() or not known()[0] < release < known()[-1]


def nearest_known(release: Release) -> Release:
    """The release whose verdicts stand for this one."""
    return next((candidate for candidate in known() if candidate >= release), known()[-1])


def ptx_isa(release: Release) -> Release:
    """The highest PTX ISA version that the release assembles."""
    return named(table("releases")["ptx_isa"][str(nearest_known(release))])


def everything() -> ReleaseSet:
    return (1 << len(known())) - 1


@functools.cache
def only(release: Release) -> ReleaseSet:
    return 1 << known().index(nearest_known(release))


def between(low: Release, high: Release | None = None) -> ReleaseSet:
    above = everything() & ~(only(low) - 1)
    return above if high is None else above & (only(high) * 2 - 1)


def union(sets: Iterable[ReleaseSet]) -> ReleaseSet:
    return functools.reduce(int.__or__, sets, 0)


def set_of(releases: Iterable[Release]) -> ReleaseSet:
    return sum({only(release) for release in releases})


@functools.cache
def members(releases: ReleaseSet) -> tuple[Release, ...]:
    return tuple(release for index, release in enumerate(known()) if releases >> index & 1)


def _runs(releases: ReleaseSet) -> list[tuple[Release, Release]]:
    runs: list[tuple[Release, Release]] = []
    for release in members(releases):
        if releases & only(release) >> 1:
            runs[-1] = (runs[-1][0], release)
        else:
            runs.append((release, release))
    return runs


def encode(releases: ReleaseSet) -> str:
    """The spelling in the tables: "11.8-12.1,12.4,13.0-"."""
    return ",".join(
        f"{low}-" if high == known()[-1] else str(low) if low == high else f"{low}-{high}"
        for low, high in _runs(releases)
    )


@functools.cache
def decode(text: str) -> ReleaseSet:
    result = 0
    for run in filter(None, text.split(",")):
        low, dash, high = run.partition("-")
        result |= between(named(low), named(high) if high else None) if dash else only(named(low))
    return result


def describe(releases: ReleaseSet) -> str:
    """The spelling for people: "11.8 to 12.1, 12.4, 13.0 and newer"."""
    parts = [
        f"{low} and newer" if high == known()[-1] else str(low) if low == high else f"{low} to {high}"
        for low, high in _runs(releases)
    ]
    return ", ".join(parts) or "no release"
