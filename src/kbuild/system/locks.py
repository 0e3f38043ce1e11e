"""Locks between processes."""

from __future__ import annotations

import contextlib
import os
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

if sys.platform != "win32":
    import fcntl


@contextlib.contextmanager
def locked(path: Path, keep_waiting: Callable[[], bool] = lambda: True) -> Iterator[None]:
    """Hold a lock that the kernel releases. Locks only save work, so go on without one if need be."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            while True:
                stream = stack.enter_context(open(path, "ab"))
                with contextlib.suppress(BlockingIOError, FileNotFoundError):
                    fcntl.flock(stream, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    # The last holder removed the file, and a lock on a removed file keeps nobody out.
                    if os.path.samestat(os.fstat(stream.fileno()), os.stat(path)):
                        stack.callback(path.unlink, missing_ok=True)
                        break
                stack.close()
                if not keep_waiting():
                    break
                time.sleep(0.02)
        yield


@contextlib.contextmanager
def folder_locked(folder: str) -> Iterator[None]:
    """Locks a folder while a user's file in it is rewritten.

    It leaves nothing behind, and does without where there are no such locks.
    """
    with contextlib.ExitStack() as stack:
        if sys.platform != "win32":
            with contextlib.suppress(OSError):
                stack.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
                fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
