"""What a unit can see of the toolkit, on each release, given the headers that it has included."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from kbuild.cuda import catalog, headers, releases
from kbuild.cuda.catalog import ANYWHERE, Catalog, Home, Part
from kbuild.cuda.releases import NONE, ReleaseSet


class Visibility(NamedTuple):
    surely: ReleaseSet
    maybe: ReleaseSet  # these and more


def _spread(reached: Mapping[str, ReleaseSet], start: Iterable[str], keys: tuple[str, ...]) -> dict[str, ReleaseSet]:
    result, pending = dict(reached), dict.fromkeys(start)
    while pending:
        file = next(iter(pending))
        del pending[file]
        for key in keys:
            for other, where in catalog.includes(file, key):
                if fresh := result[file] & where - result.get(other, NONE):
                    result[other] = result.get(other, NONE) | fresh
                    pending[other] = None
    return result


class SeenHeaders:
    """Instances are shared and never change, so whatever is worked out from one can be kept on it."""

    def __init__(self, files: dict[str, ReleaseSet], unread: ReleaseSet = NONE, is_lost: bool = False) -> None:
        self.files = files
        self.unread = unread  # where some header was included whose own includes are not known
        self._is_lost = is_lost
        self._following: dict[str | bool, SeenHeaders] = {}

    def plus(self, header: str) -> SeenHeaders:
        if header not in self._following:
            name = header.removeprefix("cccl/")
            where = catalog.shipped(header)
            if not where - self.files.get(name, NONE):
                return self
            holder = catalog.holding(name)
            unread = releases.decode(holder.files[name].get("unread", "")) if holder else NONE
            files = _spread({**self.files, name: self.files.get(name, NONE) | where}, [name], ("includes",))
            self._following[header] = SeenHeaders(files, self.unread | unread, self._is_lost)
        return self._following[header]

    def blurred(self, *, is_lost: bool = False) -> SeenHeaders:
        """Allows for a header that was not read, which may include anything. One that is lost may bring in any part."""
        if self.unread == releases.everything() and self._is_lost >= is_lost:
            return self
        return self._following.setdefault(is_lost, SeenHeaders(self.files, releases.everything(), is_lost))

    @functools.cached_property
    def catalogs(self) -> list[Catalog]:
        parts = {holder.part for file in self.files if (holder := catalog.holding(file))}
        return [catalog.of(part) for part in Part if part in parts or part is Part.CORE or self._is_lost]

    @functools.cached_property
    def _maybe(self) -> dict[str, ReleaseSet]:
        return _spread(self.files, self.files, ("includes", "may_include"))

    @functools.cached_property
    def standard_headers(self) -> dict[str, ReleaseSet]:
        """The headers of the C++ library that come along, by their C names."""
        found: dict[str, ReleaseSet] = {}
        for file, included in self.files.items():
            for header, where in catalog.includes(file, "standard"):
                name = headers.c_name(header)
                found[name] = found.get(name, NONE) | included & where
        return found

    def of_homes(self, homes: Iterable[Home]) -> Visibility:
        homes = list(homes)
        surely = everywhere = NONE
        for home in homes:
            surely |= home.releases & self.files.get(home.file, NONE)
            everywhere |= home.releases
        if surely == everywhere:
            return Visibility(surely, surely)
        others = (home.releases & (self._maybe.get(home.file, NONE) | self.unread) for home in homes)
        return Visibility(surely, surely | releases.union(others))

    def homes(self, name: str) -> list[Home]:
        return [home for one in self.catalogs for home in one.homes.get(name, ())]

    def macro_homes(self, name: str) -> Iterator[Home]:
        for one in self.catalogs:
            yield from one.macros.get(name, ())


@functools.cache
def initial(*, nvrtc: bool = False) -> SeenHeaders:
    """nvcc includes the runtime's header in every unit. NVRTC does not, though it has the device functions."""
    nothing = SeenHeaders({ANYWHERE: releases.everything()})
    return nothing.blurred() if nvrtc else nothing.plus(catalog.IMPLICIT)
