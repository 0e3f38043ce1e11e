"""Puts sets of releases and targets into words that follow the name of an instruction or a header in a message."""

from __future__ import annotations

from collections.abc import Sequence

from kbuild.cuda import releases, targets
from kbuild.cuda.releases import Release, ReleaseSet


def availability(support: ReleaseSet, within: ReleaseSet | None = None) -> str:
    """Says which releases have something. `within` is the releases to consider, such as those that have a target."""
    within = releases.everything() if within is None else within
    supported = support & within
    if not supported:
        return "is in no release"
    if supported == within.since(supported.oldest):
        return f"needs CUDA {supported.oldest}"
    if supported == within - within.after(supported.newest):
        return f"was removed after CUDA {supported.newest}"
    return f"is only in CUDA {supported}"


def name_availability(support: ReleaseSet, target: str) -> str:
    """Says which releases have a name on the target."""
    available = targets.available(target)
    return availability(support, available) if support & available else f"does not exist on {target}"


def target_list(names: Sequence[str]) -> str:
    """Lists targets in words: "sm_90 or newer", or "sm_90a or sm_100a"."""
    known = targets.known()
    if names and list(names) == known[known.index(names[0]) :]:
        return f"{names[0]} or newer"
    if len(names) > 1:
        return f"{', '.join(names[:-1])} or {names[-1]}"
    return names[0] if names else "no target"


def instruction(support: ReleaseSet, target: str, having: Sequence[str], isa: Release | None, feature: str) -> str:
    """Says which releases assemble an instruction on the target.

    `having` lists the targets that have the instruction. `feature` is ptxas's name for what it needs, and `isa` is the
    PTX ISA version that ptxas asks for.
    """
    available = targets.available(target)
    if not support:
        return f"does not exist on {target}" + (f"; it needs {target_list(having)}" if having else "")
    first = support.oldest
    prefix = f"({feature}) " if feature else ""
    if support == available:
        return f"{prefix}needs PTX ISA {isa}" if isa else f"{prefix}is in every release that has {target}"
    earlier = available.before(first)
    if support == available.since(first) and releases.ptx_isa(earlier.newest) < releases.ptx_isa(first):
        earlier_isa = releases.ptx_isa(earlier.newest)
        needed = isa if isa and isa > earlier_isa else releases.ptx_isa(first)
        return f"{prefix}needs PTX ISA {needed}, which is CUDA {first}; {earlier.newest} stops at {earlier_isa}"
    return f"{prefix}{availability(support, available)} on {target}"
