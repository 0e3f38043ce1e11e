"""Which releases accept each option of nvcc and ptxas."""

from __future__ import annotations

import functools
from typing import NamedTuple

from kbuild.cuda import releases
from kbuild.cuda.commandline import UNLISTED, Option, record_of
from kbuild.cuda.releases import NONE, ReleaseSet
from kbuild.cuda.tables import table


class Rejection(NamedTuple):
    rejected: ReleaseSet
    inferred: ReleaseSet  # the part of `rejected` that lies between two measured releases which disagree


def with_nvcc() -> ReleaseSet:
    """The releases whose nvcc is to be had without root."""
    return releases.decode(table("flags")["nvcc"]["measured"])


def is_rejected(option: Option) -> bool:
    """Is this a word that every nvcc was seen to refuse?"""
    word = "@file" if option.words[0].startswith("@") else option.words[0]
    return word in table("flags")["nvcc"]["rejected"].split()


def rejection(option: Option, tool: str = "nvcc") -> Rejection:
    """A release whose nvcc cannot be had gets the verdict of the measured ones around it, unless a source says more."""
    if option.name in UNLISTED:
        return Rejection(NONE, NONE)
    record = record_of(tool, option.name)
    measured = releases.decode(table("flags")[tool]["measured"])
    accepted = releases.decode(record.get("values", {}).get(option.value, record["releases"]))
    rejected, inferred = _around(measured, accepted)
    documented = table("flags")[tool].get("documented", {})
    if fact := documented.get(f"{option.name}={option.value}") or documented.get(option.name):
        rejected |= releases.everything().before(releases.named(fact["since"]))
    return Rejection(rejected, inferred)


@functools.cache
def _around(measured: ReleaseSet, accepted: ReleaseSet) -> Rejection:
    rejected, inferred = [], []
    for release in releases.known():
        neighbours = [*measured - measured.after(release)][-1:] + [*measured.since(release)][:1]
        if not all(neighbour in accepted for neighbour in neighbours):
            rejected.append(release)
            if any(neighbour in accepted for neighbour in neighbours):
                inferred.append(release)
    return Rejection(releases.set_of(rejected), releases.set_of(inferred))
