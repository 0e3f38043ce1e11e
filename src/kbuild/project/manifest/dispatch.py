"""Decides which of a kernel's entries a given GPU and toolkit would use, for `select` and for the JIT."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from kbuild.cuda import commandline, gpus, releases, running, targets
from kbuild.cuda.releases import Release
from kbuild.cuda.running import Code, ImageKind
from kbuild.project.manifest.model import Entry


class Decision(NamedTuple):
    """Says whether an entry would be used, and if not, why."""

    entry: Entry
    code: Code | None  # the entry's image that fits the GPU
    reason: str  # why the entry would not be used; empty if it would


def out_of_range(entry: Entry, release: Release) -> str:
    """Returns why the release is outside the entry's declared range, or "" if it is inside."""
    if entry.floor and release < entry.floor:
        return f"needs CUDA {entry.floor}; the toolkit is {release}"
    if entry.ceiling and release > entry.ceiling:
        return f"builds up to CUDA {entry.ceiling}; the toolkit is {release}"
    return ""


def lacks_target(entry: Entry, release: Release) -> bool:
    """Tells whether the tables show that the release does not support the entry's target."""
    is_measured = releases.known()[0] <= release <= releases.known()[-1]
    return is_measured and targets.is_known(entry.arch) and release not in targets.available(entry.arch)


def _embedded_ptx(entry: Entry, release: Release) -> Iterator[str]:
    """Yields the targets whose PTX the project's build embeds for the entry."""
    line = commandline.parse(entry.command)
    virtual = entry.virtual_arch.replace("sm_", "compute_")
    if entry.asks_for_ptx or (virtual, virtual) in line.images:
        yield virtual
    # Without `--gpu-code`, `-arch` is a shorthand that also embeds PTX.
    shorthand = "" if line.has("--gpu-code") else line.last("--gpu-architecture") or ""
    if shorthand.replace("compute_", "sm_") == entry.arch:
        yield entry.arch.rstrip("af")
    major_targets = targets.meant_by("all-major")
    if shorthand.startswith("all"):
        on_release = [arch for arch, supported in major_targets.items() if release in supported]
        if entry.arch == on_release[-1]:
            yield entry.arch


def _shipped_images(entry: Entry, release: Release) -> list[Code]:
    """Returns the images that the project's own build puts in its binary."""
    line = commandline.parse(entry.command)
    is_zstd = commandline.parse(entry.flags.on(release)).last("--compress-mode") in ("size", "balance")
    virtual = entry.arch.replace("sm_", "compute_")
    is_ptx_only = (virtual, virtual) in line.images and not line.virtual_target(entry.arch)
    images = [] if is_ptx_only else _cubin(entry, release)
    for name in _embedded_ptx(entry, release):
        if target := targets.parse(name):
            images.append(Code(ImageKind.PTX, target, releases.ptx_isa(release)))
    return [image._replace(is_zstd=is_zstd) for image in images]


def _cubin(entry: Entry, release: Release | None) -> list[Code]:
    """Returns a list of the entry's one cubin, or an empty list if its target is invalid."""
    target = targets.parse(entry.arch)
    return [Code(ImageKind.CUBIN, target, release)] if target else []


def _toolkit_obstacle(entry: Entry, release: Release | None) -> str:
    """Returns why the release cannot build the entry, or "" if it can."""
    if release is None:
        return ""
    if reason := out_of_range(entry, release):
        return reason
    # A renamed chip has two targets, and each release knows only one of them.
    if lacks_target(entry, release):
        return f"CUDA {release} has no target {entry.arch}"
    return ""


def _keep_best_fit(decisions: Sequence[Decision]) -> list[Decision]:
    """Rejects every usable entry except the one of each kernel that fits the GPU best."""
    usable = [
        (running.preference(decision.code), decision.entry)
        for decision in decisions
        if decision.code and not decision.reason
    ]
    best = {(entry.manifest, entry.program): entry for _, entry in sorted(usable, key=lambda pair: pair[0])}
    result = []
    for decision in decisions:
        if not decision.reason:
            winner = best[decision.entry.manifest, decision.entry.program]
            if winner is not decision.entry:
                decision = decision._replace(reason=f"the entry for {winner.arch} fits the chip better")
        result.append(decision)
    return result


def _decide(entry: Entry, codes: Sequence[Code], gpu: int, release: Release | None) -> Decision:
    """Decides whether the GPU and the release can use the entry, given the entry's images."""
    if code := running.chosen(codes, gpu):
        return Decision(entry, code, _toolkit_obstacle(entry, release))
    return Decision(entry, None, running.obstacle(codes[-1], gpu) if codes else gpus.obstacle(entry.arch, gpu))


def decide_among_cubins(entries: Sequence[Entry], gpu: int, release: Release | None) -> list[Decision]:
    """Decides among the cubins that kbuild itself compiles."""
    return _keep_best_fit([_decide(entry, _cubin(entry, release), gpu, release) for entry in entries])


def _has_device_code(entry: Entry, release: Release) -> bool:
    line = commandline.parse(entry.flags.on(release))
    return not entry.by_host and not all(line.is_host_code(source.path) for source in entry.sources)


def decide_as_shipped(
    entries: Sequence[Entry], gpu: int, release: Release, driver: int | None, objection: Callable[[Entry], str]
) -> list[Decision]:
    """Decides among the images of the project's own build, including the PTX that it embeds.

    Entries with host code only are left out. `objection` returns the caller's own reason to reject an entry, or "".
    """

    def decide(entry: Entry) -> Decision:
        _, code, reason = _decide(entry, _shipped_images(entry, release), gpu, release)
        reason = reason or objection(entry)
        if code and driver and not reason:
            reason = running.driver_obstacle(code, running.need_on([code], gpu), gpu, driver)
        return Decision(entry, code, reason)

    return _keep_best_fit([decide(entry) for entry in entries if _has_device_code(entry, release)])
