"""Defines CUDA releases and sets of releases."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from kbuild.cuda.tables import table


class Release(NamedTuple):
    """A release is a major and a minor version, such as 12.9. PTX ISA versions use this type too."""

    major: int
    minor: int

    def __str__(self) -> str:
        return f"{self.major}.{self.minor}"


@functools.cache
def parse(text: str) -> Release | None:
    """Parses "12.9" or "12.9.1", ignoring the patch level. Returns None for any other text."""
    match = re.fullmatch(r"\s*([0-9]{1,3})\.([0-9]{1,3})(?:\.[0-9]+)*\s*", text)
    return Release(int(match[1]), int(match[2])) if match else None


def named(text: str) -> Release:
    """Parses text that must be a release, and raises ValueError if it is not."""
    release = parse(text)
    if release is None:
        raise ValueError(f"{text!r} is not a CUDA release")
    return release


@functools.cache
def known() -> tuple[Release, ...]:
    """Returns the releases that the tables were measured on, oldest first."""
    return tuple(map(named, table("releases")["ptx_isa"]))


def exists(release: Release) -> bool:
    """Tells a release from a gap in the numbering, such as 12.7. Outside the tables, anything may exist."""
    return release in known() or not known()[0] < release < known()[-1]


def nearest_known(release: Release) -> Release:
    """Returns the measured release whose verdicts are used for `release`."""
    return next((candidate for candidate in known() if candidate >= release), known()[-1])


def ptx_isa(release: Release) -> Release:
    """Returns the highest PTX ISA version that the release assembles."""
    return named(table("releases")["ptx_isa"][str(nearest_known(release))])


class ReleaseSet:
    """A set of known releases. A release outside the tables stands for the nearest one in them.

    Equal sets are one object, which makes comparing and hashing them as quick as Python allows.
    """

    __slots__ = ("_bits",)

    def __init__(self, bits: int) -> None:
        """Bit i stands for `known()[i]`. Use this module's functions to get one."""
        self._bits = bits

    def __and__(self, other: ReleaseSet) -> ReleaseSet:
        return _SETS[self._bits & other._bits]

    def __or__(self, other: ReleaseSet) -> ReleaseSet:
        return _SETS[self._bits | other._bits]

    def __sub__(self, other: ReleaseSet) -> ReleaseSet:
        return _SETS[self._bits & ~other._bits]

    def __bool__(self) -> bool:
        return self is not NONE

    def __contains__(self, release: Release) -> bool:
        return self._bits & only(release)._bits != 0

    def __iter__(self) -> Iterator[Release]:
        return iter(members(self))

    def __len__(self) -> int:
        return self._bits.bit_count()

    def __reduce__(self) -> tuple[object, ...]:
        return decode, (encode(self),)

    def __repr__(self) -> str:
        return f"ReleaseSet({encode(self)})"

    def __str__(self) -> str:
        """Formats the set for people: "11.8 to 12.1, 12.4, 13.0 and newer"."""
        parts = []
        for low, high in self.runs():
            if high == known()[-1]:
                parts.append(f"{low} and newer")
            elif low == high:
                parts.append(str(low))
            else:
                parts.append(f"{low} to {high}")
        return ", ".join(parts) or "no release"

    @property
    def oldest(self) -> Release:
        """Returns the oldest release. The set must not be empty."""
        return members(self)[0]

    @property
    def newest(self) -> Release:
        """Returns the newest release. The set must not be empty."""
        return members(self)[-1]

    @property
    def lateness(self) -> int:
        """Returns a key that sorts sets by their newest release, then by the one before it, and so on."""
        return self._bits

    def before(self, release: Release) -> ReleaseSet:
        return self - between(release)

    def since(self, release: Release) -> ReleaseSet:
        return self & between(release)

    def after(self, release: Release) -> ReleaseSet:
        return self.since(release) - only(release)

    def runs(self) -> list[tuple[Release, Release]]:
        """Returns the first and the last release of each unbroken range in the set."""
        runs: list[tuple[Release, Release]] = []
        for release in self:
            previous_bit = only(release)._bits >> 1
            if self._bits & previous_bit:
                runs[-1] = (runs[-1][0], release)
            else:
                runs.append((release, release))
        return runs


class _Sets(dict[int, ReleaseSet]):
    """Interns the sets, so that there is one object for each bit pattern."""

    def __missing__(self, bits: int) -> ReleaseSet:
        return self.setdefault(bits, ReleaseSet(bits))


_SETS = _Sets()
NONE = _SETS[0]


@functools.cache
def everything() -> ReleaseSet:
    return _SETS[(1 << len(known())) - 1]


@functools.cache
def only(release: Release) -> ReleaseSet:
    return _SETS[1 << known().index(nearest_known(release))]


@functools.cache
def between(low: Release, high: Release | None = None) -> ReleaseSet:
    """Returns the releases from `low` to `high`, both included. Without `high`, the range has no upper end."""
    first = nearest_known(low)
    last = nearest_known(high or known()[-1])
    return set_of(release for release in known() if first <= release <= last)


def union(sets: Iterable[ReleaseSet]) -> ReleaseSet:
    bits = 0
    for release_set in sets:
        bits |= release_set._bits
    return _SETS[bits]


def intersection(sets: Iterable[ReleaseSet]) -> ReleaseSet:
    bits = everything()._bits
    for release_set in sets:
        bits &= release_set._bits
    return _SETS[bits]


def set_of(releases: Iterable[Release]) -> ReleaseSet:
    return union(map(only, releases))


@functools.cache
def members(releases: ReleaseSet) -> tuple[Release, ...]:
    return tuple(release for release in known() if release in releases)


@functools.cache
def encode(releases: ReleaseSet) -> str:
    """Formats the set for files: "11.8-12.1,12.4,13.0-"."""
    parts = []
    for low, high in releases.runs():
        if high == known()[-1]:
            parts.append(f"{low}-")
        elif low == high:
            parts.append(str(low))
        else:
            parts.append(f"{low}-{high}")
    return ",".join(parts)


@functools.cache
def decode(text: str) -> ReleaseSet:
    """Parses the format that `encode` writes."""
    result = NONE
    for run in filter(None, text.split(",")):
        low, dash, high = run.partition("-")
        if not dash:
            result |= only(named(low))
        else:
            result |= between(named(low), named(high) if high else None)
    return result
