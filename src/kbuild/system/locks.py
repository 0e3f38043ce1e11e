"""Provides file locks between processes."""

from __future__ import annotations

import contextlib
import os
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO

ARE_AVAILABLE = sys.platform != "win32"
if sys.platform != "win32":
    import fcntl

# The holder of a work lock touches the lock file this often.
_HEARTBEAT_SECONDS = 1.0
# A holder that has not touched the lock file for this long counts as stopped.
_STOPPED_AFTER_SECONDS = 8.0
_LONGEST_MOMENT = 1.0


def take(stream: BinaryIO) -> bool:
    """Tries to lock an open file until it is closed, and tells whether it got the lock.

    Raises OSError where there are no locks.
    """
    if not ARE_AVAILABLE:
        raise OSError("this system has no file locks")
    try:
        fcntl.flock(stream, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def is_held(stream: BinaryIO) -> bool:
    """Tells whether someone has taken the lock of an open file."""
    try:
        fcntl.flock(stream, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    return False


@contextlib.contextmanager
def briefly_locked(folder: Path) -> Iterator[None]:
    """Locks a folder that nobody holds for more than a moment. A holder that was stopped is waited for only briefly."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        deadline = time.monotonic() + _LONGEST_MOMENT
        while time.monotonic() < deadline:
            with contextlib.suppress(BlockingIOError):
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            time.sleep(0.002)
        yield
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def locked(path: Path, keep_waiting: Callable[[], bool] = lambda: True) -> Iterator[bool]:
    """Holds a lock that the kernel releases, and yields whether it got the lock.

    It retries for as long as `keep_waiting` returns true. Locks only save work, so callers go on without one.
    """
    is_held = False
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            while True:
                stream = stack.enter_context(open(path, "ab"))
                with contextlib.suppress(FileNotFoundError):
                    # The last holder may have removed the file, and a lock on a removed file keeps nobody out.
                    if take(stream) and os.path.samestat(os.fstat(stream.fileno()), os.stat(path)):
                        stack.callback(path.unlink, missing_ok=True)
                        is_held = True
                        break
                stack.close()
                if not keep_waiting():
                    break
                time.sleep(0.02)
        yield is_held


@contextlib.contextmanager
def work_locked(path: Path, keep_waiting: Callable[[], bool]) -> Iterator[None]:
    """Holds a lock on a piece of work, after waiting for any process that is doing the same work.

    The wait ends early if that process has been stopped, as Ctrl-Z stops a build.
    """
    import threading

    last_heartbeat = 0
    noticed_at = time.monotonic()
    is_done = threading.Event()

    def is_worth_waiting() -> bool:
        nonlocal last_heartbeat, noticed_at
        with contextlib.suppress(OSError):
            if (heartbeat := path.stat().st_mtime_ns) != last_heartbeat:
                last_heartbeat = heartbeat
                noticed_at = time.monotonic()
        return keep_waiting() and time.monotonic() - noticed_at < _STOPPED_AFTER_SECONDS

    def send_heartbeats() -> None:
        while not is_done.wait(_HEARTBEAT_SECONDS):
            with contextlib.suppress(OSError):
                os.utime(path)

    with locked(path, is_worth_waiting) as is_held:
        if is_held:
            threading.Thread(target=send_heartbeats, daemon=True).start()
        try:
            yield
        finally:
            is_done.set()


@contextlib.contextmanager
def folder_locked(folder: str) -> Iterator[None]:
    """Locks a folder while a user's file in it is rewritten.

    It leaves no lock file behind. Where folders cannot be locked, the block runs without a lock.
    """
    with contextlib.ExitStack() as stack:
        if ARE_AVAILABLE:
            with contextlib.suppress(OSError):
                descriptor = os.open(folder, os.O_RDONLY)
                stack.callback(os.close, descriptor)
                fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
