"""Finds out how many cores and how much memory this process may use."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path

from kbuild.errors import KbuildError

# The rest is left to the system, the build tool and kbuild's own processes.
_SHARE_FOR_COMPILES = 0.85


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


def usable_memory(root: str = "/") -> int:
    """Returns the bytes that new processes may take, within the machine's free memory and the cgroup's limit."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    with contextlib.suppress(OSError):
        lines = Path(root, "proc/meminfo").read_text().splitlines()
        limits += [int(line.split()[1]) << 10 for line in lines if line.startswith("MemAvailable:")]
    for name in ("memory.max", "memory.limit_in_bytes"):
        limits += [int(limit) for limit in cgroup_values(name, root) if limit.isdigit()]
    return min(limits)


def memory_budget(root: str = "/") -> int:
    """Returns the bytes that all of a user's compiles may take together: KBUILD_MEMORY, or most of what there is."""
    if setting := os.environ.get("KBUILD_MEMORY"):
        return parse_size(setting)
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for name in ("memory.max", "memory.limit_in_bytes"):
        limits += [int(limit) for limit in cgroup_values(name, root) if limit.isdigit()]
    return int(min(limits) * _SHARE_FOR_COMPILES)


def resident_bytes(pid: int) -> int:
    """Returns the memory that a process has resident, other than its program's files, or 0 if it is gone."""
    try:
        _, resident, file_backed, *_ = map(int, Path(f"/proc/{pid}/statm").read_text().split())
    except (OSError, ValueError):
        return 0
    return (resident - file_backed) * os.sysconf("SC_PAGE_SIZE")


def has_size_limit() -> bool:
    """Tells whether `ulimit` limits this process's memory or the size of its files."""
    import resource  # Windows lacks this module, and the commands that compile nothing must work there

    kinds = (resource.RLIMIT_AS, resource.RLIMIT_DATA, resource.RLIMIT_FSIZE)
    return any(resource.getrlimit(kind)[0] != resource.RLIM_INFINITY for kind in kinds)


def cgroup_values(name: str, root: str = "/") -> Iterator[str]:
    """Yields the content of the control file `name` in this process's cgroup and in each cgroup above it."""
    try:
        lines = Path(root, "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for line in lines:
        _, controller, group = line.split(":", 2)
        if not controller or name.partition(".")[0] in controller.split(","):
            for folder in (Path(group), *Path(group).parents):
                with contextlib.suppress(OSError):
                    yield Path(root, f"sys/fs/cgroup/{controller}/{folder}", name).read_text().strip()
