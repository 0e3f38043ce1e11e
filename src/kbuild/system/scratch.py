"""Temporary folders that a later run clears away if their owner was killed."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import shutil
import stat
import tempfile
import time
from collections.abc import Iterator

from kbuild.system import files, locks

_NAME = re.compile(r"kbuild-scratch-[0-9a-f]{16}")
# The owner locks this file for as long as it lives.
_OWNER = ".owner"
# Seconds. A new folder is not locked yet.
_GRACE = 60
_SOME_ROOM = 64 << 10


@contextlib.contextmanager
def folder() -> Iterator[str]:
    """Yields a private folder in the temporary one, and removes it afterwards."""
    _clear_abandoned_once()
    path = os.path.join(tempfile.gettempdir(), f"kbuild-scratch-{os.urandom(8).hex()}")
    os.mkdir(path, stat.S_IRWXU)
    try:
        with open(os.path.join(path, _OWNER), "xb") as owner:
            with contextlib.suppress(OSError):
                locks.take(owner)
            yield path
    finally:
        _remove(path)


def has_room(path: str) -> bool:
    """Tells whether the folder can still be written. Only a write shows a quota."""
    try:
        with tempfile.TemporaryFile(dir=path) as stream:
            stream.write(os.urandom(_SOME_ROOM))
            stream.flush()
    except OSError:
        return False
    return True


def _remove(top: str) -> None:
    # A recorded build may leave folders that cannot be written. `tempfile` would follow links to put that right.
    pending = [top]
    for path in pending:
        with contextlib.suppress(OSError):
            os.chmod(path, stat.S_IRWXU)
        pending += (os.path.join(path, name) for name, is_folder in files.listing(path) if is_folder)
    shutil.rmtree(top, ignore_errors=True)


def _is_abandoned(path: str) -> bool:
    status = os.lstat(path)
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.getuid() or time.time() - status.st_mtime < _GRACE:
        return False
    try:
        with open(os.path.join(path, _OWNER), "r+b") as owner:
            return locks.take(owner)
    except FileNotFoundError:
        return True


def clear_abandoned() -> None:
    """Removes this user's scratch folders whose owner has died."""
    if not locks.ARE_AVAILABLE:
        return
    with contextlib.suppress(OSError):
        home = tempfile.gettempdir()
        for name in filter(_NAME.fullmatch, os.listdir(home)):
            with contextlib.suppress(OSError):
                if _is_abandoned(path := os.path.join(home, name)):
                    _remove(path)


_clear_abandoned_once = functools.cache(clear_abandoned)
