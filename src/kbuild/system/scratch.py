"""Makes temporary folders that a later run clears away if their owner was killed."""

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

_FOLDER_NAME = re.compile(r"kbuild-scratch-[0-9a-f]{16}")
# The owner locks this file for as long as it lives.
_OWNER_FILE = ".owner"
# A folder younger than this is left alone, because its owner may not have locked it yet.
_GRACE_SECONDS = 60
_TEST_WRITE_BYTES = 64 << 10


@contextlib.contextmanager
def folder() -> Iterator[str]:
    """Yields a private folder inside the system's temporary folder, and removes it afterwards."""
    _clear_abandoned_once()
    path = os.path.join(tempfile.gettempdir(), f"kbuild-scratch-{os.urandom(8).hex()}")
    os.mkdir(path, stat.S_IRWXU)
    try:
        with open(os.path.join(path, _OWNER_FILE), "xb") as owner:
            with contextlib.suppress(OSError):
                locks.take(owner)
            yield path
    finally:
        _remove(path)


def has_room(path: str) -> bool:
    """Tells whether the folder can still be written. It tries a write, because nothing else shows a full quota."""
    try:
        with tempfile.TemporaryFile(dir=path) as stream:
            stream.write(os.urandom(_TEST_WRITE_BYTES))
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
        pending.extend(os.path.join(path, name) for name, is_folder in files.listing(path) if is_folder)
    shutil.rmtree(top, ignore_errors=True)


def _is_abandoned(path: str) -> bool:
    status = os.lstat(path)
    is_our_folder = stat.S_ISDIR(status.st_mode) and status.st_uid == os.getuid()
    if not is_our_folder or time.time() - status.st_mtime < _GRACE_SECONDS:
        return False
    try:
        with open(os.path.join(path, _OWNER_FILE), "r+b") as owner:
            return locks.take(owner)
    except FileNotFoundError:
        return True


def clear_abandoned() -> None:
    """Removes this user's scratch folders whose owner has died."""
    if not locks.ARE_AVAILABLE:
        return
    with contextlib.suppress(OSError):
        temporary_dir = tempfile.gettempdir()
        for name in filter(_FOLDER_NAME.fullmatch, os.listdir(temporary_dir)):
            with contextlib.suppress(OSError):
                if _is_abandoned(path := os.path.join(temporary_dir, name)):
                    _remove(path)


_clear_abandoned_once = functools.cache(clear_abandoned)
