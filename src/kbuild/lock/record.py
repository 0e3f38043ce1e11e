"""What the lock says of one entry."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from kbuild.analysis.findings import Location, Requirement
from kbuild.cuda import flags, releases, targets
from kbuild.cuda.releases import NONE, ReleaseSet
from kbuild.manifest.model import Entry
from kbuild.system.files import digest

_SETS = ("built", "partly", "inferred", "unsure")


def tag(doubt: Requirement) -> str:
    """A short name for a doubt, which outlasts edits that move it."""
    return digest(str(doubt).encode(errors="surrogatepass"))[:4]


def _spelled(where: ReleaseSet) -> str:
    """Every range is closed: the file says nothing of releases that come later."""
    return ",".join(str(low) if low == high else f"{low}-{high}" for low, high in where.runs())


def _text(table: Mapping[str, Any], key: str) -> str:
    if not isinstance(value := table.get(key, ""), str):
        raise ValueError(f"{key} is not a string")
    return value


def _releases(table: Mapping[str, Any], key: str) -> ReleaseSet:
    """Less those that only a newer kbuild knows."""
    runs = [list(map(releases.named, run.split("-", 1))) for run in _text(table, key).split(",") if run]
    return releases.set_of(release for release in releases.known() if any(run[0] <= release <= run[-1] for run in runs))


class Fault(NamedTuple):
    """Releases that fail for one reason."""

    on: ReleaseSet  # a compiler said so
    inferred: ReleaseSet  # reading says so, and no compiler disagreed
    error: str  # the compiler's first
    why: str  # as reading explains it, if it can
    at: Location | None  # relative to the manifest

    def to_table(self) -> dict[str, Any]:
        place = self.at and f"{self.at.path}:{self.at.line}:{self.at.column}+{self.at.length}"
        table = {
            "on": _spelled(self.on),
            "inferred": _spelled(self.inferred),
            "error": self.error,
            "why": self.why,
            "at": place,
        }
        return {key: value for key, value in table.items() if value}

    @classmethod
    def of_table(cls, table: Any) -> Fault:
        if not isinstance(table, dict):
            raise ValueError("a failure is not a table")
        place = re.fullmatch(r"([^\0]+):([1-9]\d{0,8}):([1-9]\d{0,8})\+(\d{1,9})", _text(table, "at"))
        at = Location(place[1], *map(int, place.groups()[1:])) if place else None
        return cls(_releases(table, "on"), _releases(table, "inferred"), _text(table, "error"), _text(table, "why"), at)


class Recorded(NamedTuple):
    inputs: str  # the fingerprint
    built: ReleaseSet = NONE
    partly: ReleaseSet = NONE  # no nvcc is to be had for these, and NVRTC built it
    inferred: ReleaseSet = NONE  # untried, and like those that built in all that reading can tell apart
    unsure: ReleaseSet = NONE  # untried, and not to be inferred
    faults: tuple[Fault, ...] = ()
    also: tuple[str, ...] = ()  # the names that computed includes came to
    versions: Mapping[str, str] = {}  # of its dependencies
    settled: frozenset[str] = frozenset()  # the tags of the doubts that it answers
    read: bool = False  # reading has more to say: a lint, or a suppression to account for

    @property
    def tried(self) -> ReleaseSet:
        return self.built | self.partly | releases.union(fault.on for fault in self.faults)

    @property
    def failing(self) -> ReleaseSet:
        return releases.union(fault.on | fault.inferred for fault in self.faults)

    @property
    def building(self) -> ReleaseSet:
        return self.built | self.partly | self.inferred

    def unmentioned(self, arch: str) -> ReleaseSet:
        """Reading has to decide these: their toolkits were missing, or they are newer than the record."""
        return targets.available(arch) - self.building - self.failing - self.unsure

    def proves_floor_of(self, entry: Entry) -> bool:
        """For a floor that has no nvcc, the next release that has one stands in."""
        declared = entry.declared_range & targets.available(entry.arch)
        if not declared or declared.oldest in self.tried:
            return True
        following = flags.with_nvcc().since(declared.oldest)
        return declared.oldest in self.building | self.failing and bool(following) and following.oldest in self.tried

    def to_table(self) -> dict[str, Any]:
        table = {
            "inputs": self.inputs,
            **{key: _spelled(getattr(self, key)) for key in _SETS},
            "fails": [fault.to_table() for fault in self.faults],
            "also": list(self.also),
            "with": dict(sorted(self.versions.items())),
            "settled": " ".join(sorted(self.settled)),
            "read": self.read,
        }
        return {key: value for key, value in table.items() if value}

    @classmethod
    def of_table(cls, table: Any) -> Recorded:
        """Raises ValueError."""
        if not isinstance(table, dict) or not _text(table, "inputs"):
            raise ValueError("it has no inputs")
        faults, also, versions = table.get("fails", []), table.get("also", []), table.get("with", {})
        if not (isinstance(faults, list) and isinstance(also, list) and isinstance(versions, dict)):
            raise ValueError("fails, also or with is of the wrong type")
        if not all(isinstance(text, str) and "\0" not in text for text in (*also, *versions.values())):
            raise ValueError("also and with hold only strings")
        built, partly, inferred, unsure = (_releases(table, key) for key in _SETS)
        rest = (tuple(map(Fault.of_table, faults)), tuple(also), versions, frozenset(_text(table, "settled").split()))
        return cls(table["inputs"], built, partly, inferred, unsure, *rest, table.get("read") is True)
