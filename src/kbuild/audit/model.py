"""Describes the device code that was found in some binaries.

An *image* is one cubin, PTX text or piece of IR, for one target. A *module* is one source's images, of which the driver
loads one. A *stub* is a kernel that writes no global memory: it only returns, traps or prints.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from kbuild.cuda.running import Code
from kbuild.system.enums import StrEnum

# A stub may call these, to say that it was not built for this GPU.
REPORTING_FUNCTIONS = frozenset(("vprintf", "__assertfail"))
# A function that lies deeper than this in a chain of calls is not classified.
MAX_CALL_DEPTH = 8


class DamagedError(Exception):
    """Says that some bytes are not what they claim to be. The caller that knows the file adds its name."""


class Body(StrEnum):
    """Says whether a kernel does real work in one image, or is a stub."""

    REAL = "real"
    STUB = "stub"
    UNKNOWN = "unknown"

    @classmethod
    def from_callees(cls, callees: Iterable[Body]) -> Body:
        """Classifies a function that writes nothing itself, by the functions that it calls."""
        bodies = set(callees)
        if cls.REAL in bodies:
            return cls.REAL
        return cls.UNKNOWN if cls.UNKNOWN in bodies else cls.STUB


class Kernel(NamedTuple):
    """Holds the resources that a kernel uses in one cubin."""

    symbol: str
    registers: int
    stack: int | None  # bytes; None under recursion, or before the device link
    shared: int  # bytes of static shared memory
    code: int  # bytes
    spills: int | None  # instructions that spill or refill; None if the toolkit does not mark them
    threads: int | None  # in a block, if it has a bound


class Image(NamedTuple):
    """Describes the device code for one target, and the kernels in it."""

    code: Code
    size: int  # as stored
    bodies: Mapping[str, Body] | None  # by each kernel's symbol; None for IR, whose kernels are not read
    kernels: tuple[Kernel, ...] = ()  # of a cubin, if resources were asked for


class Module(NamedTuple):
    """Holds one source's images, of which the driver takes one."""

    file: str
    images: tuple[Image, ...]
    symbols: tuple[str, ...]  # of the kernels in any of its images
    runtime: int | None = None  # the major version of the shared CUDA runtime that its file needs
    parts: tuple[Module, ...] = ()  # the modules that it was device-linked from; the driver can link them again
    is_for_x86: bool = False
    is_joined: bool = False  # its images were kept apart, and the program picks one

    @classmethod
    def from_images(cls, file: str, images: Sequence[Image]) -> Module:
        symbols = {symbol: None for image in images for symbol in image.bodies or ()}
        return cls(file, tuple(images), tuple(symbols))

    @property
    def codes(self) -> list[Code]:
        return [image.code for image in self.images]

    @property
    def has_kernels(self) -> bool:
        """Tells whether the module has kernels. One that holds IR is assumed to."""
        return bool(self.symbols) or any(image.bodies is None for image in self.images)


class Unreadable(NamedTuple):
    """Names a file that could not be read, and says why."""

    file: str
    reason: str

    def __str__(self) -> str:
        return f"{self.file} cannot be audited: {self.reason}"


class Contents(NamedTuple):
    """Holds everything that was read from the paths of an audit."""

    modules: list[Module]
    unreadable: list[Unreadable]
    needed_libraries: dict[str, list[str]]  # each shared library that is needed, with the files that need it
    file_names: set[str]  # of all the files, without their folders
    requirements: list[str]  # from wheels' metadata


def bytes_by_target(modules: Sequence[Module]) -> Counter[str]:
    """Sums the images' sizes as stored. A device-linked file keeps its parts too, once for all its modules."""
    sizes: Counter[str] = Counter()
    images = (image for module in modules for image in module.images)
    for image in sorted(images, key=lambda image: (image.code.kind, image.code.target)):
        sizes[str(image.code)] += image.size
    parts_by_file = {module.file: module.parts for module in modules if module.parts}
    for parts in parts_by_file.values():
        sizes["relocatable"] += sum(image.size for part in parts for image in part.images)
    return sizes
