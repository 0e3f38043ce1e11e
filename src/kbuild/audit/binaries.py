"""Reads the modules of one library, object, fatbin, cubin or PTX file."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor

from kbuild.audit import cubin, embedded, fatbin, hosts, joining, ptx
from kbuild.audit.embedded import Form
from kbuild.audit.fatbin import Span
from kbuild.audit.hosts import Host
from kbuild.audit.model import DamagedError, Image, Module
from kbuild.cuda.releases import Release
from kbuild.cuda.running import Code, Kind
from kbuild.cuda.targets import Target

ELF, WINDOWS, TILE_IR = b"\x7fELF", b"MZ", b"\x7fTileIR\0"
# Tile IR outside a fatbin names no target.
_OLDEST_FOR_TILES = Target(80, "")


class Binary:
    """Its methods raise DamagedError."""

    def __init__(self, path: str, name: str, pool: Executor, *, with_resources: bool) -> None:
        self._path = path
        self._name = name
        self._pool = pool
        self._with_resources = with_resources
        self._size = os.path.getsize(path)
        self.needed: list[str] = []

    def _content(self, span: Span) -> bytes:
        if span.end - span.start > fatbin.LARGEST_IMAGE:
            raise DamagedError("an image is larger than the limit of 1 GiB")
        with open(self._path, "rb") as stream:
            stream.seek(span.start)
            return stream.read(span.end - span.start)

    def _fatbin(self, body: Span) -> Module:
        with open(self._path, "rb") as stream:
            return Module.of(self._name, fatbin.read(stream, body, with_resources=self._with_resources))

    def _fatbins(self, spans: Sequence[Span]) -> list[Module]:
        if any(span.end > self._size for span in spans):
            raise DamagedError("it is cut short")
        with open(self._path, "rb") as stream:
            bodies = [body for span in spans for body in fatbin.bodies(stream, span)]
        return list(self._pool.map(self._fatbin, bodies))

    def _cubin(self, span: Span) -> Module:
        return Module.of(self._name, [cubin.read(self._content(span), with_resources=self._with_resources)])

    def _kept_as_data(self, spans: Sequence[Span]) -> Iterator[Module]:
        if sum(span.end - span.start for span in spans) > self._size:
            raise DamagedError("its sections overlap, or it is cut short")
        with open(self._path, "rb") as stream:
            found = [image for span in spans if span.start < self._size for image in embedded.find(stream, span)]
        for form, span in found:
            if form is Form.FATBIN:
                yield from self._fatbins([span])
            elif form is Form.CUBIN:
                yield self._cubin(span)
            elif ptx.is_whole(text := self._content(span)):
                # The others are pieces from which the program writes PTX at run time.
                yield Module.of(self._name, [ptx.read(text)])

    def _registered(self, host: Host) -> Iterator[Module]:
        """Yields the modules that nvcc put there."""
        relocatable = tuple(self._fatbins(host.relocatable))
        symbols = dict.fromkeys(symbol for part in relocatable for symbol in part.symbols)
        for module in self._fatbins(host.linked) or relocatable:
            # A link of PTX alone is empty, and leaves it all to the driver.
            module = module if module.images else module._replace(symbols=tuple(symbols))
            is_linked = bool(host.linked) and not symbols.keys().isdisjoint(module.symbols)
            yield module._replace(parts=relocatable if is_linked else ())

    def _of_host(self, host: Host) -> list[Module]:
        self.needed = host.needed
        modules = [*self._registered(host), *joining.by_kernels(self._kept_as_data(host.data))]
        return [module._replace(runtime=host.runtime, is_for_x86=host.is_x86) for module in modules]

    def modules(self, start: bytes) -> list[Module]:
        """Reads it as what its first bytes say that it is."""
        whole = Span(0, self._size)
        if cubin.is_one(start):
            return [self._cubin(whole)]
        if start.startswith(fatbin.MAGIC):
            return self._fatbins([whole])
        if start.startswith(TILE_IR) and len(start) > len(TILE_IR) + 2:
            code = Code(Kind.TILE, _OLDEST_FOR_TILES, Release(*start[len(TILE_IR) :][:2]))
            return [Module.of(self._name, [Image(code, self._size, None)])]
        if self._name.endswith(".ptx") or ptx.is_from_nvcc(start):
            return [Module.of(self._name, [ptx.read(self._content(whole))])]
        with open(self._path, "rb") as stream:
            if start.startswith(ELF):
                return self._of_host(hosts.of_elf(stream, self._size))
            if start.startswith(WINDOWS) or hosts.is_windows_object(start):
                return self._of_host(hosts.of_windows(stream))
        raise DamagedError("it is no wheel, library, object, fatbin, cubin or PTX")
