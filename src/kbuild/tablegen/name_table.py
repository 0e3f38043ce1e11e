"""Measures which names, members, overloads and PTX wrappers each release offers on each target."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from kbuild.analysis import ptx_needs
from kbuild.cuda import headers, releases
from kbuild.cuda.releases import Release
from kbuild.tablegen import bench, declarations
from kbuild.tablegen.frontend import FrontEnd
from kbuild.tablegen.header_table import has_whole_cccl
from kbuild.toolchain.toolkit import Toolkit

# The headers test __CUDA_ARCH__ at these steps. Each stands for the targets up to the next.
_TIERS = {"core": ("sm_75", "sm_80", "sm_90", "sm_100"), "cccl": ("sm_90",), "implicit": ("sm_90",)}
Job = tuple[FrontEnd, str, str]
Wrapper = tuple[str, int, Sequence[tuple[str, dict[str, str]]]]


@functools.cache
def _cells(part: str, tier: str, release: Release) -> dict[int, str]:
    """The cells that a measurement stands for, by their bits."""
    numbers = [int(name[3:]) for name in _TIERS[part]]

    def tier_of(target: str) -> str:
        return f"sm_{max((n for n in numbers if n <= int(target[3:].rstrip('af'))), default=numbers[0])}"

    return {
        1 << bit: target for bit, (target, at) in enumerate(bench.cells()) if at == release and tier_of(target) == tier
    }


def _survey(job: Job) -> dict[str, Any]:
    return declarations.survey(*job)


def _existing(candidates: dict[str, list[str]], job: Job) -> list[str]:
    return list(declarations.existing(*job, candidates[job[1]]))


def _wrapper_masks(
    wrappers: Iterable[Wrapper], cells: dict[int, str], release: Release, masks: dict[tuple[str, int], int]
) -> None:
    for name, count, blocks in wrappers:
        for bit, target in cells.items():
            needs = (need for text, widths in blocks for need in ptx_needs.of_asm(text, widths, target))
            if masks[name, count] & bit or not any(
                need.fails_on & releases.only(release) and not need.doubt for need in needs
            ):
                masks[name, count] |= bit


def generate(toolkits: Sequence[Toolkit]) -> None:
    fronts = [FrontEnd(toolkit, toolkits) for toolkit in toolkits]
    jobs = [
        (front, part, tier)
        for part, tiers in _TIERS.items()
        for front in reversed(fronts)
        for tier in tiers
        if front.has_target(tier) and has_whole_cccl(front.toolkit)
    ]
    # A release that cannot be measured gets whatever either of its neighbours has.
    stands_for = {front.release: [front.release] for front in fronts}
    for before, front, after in zip(fronts, fronts[1:], fronts[2:], strict=False):
        if not has_whole_cccl(front.toolkit):
            stands_for[before.release].append(front.release)
            stands_for[after.release].append(front.release)

    def cells(job: Job) -> int:
        return sum(bit for release in stands_for[job[0].release] for bit in _cells(job[1], job[2], release))

    everywhere = (1 << len(bench.cells())) - 1
    seen: dict[str, dict[str, int]] = defaultdict(lambda: defaultdict(int))
    overloads: dict[str, dict[str, int]] = defaultdict(lambda: defaultdict(int))
    wrapped: dict[tuple[str, int], int] = defaultdict(int)
    for job, survey in zip(jobs, bench.in_parallel(_survey, jobs), strict=True):
        front, part, tier = job
        for name in survey["names"]:
            seen[part][name] |= cells(job)
        for signature in survey["overloads"] if part == "core" else ():
            name, _, kinds = signature[:-1].partition("(")
            overloads[name][kinds] |= cells(job)
        wrappers = declarations.ptx_wrappers(front) if part == "cccl" else survey["wrappers"]
        for release in stands_for[front.release]:
            _wrapper_masks(wrappers, _cells(part, tier, release), release, wrapped)
    bench.log("surveyed the headers")

    macros = {
        name
        for header in ("cuda.h", "cuda_fp4.h", "math_constants.h", headers.IMPLICIT)
        for name, _, _ in headers.defined_by(header)
    }
    candidates = {
        part: sorted(name for name, mask in seen[part].items() if mask != everywhere) for part in ("core", "cccl")
    }
    candidates["core"] = sorted({*candidates["core"], *(name for name in macros if name[0] != "_")})
    probes = [job for job in jobs if job[1] in candidates]
    declared: dict[str, int] = defaultdict(int)
    for job, found in zip(probes, bench.in_parallel(functools.partial(_existing, candidates), probes), strict=True):
        for name in found:
            declared[name] |= cells(job)
    # A member that is reached through another member is judged by its name alone.
    for name, mask in {**seen["core"], **declared}.items():
        if "." in name:
            declared[name[name.index(".") :]] |= mask
    groups = defaultdict(list)
    for name, mask in sorted(declared.items()):
        if mask != everywhere:
            groups[mask].append(name)

    wrappers_of: dict[str, dict[int, int]] = defaultdict(dict)
    for (name, count), mask in sorted(wrapped.items()):
        if mask and (name in seen["core"] or name in seen["cccl"]):
            wrappers_of[name][count] = mask
    record = {
        "declared": [{"names": listed, "on": bench.support_of_mask(mask)} for mask, listed in groups.items()],
        "overloads": {
            name: {kinds: bench.support_of_mask(mask) for kinds, mask in sorted(found.items())}
            for name, found in sorted(overloads.items())
            if set(found.values()) != {everywhere}
        },
        "wrappers": {
            name: {str(count): bench.support_of_mask(mask) for count, mask in found.items()}
            for name, found in wrappers_of.items()
            if set(found.values()) != {declared.get(name, everywhere)}
            and (name not in overloads or len(overloads[name]) == 1)
        },
        "device_functions": " ".join(sorted(overloads)),
        "implicit": " ".join(name for name in sorted(seen["implicit"]) if declared.get(name, everywhere) != everywhere),
    }
    bench.write_table("names", record)
