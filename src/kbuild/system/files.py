"""Guarded reads, atomic writes, digests, and paths as people type them."""

from __future__ import annotations

import contextlib
import errno
import hashlib
import os
import stat
import time
from pathlib import Path
from typing import NamedTuple

MAX_FILE_BYTES = 64 << 20
# As in git: a file this young could change again without its timestamps moving. They come from a coarser
# clock than ours, and on a network from another machine's.
_RACY_NS = 2_000_000_000


def read_file(path: str | Path, limit: int | None = MAX_FILE_BYTES) -> bytes:
    """Read a regular file of sane size; a named pipe or a device raises OSError and never blocks."""
    descriptor = os.open(path, os.O_RDONLY | getattr(os, "O_NONBLOCK", 0) | getattr(os, "O_BINARY", 0))
    try:
        status = os.fstat(descriptor)
        if not stat.S_ISREG(status.st_mode):
            raise OSError(errno.EINVAL, "not a regular file", str(path))
        if limit and status.st_size > limit:
            raise OSError(errno.EFBIG, f"larger than the limit of {limit >> 20} MiB", str(path))
        with open(descriptor, "rb", buffering=0, closefd=False) as stream:
            return stream.readall()
    finally:
        os.close(descriptor)


def write_atomically(path: str | Path, data: bytes, *, sync: bool = True) -> None:
    """Replace `path` in one step, keeping its permissions."""
    folder, name = os.path.split(path)
    temporary = os.path.join(folder, f".{name[:100]}.{os.urandom(6).hex()}.tmp")
    try:
        with open(temporary, "xb") as stream:
            stream.write(data)
            if sync:
                stream.flush()
                os.fsync(stream.fileno())
        with contextlib.suppress(FileNotFoundError):
            os.chmod(temporary, stat.S_IMODE(os.stat(path).st_mode))
        os.replace(temporary, path)
    except BaseException:
        with contextlib.suppress(OSError):
            os.unlink(temporary)
        raise


class State(NamedTuple):
    """What the file system says of a file. It changes whenever the file does, unless the file is young."""

    size: int
    modified: int
    changed: int
    inode: int

    def is_young(self, moment: int) -> bool:
        """`moment` is in nanoseconds."""
        return moment - max(self.modified, self.changed) < _RACY_NS

    def stamp(self, moment: int) -> str | None:
        return None if self.is_young(moment) else f"{self.size}:{self.modified}:{self.changed}:{self.inode}"


def state(path: str | Path) -> State | None:
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    return State(status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino)


def stamp(path: str | Path) -> str | None:
    """A value that changes whenever the file does, or None if the file is missing or too young to tell."""
    found = state(path)
    return found.stamp(time.time_ns()) if found else None


def shown(path: str | Path) -> str:
    """A path as the user would type it from the working directory."""
    absolute, here = os.path.abspath(path), os.getcwd()
    if absolute.startswith(here + os.sep):
        return absolute[len(here) + 1 :]
    if os.path.dirname(common := os.path.commonpath([absolute, here])) == common:
        return absolute
    return os.path.relpath(absolute)


def relative(path: str, folder: str) -> str:
    """Both are absolute and normalised. A path on another drive stays as it is."""
    if path.startswith(folder + os.sep):
        return path[len(folder) + 1 :]
    try:
        return os.path.relpath(path, folder)
    except ValueError:
        return path


def listing(folder: str) -> list[tuple[str, bool]]:
    """Each name in it, in order, and whether it is a folder itself; none if it cannot be read."""
    try:
        with os.scandir(folder) as children:
            return sorted((child.name, child.is_dir(follow_symlinks=False)) for child in children)
    except (OSError, ValueError):
        return []


def is_within(path: str, folder: str) -> bool:
    """Both are real paths."""
    return path == folder or path.startswith(folder.rstrip(os.sep) + os.sep)


def digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def digest_of(path: str | Path) -> str | None:
    """None if it cannot be read. Unlike `read_file`, it takes a file of any size."""
    try:
        if not stat.S_ISREG(os.stat(path).st_mode):
            return None
        with open(path, "rb") as stream:
            hashed = hashlib.sha256()
            while block := stream.read(1 << 20):
                hashed.update(block)
    except (OSError, ValueError):
        return None
    return hashed.hexdigest()
