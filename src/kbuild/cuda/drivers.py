"""Says which NVIDIA driver a release, a PTX version or a GPU needs. A driver is known by its branch, such as 570."""

from __future__ import annotations

import re

from kbuild.cuda import gpus, releases, targets
from kbuild.cuda.releases import Release
from kbuild.errors import SelectionError

# From NVIDIA's release notes; 13.4 and 13.5 from the versions of its nvidia-ml-py.
_SHIPPED_WITH = {
    releases.named(name): int(branch)
    for name, branch in re.findall(
        r"(\S+):(\d+)",
        """10.0:410 10.1:418 10.2:440 11.0:450 11.1:455 11.2:460 11.3:465 11.4:470 11.5:495 11.6:510 11.7:515 11.8:520
        12.0:525 12.1:530 12.2:535 12.3:545 12.4:550 12.5:555 12.6:560 12.7:565 12.8:570 12.9:575
        13.0:580 13.1:590 13.2:595 13.3:610 13.4:615 13.5:620""",
    )
}
NEWEST = max(_SHIPPED_WITH.values())
# The tables of targets start at 11.8, which is later than these GPUs.
_FIRST_FOR = {80: 450, 86: 455, 87: 470}
# The last branch for the GPUs below each compute capability.
_LAST_BELOW = {30: 390, 50: 470, 75: 580}
# Jetson numbers its driver and Linux for Tegra differently. These are the first versions with each CUDA release.
_JETSON = {(32, 0): "10.2", (35, 0): "11.4", (36, 0): "12.2", (36, 4): "12.6", (38, 0): "13.0"}
_JETSON |= {(540, 0): "12.2", (540, 4): "12.6"}


def first_for_release(release: Release) -> int:
    """Returns the first driver that supports all of the release. Past the table, this is only a lower bound."""
    return next((branch for shipped, branch in _SHIPPED_WITH.items() if shipped >= release), NEWEST + 1)


def first_for_major(major: int) -> int:
    """Returns the first driver of a major release. Machine code and the runtime run on any driver of their major."""
    return first_for_release(Release(major, 0))


def release_of(driver: int) -> Release:
    """Returns the newest release that the driver fully supports, or else the oldest in the table."""
    return max((release for release, branch in _SHIPPED_WITH.items() if branch <= driver), default=min(_SHIPPED_WITH))


def release_for_ptx(version: Release) -> Release:
    """Returns the oldest release that takes a PTX version. Outside the tables, PTX's major is four below CUDA's."""
    known = releases.known()
    if releases.ptx_isa(known[0]) <= version <= releases.ptx_isa(known[-1]):
        return next(release for release in known if releases.ptx_isa(release) >= version)
    return Release(version.major + 4, version.minor)


def first_for(gpu: int) -> int:
    """Returns the first driver that supports the GPU; 0 if that is older than the table, or unknown."""
    if gpu in _FIRST_FOR:
        return _FIRST_FOR[gpu]
    available = targets.available(f"sm_{gpu}")
    return first_for_release(available.oldest) if available and gpu > 80 else 0


def last_for(gpu: int) -> int | None:
    """Returns the last driver that supports the GPU; None if the newest does."""
    return next((branch for below, branch in _LAST_BELOW.items() if gpu < below), None)


def has_dropped(driver: int, gpu: int) -> bool:
    """Tells whether the driver is too new for the GPU. A branch's updates can take the next numbers: 475 is of 470."""
    last = last_for(gpu)
    return last is not None and driver >= last + 10


def display_name(driver: int, gpu: int) -> str:
    """Names a driver as its user knows it. Jetson's have other numbers, and come with a JetPack."""
    return f"JetPack's for CUDA {release_of(driver)}" if gpus.is_tegra(gpu) else str(driver)


def parse(text: str) -> int:
    """Reads a version such as 570.86.10, or the CUDA release that nvidia-smi shows beside it."""
    if match := re.fullmatch(r"[rR]?([0-9]{2,3})(?:\.([0-9]{1,9}))?(?:\.[0-9]+)*", text.strip()):
        version = (int(match[1]), int(match[2] or 0))
        jetson_releases = [name for first, name in _JETSON.items() if first[0] == version[0] and first <= version]
        if jetson_releases:
            return first_for_release(releases.named(jetson_releases[-1]))
        if len(match[1]) == 3:
            return version[0]
    if (release := releases.parse(text)) and release.major >= min(_SHIPPED_WITH).major:
        return first_for_release(release)
    raise SelectionError(f"{text!r} is no driver; write its version, as in 570.86, or its CUDA release, as in 12.8")
