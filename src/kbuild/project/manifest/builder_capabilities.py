"""Works out which of a kernel's `cuda-capabilities` kernel-builder builds on each release.

`benchmarks/kernel_builder.py` compares the results with the builder's own CMake functions.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Sequence

from kbuild.cuda import releases, targets
from kbuild.cuda.releases import NONE, Release, ReleaseSet
from kbuild.cuda.targets import Target

SPELLING = re.compile(r"[1-9][0-9]?\.[0-9][af]?(?:\+PTX)?")
# Each row gives a release, and the GPUs that the builder supports from that release on.
_OFFERED = (
    (Release(13, 0), (75, 80, 86, 87, 89, 90, 100, 110, 120, 121)),
    (Release(12, 8), (70, 72, 75, 80, 86, 87, 89, 90, 100, 101, 120)),
    (Release(0, 0), (70, 72, 75, 80, 86, 87, 89, 90)),
)
# If a kernel lists no capabilities, the builder builds for every GPU that it supports, and embeds the newest one's PTX.
_NEWEST = Target(_OFFERED[0][1][-1], "")


def offered_gpus(release: Release) -> tuple[int, ...]:
    """Returns the GPUs that the builder supports on the release."""
    return next(numbers for first, numbers in _OFFERED if release >= first)


def _choose_targets(listed: Sequence[Target], with_ptx: Collection[str], release: Release) -> set[Target]:
    """Returns the listed targets that the builder builds on the release.

    An `a` or `f` capability serves its own GPU. Every other GPU gets the highest plain capability that runs on it.
    """
    gpus = offered_gpus(release)
    chosen = {target for target in listed if target.suffix and target.number in gpus}
    for gpu in set(gpus) - {target.number for target in chosen}:
        not_newer = (target for target in listed if not target.suffix and target.number <= gpu)
        runnable = [target for target in not_newer if target.number // 10 == gpu // 10 or str(target) in with_ptx]
        if runnable:
            chosen.add(max(runnable))
    return chosen


def targets_with_ptx(capabilities: Sequence[str]) -> set[str]:
    """Returns the targets whose PTX the builder embeds on every release that builds them."""
    return targets.with_ptx(" ".join(capabilities)) if capabilities else {str(_NEWEST)}


def built_on(capabilities: Sequence[str]) -> dict[str, ReleaseSet]:
    """Returns, for each target, the releases on which the builder asks nvcc for it.

    A name that is not a valid target gets every release.
    """
    names = dict.fromkeys(map(targets.normalise, capabilities))
    with_ptx = targets_with_ptx(capabilities)
    listed = []
    releases_by_name: dict[str, ReleaseSet] = defaultdict(lambda: NONE)
    for name in names:
        if target := targets.parse(name):
            listed.append(target)
        else:
            releases_by_name[name] = releases.everything()
    for release in releases.known():
        if capabilities:
            chosen = _choose_targets(listed, with_ptx, release)
        else:
            chosen = {Target(number, "") for number in offered_gpus(release)}
        for target in chosen:
            releases_by_name[str(target)] |= releases.only(release)
    ordered_names = names or sorted(releases_by_name, key=lambda name: targets.parse(name) or ())
    return {name: releases_by_name[name] for name in ordered_names}
