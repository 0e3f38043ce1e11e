"""Sets of releases and targets, put into words that follow the name of an instruction or a header."""

from __future__ import annotations

from collections.abc import Sequence

from kbuild.cuda import releases, targets
from kbuild.cuda.releases import Release, ReleaseSet


def availability(support: ReleaseSet, within: ReleaseSet | None = None) -> str:
    """`within` is all that could be hoped for, such as the releases that have the target."""
    within = releases.everything() if within is None else within
    found = support & within
    if not found:
        return "is in no release"
    if found == within.since(found.oldest):
        return f"needs CUDA {found.oldest}"
    if found == within - within.after(found.newest):
        return f"was removed after CUDA {found.newest}"
    return f"is only in CUDA {found}"


def of_name(support: ReleaseSet, target: str) -> str:
    available = targets.available(target)
    return availability(support, available) if support & available else f"does not exist on {target}"


def target_list(names: Sequence[str]) -> str:
    known = targets.known()
    if names and list(names) == known[known.index(names[0]) :]:
        return f"{names[0]} or newer"
    if len(names) > 1:
        return f"{', '.join(names[:-1])} or {names[-1]}"
    return names[0] if names else "no target"


def instruction(support: ReleaseSet, target: str, having: Sequence[str], isa: Release | None, feature: str) -> str:
    available = targets.available(target)
    if not support:
        return f"does not exist on {target}" + (f"; it needs {target_list(having)}" if having else "")
    first = support.oldest
    named = f"({feature}) " if feature else ""
    if support == available:
        return f"{named}needs PTX ISA {isa}" if isa else f"{named}is in every release that has {target}"
    earlier = available.before(first)
    if support == available.since(first) and releases.ptx_isa(earlier.newest) < releases.ptx_isa(first):
        last = releases.ptx_isa(earlier.newest)
        needed = isa if isa and isa > last else releases.ptx_isa(first)
        return f"{named}needs PTX ISA {needed}, which is CUDA {first}; {earlier.newest} stops at {last}"
    return f"{named}{availability(support, available)} on {target}"
