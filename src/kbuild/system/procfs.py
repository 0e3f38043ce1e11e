"""Reads what Linux says about other processes, in /proc."""

from __future__ import annotations

import contextlib
import functools
import os
import stat
from collections.abc import Iterable, Iterator
from pathlib import Path

from kbuild.system import files
from kbuild.version import VERSION


def _read(path: str) -> str:
    """Returns a file of /proc, or "" if its process is gone."""
    with contextlib.suppress(OSError), open(path, "rb", buffering=0) as stream:
        return os.fsdecode(stream.readall())
    return ""


def _status_fields(pid: int) -> list[str]:
    """Returns the fields of a process's `stat` from its state on."""
    return _read(f"/proc/{pid}/stat").rpartition(")")[2].split() or ["X", "0"]


def is_stopped(pid: int) -> bool:
    return _status_fields(pid)[0] == "T"


def is_running(pid: int) -> bool:
    return _status_fields(pid)[0] in "RD"


def children(pid: int) -> list[int]:
    with contextlib.suppress(OSError):
        threads = os.listdir(f"/proc/{pid}/task")
        return [int(child) for thread in threads for child in _read(f"/proc/{pid}/task/{thread}/children").split()]
    return []


def with_descendants(pids: Iterable[int]) -> list[int]:
    family = list(pids)
    for pid in family:
        family += (child for child in children(pid) if child not in family)
    return family


def ancestors() -> Iterator[int]:
    """Yields this process's parent, its grandparent, and so on."""
    pid = os.getppid()
    while pid > 0:
        yield pid
        pid = int(_status_fields(pid)[1])


def ancestors_commands() -> Iterator[list[str]]:
    return (_read(f"/proc/{pid}/cmdline").split("\0") for pid in ancestors())


def private_bytes(pid: int) -> int:
    """Returns the resident memory of a process, less the files that it maps, which others share."""
    fields = _read(f"/proc/{pid}/statm").split()
    return (int(fields[1]) - int(fields[2])) * os.sysconf("SC_PAGE_SIZE") if fields else 0


def resident_bytes(pid: int) -> int:
    """Returns the memory that a process has resident, or 0 if it is gone."""
    fields = _read(f"/proc/{pid}/statm").split()
    return int(fields[1]) * os.sysconf("SC_PAGE_SIZE") if fields else 0


def other_runnable_threads() -> int:
    """Counts the threads of the whole machine that are on a core or wait for one, other than the caller."""
    fields = _read("/proc/loadavg").split()
    return int(fields[3].partition("/")[0]) - 1 if fields else 0


@functools.cache
def _machine_identity() -> str:
    namespaces = [os.readlink(f"/proc/self/ns/{kind}") for kind in ("pid", "user")]
    return files.digest(repr([VERSION, namespaces, _read("/proc/sys/kernel/random/boot_id")]).encode())[:12]


def private_path(parent: str, purpose: str) -> Path:
    """Returns a path in `parent` that differs between users, containers, boots and versions of kbuild."""
    return Path(parent, f"kbuild-{purpose}-{os.getuid()}-{_machine_identity()}")


def require_private(folder: Path) -> None:
    """Raises OSError unless the folder exists, and is this user's alone."""
    status = os.lstat(folder)
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.getuid() or status.st_mode & 0o077:
        raise PermissionError(f"{folder} is not private")


def private_folder(parent: str, purpose: str) -> Path:
    """Makes the folder at `private_path` if need be, and returns it. Raises OSError."""
    folder = private_path(parent, purpose)
    folder.mkdir(stat.S_IRWXU, exist_ok=True)
    require_private(folder)
    return folder
