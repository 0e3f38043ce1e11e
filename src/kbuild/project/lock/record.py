"""What the lock says of one entry."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from kbuild.cuda import flags, releases, targets
from kbuild.cuda.releases import NONE, ReleaseSet
from kbuild.project.manifest.model import Entry
from kbuild.project.sources.location import Location

DIGITS = 24  # of a fingerprint
EVERY_KERNEL = "*"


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

    on: ReleaseSet
    error: str  # the compiler's first
    why: str  # as reading explains it, if it can
    at: Location | None  # relative to the manifest
    anchor: int = 0  # the same place, in terms that outlast a change of layout

    def to_table(self) -> dict[str, Any]:
        place = self.at and f"{self.at.path}:{self.at.line}:{self.at.column}+{self.at.length}"
        table = {
            "on": _spelled(self.on),
            "error": self.error,
            "why": self.why,
            "at": place,
            "anchor": self.anchor,
        }
        return {key: value for key, value in table.items() if value}

    @classmethod
    def of_table(cls, table: Any) -> Fault:
        if not isinstance(table, dict):
            raise ValueError("a failure is not a table")
        place = re.fullmatch(r"([^\0]+):([1-9]\d{0,8}):([1-9]\d{0,8})\+(\d{1,9})", _text(table, "at"))
        at = Location(place[1], *map(int, place.groups()[1:])) if place else None
        anchor = table["anchor"] if type(table.get("anchor")) is int else 0
        return cls(_releases(table, "on"), _text(table, "error"), _text(table, "why"), at, anchor)


class Basis(NamedTuple):
    """What a proof rests on that only its compiles could tell."""

    also: tuple[str, ...] = ()  # files that scanning does not find; `<name>` is one in a dependency
    outside: tuple[str, ...] = ()  # names of headers from outside the project, beyond the well-known ones
    needs: tuple[str, ...] = ()  # the kernels that it was linked with


def _texts(table: Mapping[str, Any], key: str) -> tuple[str, ...]:
    listed = table.get(key, [])
    if not isinstance(listed, list) or not all(isinstance(text, str) and "\0" not in text for text in listed):
        raise ValueError(f"{key} is not a list of strings")
    return tuple(listed)


def _faults(table: Mapping[str, Any], key: str) -> tuple[Fault, ...]:
    if not isinstance(listed := table.get(key, []), list):
        raise ValueError(f"{key} is not a list")
    return tuple(fault for fault in map(Fault.of_table, listed) if fault.on)


class Recorded(NamedTuple):
    inputs: str  # the fingerprint
    built: ReleaseSet = NONE
    faults: tuple[Fault, ...] = ()
    basis: Basis = Basis()
    versions: Mapping[str, str] = {}  # of its dependencies
    settled: frozenset[str] = frozenset()  # the tags of the doubts that it answers
    read: bool = False  # reading has more to say: a lint, or a suppression to account for
    earlier: tuple[Fault, ...] = ()  # failures with other inputs, on releases that have not been tried since
    written: Mapping[str, Any] = {}  # its line as it was read, with whatever only a newer kbuild understands

    @property
    def failing(self) -> ReleaseSet:
        return releases.union(fault.on for fault in self.faults)

    @property
    def tried(self) -> ReleaseSet:
        return self.built | self.failing

    def untried(self, arch: str) -> ReleaseSet:
        """Returns the releases that have no proof, and that reading has to judge."""
        return targets.available(arch) - self.tried

    def proves_floor_of(self, entry: Entry) -> bool:
        """Tells whether the floor was tried. If it has no nvcc, the oldest declared release that has one will do."""
        declared = entry.declared_releases
        if not declared or declared.oldest in self.tried:
            return True
        with_nvcc = declared & flags.with_nvcc()
        return bool(with_nvcc) and with_nvcc.oldest in self.tried

    def to_table(self) -> Mapping[str, Any]:
        table = {
            "inputs": self.inputs,
            "built": _spelled(self.built),
            "fails": [fault.to_table() for fault in self.faults],
            "failed": [fault.to_table() for fault in self.earlier],
            **{key: list(listed) for key, listed in self.basis._asdict().items()},
            "with": dict(sorted(self.versions.items())),
            "settled": " ".join(sorted(self.settled)),
            "read": self.read,
        }
        return self.written or {key: value for key, value in table.items() if value}

    @classmethod
    def of_table(cls, table: Any) -> Recorded:
        """Raises ValueError."""
        if not isinstance(table, dict) or not _text(table, "inputs"):
            raise ValueError("it has no inputs")
        versions = table.get("with", {})
        if not isinstance(versions, dict) or not all(isinstance(text, str) for text in versions.values()):
            raise ValueError("with is not a table of strings")
        return cls(
            table["inputs"],
            _releases(table, "built"),
            faults=_faults(table, "fails"),
            basis=Basis(*(_texts(table, key) for key in Basis._fields)),
            versions=versions,
            settled=frozenset(_text(table, "settled").split()),
            read=table.get("read") is True,
            earlier=_faults(table, "failed"),
            written=table,
        )
