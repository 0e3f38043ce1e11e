"""What was found in some binaries."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from kbuild.cuda.running import Code
from kbuild.system.enums import Word

# A stub may call these, to say that it was not built for this GPU.
REPORTING_FUNCTIONS = frozenset(("vprintf", "__assertfail"))
DEEPEST_CALL = 8


class DamagedError(Exception):
    """Some bytes are not what they claim to be. Whoever knows the file adds its name."""


class Body(Word):
    """What a kernel does in one image."""

    REAL = "real"
    STUB = "stub"  # it writes no global memory: it only returns, traps or prints
    UNKNOWN = "unknown"

    @classmethod
    def of_calls(cls, callees: Iterable[Body]) -> Body:
        """Returns what a function does that writes nothing itself, and calls these."""
        found = set(callees)
        return next((body for body in (cls.REAL, cls.UNKNOWN) if body in found), cls.STUB)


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
    bodies: Mapping[str, Body] | None  # by each kernel's symbol; None for IR, whose kernels are not read
    kernels: tuple[Kernel, ...] = ()  # of a cubin, if resources were asked for


class Module(NamedTuple):
    """One source's images, of which the driver takes one."""

    file: str
    images: tuple[Image, ...]
    symbols: tuple[str, ...]  # of the kernels in any of its images
    runtime: int | None = None  # the major version of the shared CUDA runtime that its file needs
    parts: tuple[Module, ...] = ()  # what it was device-linked from, which the driver can link again
    is_for_x86: bool = False
    is_joined: bool = False  # its images were kept apart, and the program picks one

    @classmethod
    def of(cls, file: str, images: Sequence[Image]) -> Module:
        return cls(file, tuple(images), tuple({symbol: None for image in images for symbol in image.bodies or ()}))

    @property
    def codes(self) -> list[Code]:
        return [image.code for image in self.images]

    @property
    def has_kernels(self) -> bool:
        """Takes a module that holds IR to have kernels."""
        return bool(self.symbols) or any(image.bodies is None for image in self.images)


class Unreadable(NamedTuple):
    file: str
    reason: str

    def __str__(self) -> str:
        return f"{self.file} cannot be audited: {self.reason}"


class Contents(NamedTuple):
    """All that was read."""

    modules: list[Module]
    unreadable: list[Unreadable]
    needed: dict[str, list[str]]  # for each shared library that a file needs, those files
    held: set[str]  # the names of the files, less their folders
    requirements: list[str]  # from wheels' metadata


def bytes_by_target(modules: Sequence[Module]) -> Counter[str]:
    """Sums the images' sizes as stored. A device-linked file keeps its parts too, once for all its modules."""
    sizes: Counter[str] = Counter()
    images = (image for module in modules for image in module.images)
    for image in sorted(images, key=lambda image: (image.code.kind, image.code.target)):
        sizes[str(image.code)] += image.size
    for parts in {module.file: module.parts for module in modules if module.parts}.values():
        sizes["relocatable"] += sum(image.size for part in parts for image in part.images)
    return sizes
