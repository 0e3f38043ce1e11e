"""Defines the record that the lock holds for one entry, and converts it to and from a TOML table."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from kbuild.cuda import flags, releases, targets
from kbuild.cuda.releases import NONE, Release, ReleaseSet
from kbuild.project.manifest.model import Entry
from kbuild.project.sources.location import Location

FINGERPRINT_DIGITS = 24
EVERY_KERNEL = "*"  # in `Basis.needs`


def _format_releases(release_set: ReleaseSet) -> str:
    """Formats a set of releases. Every range is closed, since the lock says nothing about later releases."""
    return ",".join(str(low) if low == high else f"{low}-{high}" for low, high in release_set.runs())


def _read_string(table: Mapping[str, Any], key: str) -> str:
    if not isinstance(value := table.get(key, ""), str):
        raise ValueError(f"{key} is not a string")
    return value


def _read_releases(table: Mapping[str, Any], key: str) -> ReleaseSet:
    """Reads a set of releases, and leaves out those that only a newer kbuild knows."""
    members: list[Release] = []
    for run in filter(None, _read_string(table, key).split(",")):
        ends = [releases.named(end) for end in run.split("-", 1)]
        members += (release for release in releases.known() if ends[0] <= release <= ends[-1])
    return releases.set_of(members)


class Fault(NamedTuple):
    """Records the releases that fail for one reason."""

    on: ReleaseSet
    error: str  # the compiler's first error
    why: str  # the explanation from `check`'s analysis, if it has one
    at: Location | None  # relative to the manifest
    anchor: int = 0  # the same place, in a form that survives a change of layout; see `layout.anchor`

    def to_table(self) -> dict[str, Any]:
        place = f"{self.at.path}:{self.at.line}:{self.at.column}+{self.at.length}" if self.at else None
        table = {
            "on": _format_releases(self.on),
            "error": self.error,
            "why": self.why,
            "at": place,
            "anchor": self.anchor,
        }
        return {key: value for key, value in table.items() if value}

    @classmethod
    def from_table(cls, table: Any) -> Fault:
        if not isinstance(table, dict):
            raise ValueError("a failure is not a table")
        place = re.fullmatch(r"([^\0]+):([1-9]\d{0,8}):([1-9]\d{0,8})\+(\d{1,9})", _read_string(table, "at"))
        at = Location(place[1], *map(int, place.groups()[1:])) if place else None
        anchor = table["anchor"] if type(table.get("anchor")) is int else 0
        return cls(_read_releases(table, "on"), _read_string(table, "error"), _read_string(table, "why"), at, anchor)


class Basis(NamedTuple):
    """Lists the inputs of a proof that only its compiles could reveal. The field names are keys of the lock file."""

    also: tuple[str, ...] = ()  # files that scanning does not find; `<name>` is one in a dependency
    outside: tuple[str, ...] = ()  # names of headers from outside the project, beyond the well-known ones
    needs: tuple[str, ...] = ()  # the kernels that the entry was linked with


def merge_bases(bases: Sequence[Basis]) -> Basis:
    """Returns the basis that covers all of these."""
    needs = sorted({kernel for basis in bases for kernel in basis.needs})
    return Basis(
        tuple(sorted({name for basis in bases for name in basis.also})),
        tuple(sorted({name for basis in bases for name in basis.outside})),
        (EVERY_KERNEL,) if EVERY_KERNEL in needs else tuple(needs),
    )


def _read_strings(table: Mapping[str, Any], key: str) -> tuple[str, ...]:
    items = table.get(key, [])
    if not isinstance(items, list) or not all(isinstance(text, str) and "\0" not in text for text in items):
        raise ValueError(f"{key} is not a list of strings")
    return tuple(items)


def _read_faults(table: Mapping[str, Any], key: str) -> tuple[Fault, ...]:
    if not isinstance(items := table.get(key, []), list):
        raise ValueError(f"{key} is not a list")
    return tuple(fault for fault in map(Fault.from_table, items) if fault.on)


class LockRecord(NamedTuple):
    """Holds one entry's proof: the releases that built and failed, and the inputs that this holds for."""

    inputs: str  # the fingerprint
    built: ReleaseSet = NONE
    faults: tuple[Fault, ...] = ()
    basis: Basis = Basis()
    versions: Mapping[str, str] = {}  # of its dependencies
    settled: frozenset[str] = frozenset()  # the tags of the uncertain findings of `check` that the proof settles
    read: bool = False  # `check` must still analyse the sources, for a lint or a suppression
    earlier: tuple[Fault, ...] = ()  # failures with other inputs, on releases that have not been tried since
    unlinked: bool = False  # `inputs` leaves out the linked kernels, so it is a proof only together with a link line
    but: tuple[str, ...] = ()  # in a link line, the kernels that it does not vouch for
    written: Mapping[str, Any] = {}  # the table as it was read, including keys that only a newer kbuild knows

    @property
    def failing(self) -> ReleaseSet:
        return releases.union(fault.on for fault in self.faults)

    @property
    def tried(self) -> ReleaseSet:
        return self.built | self.failing

    def untried(self, arch: str) -> ReleaseSet:
        """Returns the target's releases that have no proof, and that `check` has to judge from the sources."""
        return targets.available(arch) - self.tried

    def proves_floor_of(self, entry: Entry) -> bool:
        """Tells whether the floor was tried. If it has no nvcc, the oldest declared release that has one will do."""
        declared = entry.declared_releases
        if not declared or declared.oldest in self.tried:
            return True
        with_nvcc = declared & flags.with_nvcc()
        return bool(with_nvcc) and with_nvcc.oldest in self.tried

    def to_table(self) -> Mapping[str, Any]:
        """Returns the table that the record was read from or, for a new record, its non-empty fields."""
        table = {
            "inputs": self.inputs,
            "built": _format_releases(self.built),
            "fails": [fault.to_table() for fault in self.faults],
            "failed": [fault.to_table() for fault in self.earlier],
            **{key: list(items) for key, items in self.basis._asdict().items()},
            "with": dict(sorted(self.versions.items())),
            "settled": " ".join(sorted(self.settled)),
            "read": self.read,
            "unlinked": self.unlinked,
            "but": list(self.but),
        }
        return self.written or {key: value for key, value in table.items() if value}

    @classmethod
    def from_table(cls, table: Any) -> LockRecord:
        """Reads a record from a TOML table, or raises ValueError if the table is malformed."""
        if not isinstance(table, dict) or not _read_string(table, "inputs"):
            raise ValueError("it has no inputs")
        versions = table.get("with", {})
        if not isinstance(versions, dict) or not all(isinstance(text, str) for text in versions.values()):
            raise ValueError("with is not a table of strings")
        return cls(
            table["inputs"],
            _read_releases(table, "built"),
            faults=_read_faults(table, "fails"),
            basis=Basis(*(_read_strings(table, key) for key in Basis._fields)),
            versions=versions,
            settled=frozenset(_read_string(table, "settled").split()),
            read=table.get("read") is True,
            earlier=_read_faults(table, "failed"),
            unlinked=table.get("unlinked") is True,
            but=_read_strings(table, "but"),
            written=table,
        )
