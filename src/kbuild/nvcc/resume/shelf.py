"""Holds one user's paused compilers and precompiled headers, each in a folder, and evicts them.

The shelf is a private folder in the system's temporary folder. While it holds anything, a janitor process removes what
has been idle, and the least recently used of whatever exceeds its share of the memory.
"""

from __future__ import annotations

import contextlib
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path

from kbuild.system import locks, procfs
from kbuild.system.limits import memory_budget

_DEFAULT_IDLE_SECONDS = 600
_SHARE_OF_MEMORY = 0.3
_JANITOR_LOCK = ".janitor"
_SECONDS_BETWEEN_ROUNDS = 1.0


class Surprise(Exception):
    """The step must run plainly. The message is the reason."""


def idle_seconds(environment: Mapping[str, str]) -> int:
    """Returns how long something stays on the shelf unused. Zero turns resuming off."""
    if environment.get("KBUILD_RESUME") == "0":
        return 0
    setting = environment.get("KBUILD_RESUME_IDLE", "")
    return int(setting) if setting.isdecimal() else _DEFAULT_IDLE_SECONDS


def location() -> Path:
    return procfs.private_path(tempfile.gettempdir(), "shelf")


def names() -> set[str]:
    """Lists the entries. Raises Surprise if the shelf is not this user's alone."""
    try:
        procfs.require_private(location())
        return set(os.listdir(location())) - {_JANITOR_LOCK}
    except FileNotFoundError:
        return set()
    except PermissionError:
        raise Surprise("its folder is not private") from None


def capacity() -> int:
    return int(memory_budget() * _SHARE_OF_MEMORY)


def claim(name: str, idle: int) -> Path | None:
    """Makes an entry's folder and returns it, or returns None if another process has made it."""
    entry = procfs.private_folder(tempfile.gettempdir(), "shelf") / name
    try:
        entry.mkdir()
    except FileExistsError:
        return None
    (entry / "idle").write_text(str(idle))
    _ensure_janitor()
    return entry


def touch(entry: Path) -> None:
    with contextlib.suppress(OSError):
        os.utime(entry)


def connect(entry: Path) -> socket.socket:
    """Connects to an entry's socket, by a path that is short enough however deep the shelf lies."""
    folder = os.open(entry, os.O_PATH)
    connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    try:
        connection.connect(f"/proc/self/fd/{folder}/socket")
    except OSError:
        connection.close()
        raise
    finally:
        os.close(folder)
    return connection


def process_of(entry: Path) -> int | None:
    """Returns the id of the entry's paused compiler, if that still runs."""
    with contextlib.suppress(OSError, ValueError):
        pid = int((entry / "pid").read_text())
        if os.path.samefile(f"/proc/{pid}/cwd", entry):
            return pid
    return None


def _is_busy(pid: int | None) -> bool:
    """Tells whether a compiler is still parsing its prefix, or has forked for a job."""
    return pid is not None and (procfs.is_running(pid) or bool(procfs.children(pid)))


def size_of(entry: Path) -> int:
    """Returns the bytes that an entry takes. Its files count too, since a temporary folder is often in memory."""
    size = 0
    with contextlib.suppress(OSError):
        size = sum(path.lstat().st_size for path in entry.iterdir())
    pid = process_of(entry)
    return size + (procfs.resident_bytes(pid) if pid else 0)


def remove(entry: Path) -> None:
    """Removes an entry. A compiler that is busy ends by itself after its jobs."""
    pid = process_of(entry)
    if pid and not _is_busy(pid):
        with contextlib.suppress(OSError):
            os.kill(pid, signal.SIGKILL)
    shutil.rmtree(entry, ignore_errors=True)


def _by_last_use() -> list[tuple[float, Path]]:
    entries = []
    for name in names():
        with contextlib.suppress(OSError):
            entries.append((os.stat(location() / name).st_mtime, location() / name))
    return sorted(entries)


def _shrink_to(limit: int) -> int:
    """Removes the least recently used entries that no job is using until the rest fit, and returns their size."""
    sizes = {entry: size_of(entry) for _, entry in _by_last_use()}
    total = sum(sizes.values())
    for entry, size in sizes.items():
        if total > limit and not _is_busy(process_of(entry)):
            remove(entry)
            total -= size
    return total


def give_way(limit: int) -> int:
    """Makes room for a step that needs memory. Returns the bytes that the shelf still takes."""
    try:
        return _shrink_to(limit)
    except Surprise:
        return 0


def clear() -> None:
    """Removes all that no job is using, and then the shelf itself if it is empty."""
    give_way(-1)
    with contextlib.suppress(Surprise):
        _remove_if_empty()


def _remove_if_empty() -> bool:
    """Removes the shelf if it has no entries, and tells whether it has none."""
    if names():
        return False
    # Whoever adds an entry from now on makes a new lock, and starts a new janitor.
    (location() / _JANITOR_LOCK).unlink(missing_ok=True)
    with contextlib.suppress(OSError):
        location().rmdir()
    return not names()


def _remove_idle() -> None:
    for last_use, entry in _by_last_use():
        idle = _DEFAULT_IDLE_SECONDS
        with contextlib.suppress(OSError, ValueError):
            idle = int((entry / "idle").read_text())
        if _is_busy(process_of(entry)):
            touch(entry)
        elif time.time() - last_use > idle:
            remove(entry)


def _ensure_janitor() -> None:
    with open(location() / _JANITOR_LOCK, "ab") as lock:
        if not locks.take(lock):
            return
        # The janitor inherits the lock. The shell leaves it behind, so that this process need not wait for it.
        package_parent = str(Path(__file__).parents[3])
        program = f"import sys; sys.path.insert(0, {package_parent!r}); import {__name__} as shelf; shelf.keep_tidy()"
        subprocess.run(
            ["/bin/sh", "-c", '"$@" &', "sh", sys.executable, "-I", "-S", "-c", program],
            stdin=subprocess.DEVNULL,
            stdout=lock,
            stderr=subprocess.DEVNULL,
            cwd=os.sep,
            env={"TMPDIR": str(location().parent), "KBUILD_MEMORY": os.environ.get("KBUILD_MEMORY", "")},
            start_new_session=True,
            check=False,
        )


def keep_tidy() -> None:
    """Runs the janitor, until the shelf is empty."""
    while True:
        time.sleep(_SECONDS_BETWEEN_ROUNDS)
        _remove_idle()
        _shrink_to(capacity())
        if _remove_if_empty():
            return
