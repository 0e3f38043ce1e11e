"""Says which releases accept each option of nvcc and ptxas."""

from __future__ import annotations

import functools
from typing import NamedTuple

from kbuild.cuda import releases
from kbuild.cuda.commandline import UNLISTED, Option, record_of
from kbuild.cuda.releases import NONE, ReleaseSet
from kbuild.cuda.tables import table


class Rejection(NamedTuple):
    """Holds the releases that reject an option."""

    rejected: ReleaseSet
    inferred: ReleaseSet  # the part of `rejected` that lies between two measured releases which disagree


def with_nvcc() -> ReleaseSet:
    """Returns the releases whose nvcc can be installed without root."""
    return releases.decode(table("flags")["nvcc"]["measured"])


def is_rejected(option: Option) -> bool:
    """Tells whether every measured nvcc refused this word."""
    word = "@file" if option.words[0].startswith("@") else option.words[0]
    return word in table("flags")["nvcc"]["rejected"].split()


def rejection(option: Option, tool: str = "nvcc") -> Rejection:
    """Returns the releases that reject the option.

    A release whose nvcc cannot be installed gets the verdict of the measured releases on either side of it, unless a
    documented source says that the option came later.
    """
    if option.name in UNLISTED:
        return Rejection(NONE, NONE)
    record = record_of(tool, option.name)
    measured = releases.decode(table("flags")[tool]["measured"])
    accepted = releases.decode(record.get("values", {}).get(option.value, record["releases"]))
    rejected, inferred = _from_neighbours(measured, accepted)
    documented = table("flags")[tool].get("documented", {})
    if fact := documented.get(f"{option.name}={option.value}") or documented.get(option.name):
        rejected |= releases.everything().before(releases.named(fact["since"]))
    return Rejection(rejected, inferred)


@functools.cache
def _from_neighbours(measured: ReleaseSet, accepted: ReleaseSet) -> Rejection:
    """Rejects each release unless the nearest measured releases on both sides accept the option."""
    rejected, inferred = [], []
    for release in releases.known():
        at_or_before = list(measured - measured.after(release))
        at_or_after = list(measured.since(release))
        neighbours = at_or_before[-1:] + at_or_after[:1]
        if not all(neighbour in accepted for neighbour in neighbours):
            rejected.append(release)
            if any(neighbour in accepted for neighbour in neighbours):
                inferred.append(release)
    return Rejection(releases.set_of(rejected), releases.set_of(inferred))
