"""Sets of releases and targets, put into words that follow the name of an instruction or a header."""

from __future__ import annotations

from collections.abc import Sequence

from kbuild.cuda import releases, targets
from kbuild.cuda.releases import Release, ReleaseSet


def availability(support: ReleaseSet, within: ReleaseSet | None = None) -> str:
    """`within` is all that could be hoped for, such as the releases that have the target."""
    within = releases.everything() if within is None else within
    members = releases.members(support & within)
    if not members:
        return "is in no release"
    if support & within == within & releases.between(members[0]):
        return f"needs CUDA {members[0]}"
    if support & within == within & releases.between(releases.known()[0], members[-1]):
        return f"was removed after CUDA {members[-1]}"
    return f"is only in CUDA {releases.describe(support & within)}"


def of_name(support: ReleaseSet, target: str) -> str:
    available = targets.available(target)
    return availability(support, available) if support & available else f"does not exist on {target}"


def target_list(names: Sequence[str]) -> str:
    known = targets.known()
    if names and list(names) == known[known.index(names[0]) :]:
        return f"{names[0]} or newer"
    return ", ".join(names[:-1]) + " or " * (len(names) > 1) + names[-1] if names else "no target"


def instruction(support: ReleaseSet, target: str, having: Sequence[str], isa: Release | None, feature: str) -> str:
    available = targets.available(target)
    if not support:
        return f"does not exist on {target}" + (f"; it needs {target_list(having)}" if having else "")
    first = releases.members(support)[0]
    named = f"({feature}) " if feature else ""
    if support == available:
        return f"{named}needs PTX ISA {isa}" if isa else f"{named}is in every release that has {target}"
    earlier = releases.members(available & ~releases.between(first))
    if support == available & releases.between(first) and releases.ptx_isa(earlier[-1]) < releases.ptx_isa(first):
        last = releases.ptx_isa(earlier[-1])
        needed = isa if isa and isa > last else releases.ptx_isa(first)
        return f"{named}needs PTX ISA {needed}, which is CUDA {first}; {earlier[-1]} stops at {last}"
    return f"{named}{availability(support, available)} on {target}"
