"""Tracks which of the toolkit's headers a unit has included, directly or not, on each release."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from kbuild.cuda import catalog, headers, releases
from kbuild.cuda.catalog import ANYWHERE, Catalog, Home, Part
from kbuild.cuda.releases import NONE, ReleaseSet


class Visibility(NamedTuple):
    """Holds the releases on which a name is certainly visible, and those on which it may be."""

    surely: ReleaseSet
    maybe: ReleaseSet  # includes `surely`


def _follow_includes(
    reached: Mapping[str, ReleaseSet], start: Iterable[str], keys: tuple[str, ...]
) -> dict[str, ReleaseSet]:
    """Returns `reached` plus every file that the `start` files include, through the catalog's columns `keys`."""
    result = dict(reached)
    pending = dict.fromkeys(start)
    while pending:
        file = next(iter(pending))
        del pending[file]
        for key in keys:
            for included, included_on in catalog.includes(file, key):
                already_on = result.get(included, NONE)
                if newly_on := result[file] & (included_on - already_on):
                    result[included] = already_on | newly_on
                    pending[included] = None
    return result


class SeenHeaders:
    """Holds the toolkit's files that a unit has included, each with the releases on which it has.

    Instances are shared and never change, so whatever is worked out from an instance can be cached on it.
    """

    def __init__(self, files: dict[str, ReleaseSet], unread: ReleaseSet = NONE, is_lost: bool = False) -> None:
        self.files = files
        self.unread = unread  # where some header was included whose own includes are not known
        self._is_lost = is_lost
        self._derived: dict[str | bool, SeenHeaders] = {}

    def plus(self, header: str) -> SeenHeaders:
        """Returns the state after the header is included too."""
        if header not in self._derived:
            name = header.removeprefix("cccl/")
            shipped_on = catalog.shipped(header)
            if not shipped_on - self.files.get(name, NONE):
                return self
            holder = catalog.for_header(name)
            unread = releases.decode(holder.files[name].get("unread", "")) if holder else NONE
            files = _follow_includes(
                {**self.files, name: self.files.get(name, NONE) | shipped_on}, [name], ("includes",)
            )
            self._derived[header] = SeenHeaders(files, self.unread | unread, self._is_lost)
        return self._derived[header]

    def plus_unread(self, *, is_lost: bool = False) -> SeenHeaders:
        """Returns the state after a header that was not read, which may include anything.

        `is_lost` means that the header was not found, so it may bring in any part of the toolkit.
        """
        becomes_lost = is_lost and not self._is_lost
        if self.unread == releases.everything() and not becomes_lost:
            return self
        return self._derived.setdefault(is_lost, SeenHeaders(self.files, releases.everything(), is_lost))

    @functools.cached_property
    def catalogs(self) -> list[Catalog]:
        """Lists the catalogs of the parts that the unit may use."""
        parts = {holder.part for file in self.files if (holder := catalog.for_header(file))}
        return [catalog.for_part(part) for part in Part if part in parts or part is Part.CORE or self._is_lost]

    @functools.cached_property
    def _possible_files(self) -> dict[str, ReleaseSet]:
        return _follow_includes(self.files, self.files, ("includes", "may_include"))

    @functools.cached_property
    def standard_headers(self) -> dict[str, ReleaseSet]:
        """Maps the C++ library's headers that these files include, by their C names, to the releases that do."""
        by_name: dict[str, ReleaseSet] = {}
        for file, file_releases in self.files.items():
            for header, included_on in catalog.includes(file, "standard"):
                name = headers.c_name(header)
                by_name[name] = by_name.get(name, NONE) | (file_releases & included_on)
        return by_name

    def visibility(self, homes: Iterable[Home]) -> Visibility:
        """Returns the visibility of a name that is declared in these homes."""
        homes = list(homes)
        surely = everywhere = NONE
        for home in homes:
            surely |= home.releases & self.files.get(home.file, NONE)
            everywhere |= home.releases
        if surely == everywhere:
            return Visibility(surely, surely)
        possible = (home.releases & (self._possible_files.get(home.file, NONE) | self.unread) for home in homes)
        return Visibility(surely, surely | releases.union(possible))

    def homes(self, name: str) -> list[Home]:
        return [home for part_catalog in self.catalogs for home in part_catalog.homes.get(name, ())]

    def macro_homes(self, name: str) -> Iterator[Home]:
        for part_catalog in self.catalogs:
            yield from part_catalog.macros.get(name, ())


@functools.cache
def initial(*, nvrtc: bool = False) -> SeenHeaders:
    """Returns the state at the start of a unit.

    nvcc includes the runtime's header in every unit. NVRTC does not, though it has the device functions.
    """
    nothing = SeenHeaders({ANYWHERE: releases.everything()})
    return nothing.plus_unread() if nvrtc else nothing.plus(catalog.IMPLICIT)
