"""Locks between processes."""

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

# Seconds between the signs of life that the holder of a work lock gives, and without one until it counts as stopped.
_HEARTBEAT = 1.0
_SILENCE = 8.0


def take(stream: BinaryIO) -> bool:
    """Locks an open file until it is closed, unless another holds it. Raises OSError where there are no locks."""
    if not ARE_AVAILABLE:
        raise OSError("this system has no file locks")
    try:
        fcntl.flock(stream, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


@contextlib.contextmanager
def locked(path: Path, keep_waiting: Callable[[], bool] = lambda: True) -> Iterator[bool]:
    """Holds a lock that the kernel releases, and yields whether it got it. Locks only save work, so none is needed."""
    is_held = False
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            while True:
                stream = stack.enter_context(open(path, "ab"))
                with contextlib.suppress(FileNotFoundError):
                    # The last holder removed the file, and a lock on a removed file keeps nobody out.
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
    """Waits for whoever is doing the same work, unless that process has been stopped, as Ctrl-Z stops a build."""
    import threading

    last_sign, noticed_at = 0, time.monotonic()
    is_done = threading.Event()

    def is_worth_waiting() -> bool:
        nonlocal last_sign, noticed_at
        with contextlib.suppress(OSError):
            if (sign := path.stat().st_mtime_ns) != last_sign:
                last_sign, noticed_at = sign, time.monotonic()
        return keep_waiting() and time.monotonic() - noticed_at < _SILENCE

    def give_signs_of_life() -> None:
        while not is_done.wait(_HEARTBEAT):
            with contextlib.suppress(OSError):
                os.utime(path)

    with locked(path, is_worth_waiting) as is_held:
        if is_held:
            threading.Thread(target=give_signs_of_life, daemon=True).start()
        try:
            yield
        finally:
            is_done.set()


@contextlib.contextmanager
def folder_locked(folder: str) -> Iterator[None]:
    """Locks a folder while a user's file in it is rewritten.

    It leaves nothing behind, and does without where there are no such locks.
    """
    with contextlib.ExitStack() as stack:
        if ARE_AVAILABLE:
            with contextlib.suppress(OSError):
                stack.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
                fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
