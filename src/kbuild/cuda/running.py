"""Which of a module's images the driver takes for a GPU, and how new it must be. `audit` and `select` both ask here."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from kbuild.cuda import drivers, gpus
from kbuild.cuda.releases import Release
from kbuild.cuda.targets import Target
from kbuild.system.enums import Word

_ZSTD_FROM, _CONCATENATION_FROM = Release(12, 4), Release(13, 4)


class Kind(Word):
    CUBIN = "cubin"
    PTX = "ptx"
    TILE = "tile"  # Tile IR, which the driver compiles as it does PTX
    LTO = "lto"  # the driver runs none; it is for the linker


class Code(NamedTuple):
    """What decides where an image runs."""

    kind: Kind
    target: Target
    version: Release | None = None  # of a cubin's toolkit, or of PTX's ISA
    is_zstd: bool = False
    is_concatenated: bool = False

    def __str__(self) -> str:
        prefix = {Kind.CUBIN: "sm_", Kind.PTX: "compute_", Kind.TILE: "tile_", Kind.LTO: "lto_"}[self.kind]
        return f"{prefix}{self.target.number}{self.target.suffix}"


class Need(NamedTuple):
    driver: int
    reason: str


def obstacle(code: Code, gpu: int) -> str:
    """Why no driver runs it on this GPU; empty if one does."""
    if code.kind is Kind.LTO:
        return f"{code} has yet to be linked"
    if code.kind is Kind.CUBIN:
        return gpus.obstacle(str(code.target), gpu, code.version)
    if code.target.suffix:
        return gpus.obstacle(str(code.target), gpu).replace("sm_", "compute_")
    return "" if code.target.number <= gpu else f"{code} is for {gpus.spelled(code.target.number)} and later"


def preference(code: Code) -> tuple[bool, int, int]:
    return (code.kind is Kind.CUBIN, *gpus.preference(str(code.target)))


def chosen(codes: Iterable[Code], gpu: int) -> Code | None:
    return max((code for code in codes if not obstacle(code, gpu)), key=preference, default=None)


def _needs(code: Code) -> list[Need]:
    found = []
    if code.version and code.kind is Kind.PTX:
        release = drivers.release_for_ptx(code.version)
        found.append(Need(drivers.of_release(release), f"PTX {code.version}, of CUDA {release}"))
    elif code.version and code.kind is Kind.TILE:
        found.append(Need(drivers.of_release(code.version), f"Tile IR {code.version}"))
    elif code.version:
        found.append(Need(drivers.of_major(code.version.major), f"CUDA {code.version.major}"))
    if code.is_zstd:
        found.append(Need(drivers.of_release(_ZSTD_FROM), "zstd compression"))
    if code.is_concatenated:
        found.append(Need(drivers.of_release(_CONCATENATION_FROM), "nvcc's --concat"))
    return found


def need_on(codes: Iterable[Code], gpu: int, runtime: int | None = None) -> Need:
    """The oldest driver for all of these. `runtime` is the major version of the shared CUDA runtime."""
    found = [need for code in codes for need in _needs(code)]
    found += [Need(drivers.of_major(runtime), f"the runtime of CUDA {runtime}")] if runtime else []
    return max([*found, Need(drivers.first_for(gpu), "this GPU")], key=lambda need: need.driver)


def driver_obstacle(code: Code, need: Need, gpu: int, driver: int) -> str:
    if drivers.has_dropped(driver, gpu):
        return f"the last driver for this GPU is {drivers.last_for(gpu)}"
    return f"{code} needs driver {drivers.spelled(need.driver, gpu)}, for {need.reason}" if driver < need.driver else ""
