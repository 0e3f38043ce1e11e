"""What was found in some binaries."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from kbuild.cuda.running import Code, Kind


class DamagedError(Exception):
    """Some bytes are not what they claim to be. Whoever knows the file adds its name."""


class Kernel(NamedTuple):
    symbol: str
    registers: int
    stack: int | None  # bytes; None under recursion, or before the device link
    shared: int  # bytes of static shared memory
    code: int  # bytes
    spills: int | None  # instructions that spill or refill; None if the toolkit does not mark them
    threads: int | None  # in a block, if it has a bound


class Image(NamedTuple):
    code: Code
    size: int  # as stored
    kernels: tuple[Kernel, ...] = ()  # of a cubin, if resources were asked for


class Module(NamedTuple):
    """One source's images, of which the driver takes one."""

    file: str
    images: tuple[Image, ...]
    symbols: tuple[str, ...]  # of its kernels
    runtime: int | None = None  # the major version of the shared CUDA runtime that its file needs
    parts: tuple[Module, ...] = ()  # what it was device-linked from, which the driver can link again

    @property
    def codes(self) -> list[Code]:
        return [image.code for image in self.images]

    @property
    def has_kernels(self) -> bool:
        """LTO's IR cannot be read, so a module that holds some is taken to have kernels."""
        return bool(self.symbols) or any(code.kind is Kind.LTO for code in self.codes)


def bytes_by_target(modules: Sequence[Module]) -> Counter[str]:
    """Sums the images' sizes as stored. A device-linked file keeps its parts too, once for all its modules."""
    sizes: Counter[str] = Counter()
    images = (image for module in modules for image in module.images)
    for image in sorted(images, key=lambda image: (image.code.kind, image.code.target)):
        sizes[str(image.code)] += image.size
    for parts in {module.file: module.parts for module in modules if module.parts}.values():
        sizes["relocatable"] += sum(image.size for part in parts for image in part.images)
    return sizes
