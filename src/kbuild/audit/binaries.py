"""Reads the modules of one library, object, fatbin, cubin or PTX file."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor

from kbuild.audit import cubin, embedded, fatbin, hosts, joining, ptx
from kbuild.audit.embedded import Form
from kbuild.audit.fatbin import Span
from kbuild.audit.hosts import HostBinary
from kbuild.audit.model import DamagedError, Image, Module
from kbuild.cuda.releases import Release
from kbuild.cuda.running import Code, ImageKind
from kbuild.cuda.targets import Target

ELF_MAGIC = b"\x7fELF"
TILE_IR_MAGIC = b"\x7fTileIR\0"
_WINDOWS_MAGIC = b"MZ"
# Tile IR outside a fatbin names no target.
_OLDEST_TILE_TARGET = Target(80, "")


class Binary:
    """Reads the device code in one file. Its methods raise DamagedError."""

    def __init__(self, path: str, name: str, pool: Executor, *, with_resources: bool) -> None:
        self._path = path
        self._name = name
        self._pool = pool
        self._with_resources = with_resources
        self._size = os.path.getsize(path)
        self.needed_libraries: list[str] = []  # `modules` sets this

    def _content(self, span: Span) -> bytes:
        if span.end - span.start > fatbin.LARGEST_IMAGE:
            raise DamagedError("an image is larger than the limit of 1 GiB")
        with open(self._path, "rb") as stream:
            stream.seek(span.start)
            return stream.read(span.end - span.start)

    def _module(self, *images: Image) -> Module:
        return Module.from_images(self._name, images)

    def _read_fatbin(self, body: Span) -> Module:
        with open(self._path, "rb") as stream:
            return self._module(*fatbin.read(stream, body, with_resources=self._with_resources))

    def _read_fatbins(self, spans: Sequence[Span]) -> list[Module]:
        """Reads all the fatbins in the spans, in parallel."""
        if any(span.end > self._size for span in spans):
            raise DamagedError("it is cut short")
        with open(self._path, "rb") as stream:
            bodies = [body for span in spans for body in fatbin.bodies(stream, span)]
        return list(self._pool.map(self._read_fatbin, bodies))

    def _read_cubin(self, span: Span) -> Module:
        return self._module(cubin.read(self._content(span), with_resources=self._with_resources))

    def _embedded_modules(self, data_spans: Sequence[Span]) -> Iterator[Module]:
        """Yields the modules that a program keeps in its data, as arrays or strings."""
        if sum(span.end - span.start for span in data_spans) > self._size:
            raise DamagedError("its sections overlap, or it is cut short")
        images: list[embedded.EmbeddedImage] = []
        with open(self._path, "rb") as stream:
            for span in data_spans:
                if span.start < self._size:
                    images += embedded.find(stream, span)
        for form, span in images:
            if form is Form.FATBIN:
                yield from self._read_fatbins([span])
            elif form is Form.CUBIN:
                yield self._read_cubin(span)
            elif ptx.is_complete(text := self._content(span)):
                # Incomplete PTX is a piece from which the program writes PTX at run time.
                yield self._module(ptx.read(text))

    def _nvcc_modules(self, host: HostBinary) -> Iterator[Module]:
        """Yields the modules in nvcc's own sections: the linked ones, or else the relocatable ones."""
        relocatable = tuple(self._read_fatbins(host.relocatable))
        relocatable_symbols = dict.fromkeys(symbol for part in relocatable for symbol in part.symbols)
        for module in self._read_fatbins(host.linked) or relocatable:
            if not module.images:
                # A device link of PTX alone is empty, and leaves all the work to the driver.
                module = module._replace(symbols=tuple(relocatable_symbols))
            is_device_linked = bool(host.linked) and not relocatable_symbols.keys().isdisjoint(module.symbols)
            yield module._replace(parts=relocatable if is_device_linked else ())

    def _host_modules(self, host: HostBinary) -> list[Module]:
        self.needed_libraries = host.needed_libraries
        modules = [*self._nvcc_modules(host), *joining.by_kernels(self._embedded_modules(host.data))]
        return [module._replace(runtime=host.runtime, is_for_x86=host.is_x86) for module in modules]

    def modules(self, head: bytes) -> list[Module]:
        """Returns the file's modules. `head` is its first bytes, which tell its format."""
        file_span = Span(0, self._size)
        if cubin.is_cubin(head):
            return [self._read_cubin(file_span)]
        if head.startswith(fatbin.MAGIC):
            return self._read_fatbins([file_span])
        if head.startswith(TILE_IR_MAGIC) and len(head) > len(TILE_IR_MAGIC) + 2:
            major, minor = head.removeprefix(TILE_IR_MAGIC)[:2]
            code = Code(ImageKind.TILE, _OLDEST_TILE_TARGET, Release(major, minor))
            return [self._module(Image(code, self._size, None))]
        if self._name.endswith(".ptx") or ptx.is_from_nvcc(head):
            return [self._module(ptx.read(self._content(file_span)))]
        with open(self._path, "rb") as stream:
            if head.startswith(ELF_MAGIC):
                return self._host_modules(hosts.read_elf(stream, self._size))
            if head.startswith(_WINDOWS_MAGIC) or hosts.is_windows_object(head):
                return self._host_modules(hosts.read_windows(stream))
        raise DamagedError("it is no wheel, library, object, fatbin, cubin or PTX")
