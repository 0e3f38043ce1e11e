"""The measured contents of the toolkit's headers, in three parts that are loaded only when a unit needs them."""

from __future__ import annotations

import enum
import functools
from collections import defaultdict
from collections.abc import Container, Iterator, Mapping
from typing import Any, NamedTuple

from kbuild.cuda import releases, targets
from kbuild.cuda.releases import ReleaseSet
from kbuild.cuda.tables import table

IMPLICIT = "cuda_runtime.h"
# The file of the names that are in sight whatever is included.
ANYWHERE = ""
_OF_LIBRARIES = ("cublas", "cufft", "curand", "cusolver", "cusparse", "cudalib", "nv", "cudaProfiler", "cuda_profiler")


class Part(enum.Enum):
    CORE = "core"
    LIBRARIES = "libraries"
    CCCL = "cccl"


class Home(NamedTuple):
    """A file that declares a name or defines a macro."""

    file: str
    releases: ReleaseSet
    value: str | None = None  # None unless it is a macro; "" if its value is not known


class Overload(NamedTuple):
    """One way to call a function, and the releases on which that call is well-formed, and allowed in each space."""

    types: tuple[str, ...]
    resolves: ReleaseSet
    on_device: ReleaseSet
    on_host: ReleaseSet


def part_of(header: str, libraries: Container[str]) -> Part:
    if header.startswith(("cub/", "thrust/", "cuda/")):
        return Part.CCCL
    return Part.LIBRARIES if header in libraries else Part.CORE


def _ungrouped(groups: Mapping[str, str]) -> Iterator[tuple[str, ReleaseSet]]:
    for spelled, names in groups.items():
        where = releases.decode(spelled)
        yield from ((name, where) for name in names.split())


def support(record: Mapping[str, str], target: str) -> ReleaseSet:
    """A target below the tables' range gets the verdict of the oldest in it."""
    if not targets.is_below_range(target, targets.OLDEST_NAMED):
        return targets.decode_support(record, target)
    return targets.decode_support(record, f"sm_{targets.OLDEST_NAMED}") & targets.available(target)


class Catalog:
    def __init__(self, part: Part) -> None:
        self.part = part
        self._table = table(part.value)
        self.files: dict[str, Any] = self._table["files"]
        self.types: dict[str, str] = self._table["types"]
        self.forms = functools.cache(self._forms)

    @functools.cached_property
    def groups(self) -> list[tuple[Home, list[str]]]:
        """The names and the macros, by the file and the releases that have them."""
        found = []
        for file, record in self.files.items():
            for spelled, listed in record.get("names", {}).items():
                found.append((Home(file, releases.decode(spelled)), listed.split()))
            for spelled, listed in record.get("macros", {}).items():
                found.append((Home(file, releases.decode(spelled), ""), [m.partition("=")[0] for m in listed.split()]))
        return found

    @functools.cached_property
    def homes(self) -> dict[str, list[Home]]:
        found = defaultdict(list)
        for home, names in self.groups:
            for name in names:
                found[name].append(home)
        return dict(found)

    @functools.cached_property
    def macros(self) -> dict[str, list[Home]]:
        found = defaultdict(list)
        for file, record in self.files.items():
            for item, where in _ungrouped(record.get("macros", {})):
                name, _, value = item.partition("=")
                found[name].append(Home(file, where, value))
        return dict(found)

    @functools.cached_property
    def forwards(self) -> dict[str, list[Home]]:
        """The classes that a file declares and does not define."""
        found = defaultdict(list)
        for file, record in self.files.items():
            for name, where in _ungrouped(record.get("forwards", {})):
                found[name].append(Home(file, where))
        return dict(found)

    @functools.cached_property
    def deprecated(self) -> dict[str, ReleaseSet]:
        return dict(_ungrouped(self._table["deprecated"]))

    @functools.cached_property
    def by_target(self) -> dict[str, Mapping[str, str]]:
        return {name: group["on"] for group in self._table["by_target"] for name in group["names"].split()}

    @functools.cached_property
    def members(self) -> dict[str, Mapping[str, str]]:
        """Such as "cudaDeviceProp.clockRate": only those that come and go apart from their struct."""
        return {name: group["on"] for group in self._table["members"] for name in group["names"].split()}

    @functools.cached_property
    def specialisations(self) -> dict[str, dict[tuple[str, ...], Mapping[str, str]]]:
        found: dict[str, dict[tuple[str, ...], Mapping[str, str]]] = defaultdict(dict)
        for spelled, record in self._table["specialisations"].items():
            name, _, arguments = spelled[:-1].partition("<")
            found[name][tuple(arguments.split(","))] = record
        return dict(found)

    @property
    def functions(self) -> Mapping[str, Any]:
        """The functions whose parameters or spaces differ somewhere."""
        return self._table["calls"]  # type: ignore[no-any-return]

    @property
    def wrappers(self) -> Mapping[str, Mapping[str, Mapping[str, str]]]:
        """The functions that wrap PTX: for each number of arguments, where some overload assembles."""
        return self._table["wrappers"]  # type: ignore[no-any-return]

    @property
    def features(self) -> Mapping[str, Mapping[str, str]]:
        """Attributes, as "__cluster_dims__/3", and `asm` constraints, in their quotes."""
        return self._table["features"]  # type: ignore[no-any-return]

    def _forms(self, name: str, target: str) -> tuple[Overload, ...]:
        found = []
        for signature, record in self.functions.get(name, {}).items():
            where = [support(record.get(key, record["on"]), target) for key in ("on", "device", "host")]
            found.append(Overload(tuple(filter(None, signature.split(","))), *where))
        return tuple(found)

    def refusing(self, header: str, why: str) -> ReleaseSet:
        """Where the header comes to an `#error` under a dialect such as "c++14", or on "sm_50"."""
        groups = self._table["refusing"].get(why, {})
        return releases.union(releases.decode(spelled) for spelled, names in groups.items() if header in names.split())


@functools.cache
def of(part: Part) -> Catalog:
    return Catalog(part)


def holding(header: str) -> Catalog | None:
    """The part that has this file."""
    part = part_of(header, ())
    if part is Part.CORE and header.startswith(_OF_LIBRARIES) and header not in of(part).files:
        part = Part.LIBRARIES
    return of(part) if header and header in of(part).files else None


@functools.cache
def shipped(header: str) -> ReleaseSet:
    """The releases that have this header. CUDA 13 moved CCCL to a folder that is both searched and nameable."""
    if header.startswith("cccl/"):
        inner = header.removeprefix("cccl/")
        is_moved = part_of(inner, ()) is Part.CCCL or inner.startswith("nv/")
        return shipped(inner) & releases.decode(table("cccl")["own_folder"]) if is_moved else releases.NONE
    catalog = holding(header)
    return releases.decode(catalog.files[header]["in"]) if catalog else releases.NONE


@functools.cache
def includes(file: str, key: str) -> list[tuple[str, ReleaseSet]]:
    """`key` is "includes", or "may_include" for those on a branch that the measurement did not take."""
    catalog = holding(file)
    return list(_ungrouped(catalog.files[file].get(key, {}))) if catalog else []
