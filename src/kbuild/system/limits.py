"""Finds out how many cores and how much memory this process may use."""

from __future__ import annotations

import contextlib
import functools
import os
import re
from collections.abc import Iterator
from pathlib import Path

from kbuild.errors import KbuildError

# The rest is left to the system, the build tool and kbuild's own processes.
_SHARE_FOR_COMPILES = 0.85
# The control files and the statistics of cgroup v2, and then of v1.
_MEMORY_LIMITS = ("memory.max", "memory.limit_in_bytes")
_UNRECLAIMABLE = re.compile(r"^(?:anon|shmem|total_rss|total_shmem) (\d+)$", re.M)


def parse_size(text: str) -> int:
    """Converts a size such as "500M" or "5G" to bytes."""
    match = re.fullmatch(r"\s*(\d{1,15}(?:\.\d+)?)\s*([KMGT]?)(?:i?B)?\s*", text, re.I)
    if match is None:
        raise KbuildError(f"{text!r} is not a size; write one such as 500M or 5G")
    exponent = ("", "K", "M", "G", "T").index(match[2].upper())
    return int(float(match[1]) * 1024**exponent)


def _cpu_quotas(root: str) -> Iterator[tuple[str, str]]:
    """Yields the quota and the period of each CPU limit, from cgroup v2 and then from cgroup v1."""
    for limit in cgroup_values("cpu.max", root):
        quota, _, period = limit.partition(" ")
        yield quota, period
    yield from zip(cgroup_values("cpu.cfs_quota_us", root), cgroup_values("cpu.cfs_period_us", root), strict=False)


def usable_cores(root: str = "/") -> int:
    """Returns the number of cores that this process may use, within its affinity mask and its cgroup's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else (os.cpu_count() or 1)
    for quota, period in _cpu_quotas(root):
        if quota.isdigit() and period.isdigit() and int(period):
            quota_rounded_up = (int(quota) + int(period) - 1) // int(period)
            cores = min(cores, quota_rounded_up)
    return max(cores, 1)


def free_memory(root: str = "/") -> int:
    """Returns the bytes that the machine and the cgroup could still give, if they dropped their cached files."""
    amounts = [_physical_memory()]
    with contextlib.suppress(OSError):
        lines = Path(root, "proc/meminfo").read_text().splitlines()
        amounts += [int(line.split()[1]) << 10 for line in lines if line.startswith("MemAvailable:")]
    for name in _MEMORY_LIMITS:
        for limit, statistics in zip(cgroup_values(name, root), cgroup_values("memory.stat", root), strict=False):
            if limit.isdigit():
                amounts.append(int(limit) - sum(map(int, _UNRECLAIMABLE.findall(statistics))))
    return min(amounts)


def _physical_memory() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def memory_budget(root: str = "/") -> int:
    """Returns the bytes that all of a user's compiles may take together: KBUILD_MEMORY, or most of what there is."""
    if setting := os.environ.get("KBUILD_MEMORY"):
        try:
            return parse_size(setting)
        except KbuildError as error:
            raise KbuildError(f"KBUILD_MEMORY: {error}") from None
    limits = [_physical_memory()]
    for name in _MEMORY_LIMITS:
        limits += [int(limit) for limit in cgroup_values(name, root) if limit.isdigit()]
    return int(min(limits) * _SHARE_FOR_COMPILES)


def has_size_limit() -> bool:
    """Tells whether `ulimit` limits this process's memory or the size of its files."""
    import resource  # Windows lacks this module, and the commands that compile nothing must work there

    kinds = (resource.RLIMIT_AS, resource.RLIMIT_DATA, resource.RLIMIT_FSIZE)
    return any(resource.getrlimit(kind)[0] != resource.RLIM_INFINITY for kind in kinds)


@functools.cache
def _control_files(name: str, root: str) -> list[Path]:
    """Lists the control files with this name, in this process's cgroup and in each cgroup above it."""
    try:
        lines = Path(root, "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return []
    paths: list[Path] = []
    for line in lines:
        _, controller, group = line.split(":", 2)
        if not controller or name.partition(".")[0] in controller.split(","):
            folders = (Path(group), *Path(group).parents)
            paths += (Path(root, f"sys/fs/cgroup/{controller}/{folder}", name) for folder in folders)
    return list(filter(os.path.exists, paths))


def cgroup_values(name: str, root: str = "/") -> Iterator[str]:
    """Yields the content of the control file `name` in this process's cgroup and in each cgroup above it."""
    for path in _control_files(name, root):
        with contextlib.suppress(OSError):
            yield path.read_text().strip()
