"""Which of a program's entries a GPU and a toolkit would use. `select` and the JIT both ask here."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from kbuild.cuda import commandline, gpus, releases, running, targets
from kbuild.cuda.releases import Release
from kbuild.cuda.running import Code, Kind
from kbuild.project.manifest.model import Entry


class Decision(NamedTuple):
    entry: Entry
    code: Code | None  # the image of it that fits the GPU
    reason: str  # why it would not be used; empty if it would


def out_of_range(entry: Entry, release: Release) -> str:
    """Why this toolkit is not for this entry; empty if it is."""
    if entry.floor and release < entry.floor:
        return f"needs CUDA {entry.floor}; the toolkit is {release}"
    if entry.ceiling and release > entry.ceiling:
        return f"builds up to CUDA {entry.ceiling}; the toolkit is {release}"
    return ""


def lacks_target(entry: Entry, release: Release) -> bool:
    is_measured = releases.known()[0] <= release <= releases.known()[-1]
    return is_measured and targets.is_known(entry.arch) and release not in targets.available(entry.arch)


def _embedded_ptx(entry: Entry, release: Release) -> Iterator[str]:
    line, own = commandline.parse(entry.command), entry.virtual_arch.replace("sm_", "compute_")
    if entry.asks_for_ptx or (own, own) in line.images:
        yield own
    # The short forms embed more than they say.
    short = "" if line.has("--gpu-code") else line.last("--gpu-architecture") or ""
    if short.replace("compute_", "sm_") == entry.arch:
        yield entry.arch.rstrip("af")
    majors = (one for one, where in targets.meant_by("all-major").items() if release in where)
    if short.startswith("all") and entry.arch == list(majors)[-1]:
        yield entry.arch


def _as_shipped(entry: Entry, release: Release) -> list[Code]:
    """The images that the project's own build puts in its binary."""
    line = commandline.parse(entry.command)
    is_zstd = commandline.parse(entry.flags.on(release)).last("--compress-mode") in ("size", "balance")
    ptx = [one for one in map(targets.parse, _embedded_ptx(entry, release)) if one]
    own = entry.arch.replace("sm_", "compute_")
    cubins = [] if (own, own) in line.images and not line.virtual_target(entry.arch) else _cubin(entry, release)
    found = [*cubins, *(Code(Kind.PTX, target, releases.ptx_isa(release)) for target in ptx)]
    return [code._replace(is_zstd=is_zstd) for code in found]


def _cubin(entry: Entry, release: Release | None) -> list[Code]:
    return [Code(Kind.CUBIN, target, release)] if (target := targets.parse(entry.arch)) else []


def _toolkit_obstacle(entry: Entry, release: Release | None) -> str:
    if release is None:
        return ""
    # One chip can have two targets, of which each release has one.
    return out_of_range(entry, release) or f"CUDA {release} has no target {entry.arch}" * lacks_target(entry, release)


def _only_the_best(decisions: Sequence[Decision]) -> list[Decision]:
    usable = [(running.preference(one.code), one.entry) for one in decisions if one.code and not one.reason]
    best = {(entry.manifest, entry.program): entry for _, entry in sorted(usable, key=lambda pair: pair[0])}
    return [
        one
        if one.reason or (winner := best[one.entry.manifest, one.entry.program]) is one.entry
        else one._replace(reason=f"the entry for {winner.arch} fits the chip better")
        for one in decisions
    ]


def _decision(entry: Entry, codes: Sequence[Code], gpu: int, release: Release | None) -> Decision:
    if code := running.chosen(codes, gpu):
        return Decision(entry, code, _toolkit_obstacle(entry, release))
    return Decision(entry, None, running.obstacle(codes[-1], gpu) if codes else gpus.obstacle(entry.arch, gpu))


def among_cubins(entries: Sequence[Entry], gpu: int, release: Release | None) -> list[Decision]:
    """Decides among the cubins that kbuild itself compiles."""
    return _only_the_best([_decision(entry, _cubin(entry, release), gpu, release) for entry in entries])


def _has_device_code(entry: Entry, release: Release) -> bool:
    line = commandline.parse(entry.flags.on(release))
    return not entry.by_host and not all(line.is_host_code(source.path) for source in entry.sources)


def as_shipped(
    entries: Sequence[Entry], gpu: int, release: Release, driver: int | None, objection: Callable[[Entry], str]
) -> list[Decision]:
    """Decides among the images of the project's own build, with the PTX that it embeds. Host code has none."""

    def decided(entry: Entry) -> Decision:
        _, code, reason = _decision(entry, _as_shipped(entry, release), gpu, release)
        reason = reason or objection(entry)
        if code and driver and not reason:
            reason = running.driver_obstacle(code, running.need_on([code], gpu), gpu, driver)
        return Decision(entry, code, reason)

    return _only_the_best([decided(entry) for entry in entries if _has_device_code(entry, release)])
