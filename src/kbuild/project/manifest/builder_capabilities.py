"""Which of a kernel's `cuda-capabilities` kernel-builder builds on each release.

`benchmarks/kernel_builder.py` holds this against the builder's own CMake functions.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Sequence

from kbuild.cuda import releases, targets
from kbuild.cuda.releases import NONE, Release, ReleaseSet
from kbuild.cuda.targets import Target

SPELLING = re.compile(r"[1-9][0-9]?\.[0-9][af]?(?:\+PTX)?")
# From which release on it builds for which GPUs.
_OFFERED = (
    (Release(13, 0), (75, 80, 86, 87, 89, 90, 100, 110, 120, 121)),
    (Release(12, 8), (70, 72, 75, 80, 86, 87, 89, 90, 100, 101, 120)),
    (Release(0, 0), (70, 72, 75, 80, 86, 87, 89, 90)),
)
# For a kernel that lists none, it builds what it offers, and embeds the PTX of the last.
_NEWEST = Target(_OFFERED[0][1][-1], "")


def offered(release: Release) -> tuple[int, ...]:
    return next(numbers for first, numbers in _OFFERED if release >= first)


def _chosen(listed: Sequence[Target], with_ptx: Collection[str], release: Release) -> set[Target]:
    """An `a` or `f` capability takes its own GPU. Each other GPU gets the highest plain one that runs on it."""
    gpus = offered(release)
    chosen = {one for one in listed if one.suffix and one.number in gpus}
    for gpu in set(gpus) - {one.number for one in chosen}:
        below = (one for one in listed if not one.suffix and one.number <= gpu)
        if running := [one for one in below if one.number // 10 == gpu // 10 or str(one) in with_ptx]:
            chosen.add(max(running))
    return chosen


def embedding_ptx(capabilities: Sequence[str]) -> set[str]:
    """The targets whose PTX it embeds on every release that builds them."""
    return targets.with_ptx(" ".join(capabilities)) if capabilities else {str(_NEWEST)}


def built_on(capabilities: Sequence[str]) -> dict[str, ReleaseSet]:
    """Each target, with the releases on which the builder asks nvcc for it. A name that is no target keeps them all."""
    names = dict.fromkeys(map(targets.normalise, capabilities))
    listed, with_ptx = list(filter(None, map(targets.parse, names))), embedding_ptx(capabilities)
    found = defaultdict(lambda: NONE, {name: NONE if targets.parse(name) else releases.everything() for name in names})
    for release in releases.known():
        if capabilities:
            chosen = _chosen(listed, with_ptx, release)
        else:
            chosen = {Target(number, "") for number in offered(release)}
        for target in chosen:
            found[str(target)] |= releases.only(release)
    return {name: found[name] for name in names or sorted(found, key=lambda name: targets.parse(name) or ())}
