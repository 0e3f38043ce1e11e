"""Gives the measured contents of the toolkit's headers, in three parts that are loaded only when a unit needs them.

A *home* of a name is a header that declares it. A *support record* says which releases have something on each target;
`targets.decode_support` reads one.
"""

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
# The pseudo-file that holds the names which are visible without any include.
ANYWHERE = ""
_LIBRARY_PREFIXES = (
    "cublas",
    "cufft",
    "curand",
    "cusolver",
    "cusparse",
    "cudalib",
    "nv",
    "cudaProfiler",
    "cuda_profiler",
)


class Part(enum.Enum):
    """Names a group of the toolkit's headers that has a table of its own."""

    CORE = "core"
    LIBRARIES = "libraries"
    CCCL = "cccl"


class Home(NamedTuple):
    """Records a file that declares a name or defines a macro, and the releases on which it does."""

    file: str
    releases: ReleaseSet
    value: str | None = None  # None unless it is a macro; "" if its value is not known


class Overload(NamedTuple):
    """Describes one way to call a function: the releases on which the call resolves, and is allowed on each side."""

    types: tuple[str, ...]
    resolves: ReleaseSet
    on_device: ReleaseSet
    on_host: ReleaseSet


def part_of(header: str, libraries: Container[str]) -> Part:
    """Returns the part that a header belongs to. `libraries` holds the names of the libraries' headers."""
    if header.startswith(("cub/", "thrust/", "cuda/")):
        return Part.CCCL
    return Part.LIBRARIES if header in libraries else Part.CORE


def _ungrouped(groups: Mapping[str, str]) -> Iterator[tuple[str, ReleaseSet]]:
    """Yields each name of a table's {releases: names} record, with its releases."""
    for encoded, names in groups.items():
        group_releases = releases.decode(encoded)
        for name in names.split():
            yield name, group_releases


def support(record: Mapping[str, str], target: str) -> ReleaseSet:
    """Returns a support record's releases for a target. One below the tables' range gets the oldest's verdict."""
    if not targets.is_below_range(target, targets.OLDEST_NAMED):
        return targets.decode_support(record, target)
    return targets.decode_support(record, f"sm_{targets.OLDEST_NAMED}") & targets.available(target)


class Catalog:
    """Indexes the table of one part. Each index is built when it is first used."""

    def __init__(self, part: Part) -> None:
        self.part = part
        self._table = table(part.value)
        self.files: dict[str, Any] = self._table["files"]
        self.types: dict[str, str] = self._table["types"]
        self.forms = functools.cache(self._forms)

    @functools.cached_property
    def groups(self) -> list[tuple[Home, list[str]]]:
        """Lists the names and the macros, grouped by the file and the releases that have them."""
        groups = []
        for file, record in self.files.items():
            for encoded, names in record.get("names", {}).items():
                groups.append((Home(file, releases.decode(encoded)), names.split()))
            for encoded, macros in record.get("macros", {}).items():
                macro_names = [macro.partition("=")[0] for macro in macros.split()]
                groups.append((Home(file, releases.decode(encoded), ""), macro_names))
        return groups

    @functools.cached_property
    def homes(self) -> dict[str, list[Home]]:
        """Maps each name or macro to the files that declare it."""
        homes = defaultdict(list)
        for home, names in self.groups:
            for name in names:
                homes[name].append(home)
        return dict(homes)

    @functools.cached_property
    def macros(self) -> dict[str, list[Home]]:
        """Maps each macro to the files that define it, with its value in each."""
        homes = defaultdict(list)
        for file, record in self.files.items():
            for macro, defined_on in _ungrouped(record.get("macros", {})):
                name, _, value = macro.partition("=")
                homes[name].append(Home(file, defined_on, value))
        return dict(homes)

    @functools.cached_property
    def forwards(self) -> dict[str, list[Home]]:
        """Maps each class to the files that declare it without defining it."""
        homes = defaultdict(list)
        for file, record in self.files.items():
            for name, declared_on in _ungrouped(record.get("forwards", {})):
                homes[name].append(Home(file, declared_on))
        return dict(homes)

    @functools.cached_property
    def deprecated(self) -> dict[str, ReleaseSet]:
        return dict(_ungrouped(self._table["deprecated"]))

    @functools.cached_property
    def by_target(self) -> dict[str, Mapping[str, str]]:
        """Maps each name that only some of a release's targets have to its support record."""
        return {name: group["on"] for group in self._table["by_target"] for name in group["names"].split()}

    @functools.cached_property
    def members(self) -> dict[str, Mapping[str, str]]:
        """Maps members, such as "cudaDeviceProp.clockRate", to support records that differ from their struct's."""
        return {name: group["on"] for group in self._table["members"] for name in group["names"].split()}

    @functools.cached_property
    def specialisations(self) -> dict[str, dict[tuple[str, ...], Mapping[str, str]]]:
        """Maps each template to the support records of its explicit specialisations, by their arguments."""
        by_template: dict[str, dict[tuple[str, ...], Mapping[str, str]]] = defaultdict(dict)
        for specialisation, record in self._table["specialisations"].items():
            name, _, arguments = specialisation[:-1].partition("<")
            by_template[name][tuple(arguments.split(","))] = record
        return dict(by_template)

    @property
    def functions(self) -> Mapping[str, Any]:
        """Returns the functions whose parameters or execution spaces differ between releases or targets."""
        return self._table["calls"]  # type: ignore[no-any-return]

    @property
    def wrappers(self) -> Mapping[str, Mapping[str, Mapping[str, str]]]:
        """Returns the functions that wrap PTX. Each maps a number of arguments to where some overload assembles."""
        return self._table["wrappers"]  # type: ignore[no-any-return]

    @property
    def features(self) -> Mapping[str, Mapping[str, str]]:
        """Returns the support records of attributes, as "__cluster_dims__/3", and of `asm` constraints, in quotes."""
        return self._table["features"]  # type: ignore[no-any-return]

    def _forms(self, name: str, target: str) -> tuple[Overload, ...]:
        overloads = []
        for signature, record in self.functions.get(name, {}).items():
            supports = [support(record.get(key, record["on"]), target) for key in ("on", "device", "host")]
            overloads.append(Overload(tuple(filter(None, signature.split(","))), *supports))
        return tuple(overloads)

    def refusing(self, header: str, why: str) -> ReleaseSet:
        """Returns the releases on which the header hits an `#error`. `why` is a dialect such as "c++14", or "sm_50"."""
        groups = self._table["refusing"].get(why, {})
        return releases.union(releases.decode(encoded) for encoded, names in groups.items() if header in names.split())


@functools.cache
def for_part(part: Part) -> Catalog:
    """Returns the shared catalog of a part."""
    return Catalog(part)


def for_header(header: str) -> Catalog | None:
    """Returns the catalog that lists the header; None if it is not one of the toolkit's."""
    part = part_of(header, ())
    if part is Part.CORE and header.startswith(_LIBRARY_PREFIXES) and header not in for_part(part).files:
        part = Part.LIBRARIES
    return for_part(part) if header and header in for_part(part).files else None


@functools.cache
def shipped(header: str) -> ReleaseSet:
    """Returns the releases that have this header.

    CUDA 13 moved CCCL to the folder `cccl`, which is on the include path and can also be named in an `#include`.
    """
    if header.startswith("cccl/"):
        inner = header.removeprefix("cccl/")
        is_moved = part_of(inner, ()) is Part.CCCL or inner.startswith("nv/")
        return shipped(inner) & releases.decode(table("cccl")["own_folder"]) if is_moved else releases.NONE
    catalog = for_header(header)
    return releases.decode(catalog.files[header]["in"]) if catalog else releases.NONE


@functools.cache
def includes(file: str, key: str) -> list[tuple[str, ReleaseSet]]:
    """Returns the files that `file` includes, each with the releases on which it does.

    `key` picks the table's column: "includes", "may_include" for the includes on a branch that the measurement did not
    take, or "standard" for headers of the C++ library. "switches" gives the macros that turn on more declarations.
    """
    catalog = for_header(file)
    return list(_ungrouped(catalog.files[file].get(key, {}))) if catalog else []
