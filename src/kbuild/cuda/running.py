"""Says which image the driver loads on a GPU, and how new the driver must be. `audit` and `select` both use this."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from kbuild.cuda import drivers, gpus
from kbuild.cuda.releases import Release
from kbuild.cuda.targets import Target
from kbuild.system.enums import StrEnum

_ZSTD_FROM = Release(12, 4)
_CONCATENATION_FROM = Release(13, 4)


class ImageKind(StrEnum):
    """Names the format of an image."""

    CUBIN = "cubin"
    PTX = "ptx"
    TILE = "tile"  # Tile IR, which the driver compiles as it does PTX
    LTO = "lto"  # the driver runs none; it is for the linker


class Code(NamedTuple):
    """Holds the properties of an image that decide where it runs."""

    kind: ImageKind
    target: Target
    version: Release | None = None  # of a cubin's toolkit, or of PTX's ISA
    is_zstd: bool = False
    is_concatenated: bool = False

    def __str__(self) -> str:
        prefix = {ImageKind.CUBIN: "sm_", ImageKind.PTX: "compute_", ImageKind.TILE: "tile_", ImageKind.LTO: "lto_"}[
            self.kind
        ]
        return f"{prefix}{self.target.number}{self.target.suffix}"


class DriverNeed(NamedTuple):
    """Holds the oldest driver that something needs, and the reason."""

    driver: int
    reason: str


def obstacle(code: Code, gpu: int) -> str:
    """Returns the reason that no driver runs the image on this GPU; empty if some driver does."""
    if code.kind is ImageKind.LTO:
        return f"{code} has yet to be linked"
    if code.kind is ImageKind.CUBIN:
        return gpus.obstacle(str(code.target), gpu, code.version)
    if code.target.suffix:
        return gpus.obstacle(str(code.target), gpu).replace("sm_", "compute_")
    return "" if code.target.number <= gpu else f"{code} is for {gpus.format_capability(code.target.number)} and later"


def preference(code: Code) -> tuple[bool, int, int]:
    """Returns a key that ranks images as the driver does: cubins first, and then the most specific target."""
    return (code.kind is ImageKind.CUBIN, *gpus.preference(str(code.target)))


def chosen(codes: Iterable[Code], gpu: int) -> Code | None:
    """Returns the image that the driver loads on this GPU; None if none runs there."""
    return max((code for code in codes if not obstacle(code, gpu)), key=preference, default=None)


def _driver_needs(code: Code) -> list[DriverNeed]:
    needs = []
    if code.version and code.kind is ImageKind.PTX:
        release = drivers.release_for_ptx(code.version)
        needs.append(DriverNeed(drivers.first_for_release(release), f"PTX {code.version}, of CUDA {release}"))
    elif code.version and code.kind is ImageKind.TILE:
        needs.append(DriverNeed(drivers.first_for_release(code.version), f"Tile IR {code.version}"))
    elif code.version:
        needs.append(DriverNeed(drivers.first_for_major(code.version.major), f"CUDA {code.version.major}"))
    if code.is_zstd:
        needs.append(DriverNeed(drivers.first_for_release(_ZSTD_FROM), "zstd compression"))
    if code.is_concatenated:
        needs.append(DriverNeed(drivers.first_for_release(_CONCATENATION_FROM), "nvcc's --concat"))
    return needs


def need_on(codes: Iterable[Code], gpu: int, runtime: int | None = None) -> DriverNeed:
    """Returns the oldest driver that runs all the images. `runtime` is the shared CUDA runtime's major version."""
    needs = [need for code in codes for need in _driver_needs(code)]
    if runtime:
        needs.append(DriverNeed(drivers.first_for_major(runtime), f"the runtime of CUDA {runtime}"))
    needs.append(DriverNeed(drivers.first_for(gpu), "this GPU"))
    return max(needs, key=lambda need: need.driver)


def driver_obstacle(code: Code, need: DriverNeed, gpu: int, driver: int) -> str:
    """Returns the reason that this driver is too new or too old to run the image on the GPU; empty if it is neither."""
    if drivers.has_dropped(driver, gpu):
        return f"the last driver for this GPU is {drivers.last_for(gpu)}"
    return (
        f"{code} needs driver {drivers.display_name(need.driver, gpu)}, for {need.reason}"
        if driver < need.driver
        else ""
    )
