"""Reads files safely, writes them atomically, digests them, and converts between the spellings of a path."""

from __future__ import annotations

import contextlib
import errno
import functools
import hashlib
import os
import stat
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

MAX_FILE_BYTES = 64 << 20
# As in git, a file this young could change again and keep its timestamps. Timestamps come from a coarser
# clock than ours, and on a network file system from another machine's clock.
_RACY_NS = 2_000_000_000


def read_file(path: str | Path, limit: int | None = MAX_FILE_BYTES) -> bytes:
    """Reads a regular file of at most `limit` bytes. A named pipe or a device raises OSError and never blocks."""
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


def write_atomically(path: str | Path, data: bytes, *, sync: bool = True, owner: tuple[int, int] | None = None) -> None:
    """Replaces the file in one step, keeping its permissions. `owner` is a user id and a group id."""
    folder, name = os.path.split(path)
    temporary = os.path.join(folder, f".{name[:100]}.{os.urandom(6).hex()}.tmp")
    try:
        with open(temporary, "xb") as stream:
            stream.write(data)
            if sync:
                stream.flush()
                os.fsync(stream.fileno())
        if owner and hasattr(os, "chown"):
            os.chown(temporary, *owner)
        with contextlib.suppress(FileNotFoundError):
            os.chmod(temporary, stat.S_IMODE(os.stat(path).st_mode))
        os.replace(temporary, path)
    except BaseException:
        with contextlib.suppress(OSError):
            os.unlink(temporary)
        raise


def rewrite(path: str, data: bytes) -> None:
    """Replaces the content of a user's file, keeping its links and its owner. A read-only file raises OSError."""
    path = os.path.realpath(path)
    try:
        status = os.stat(path)
    except FileNotFoundError:
        write_atomically(path, data)
        return
    write_bits = status.st_mode & (stat.S_IWUSR | stat.S_IWGRP | stat.S_IWOTH)
    if not write_bits or not os.access(path, os.W_OK):
        raise OSError(errno.EACCES, "it is read-only", path)
    if status.st_nlink == 1:
        with contextlib.suppress(PermissionError):
            write_atomically(path, data, owner=(status.st_uid, status.st_gid))
            return
    # A new file would lose the hard links or the owner, so write in place. The part beyond the old end is written
    # first, so that a full disk leaves the old content intact.
    with open(path, "r+b", buffering=0) as stream:
        try:
            stream.seek(status.st_size)
            if stream.write(data[status.st_size :]) < len(data) - status.st_size:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), path)
        except OSError:
            stream.truncate(status.st_size)
            raise
        stream.seek(0)
        stream.write(data[: status.st_size])
        stream.truncate(len(data))
        os.fsync(stream.fileno())


def is_young(timestamp: int, moment: int) -> bool:
    """Tells whether a timestamp is too recent to prove that its event came before `moment`. Both are in nanoseconds."""
    return moment - timestamp < _RACY_NS


class State(NamedTuple):
    """Holds a file's size, times and inode. One of them changes whenever the file does, unless the file is young."""

    size: int
    modified: int
    changed: int
    inode: int

    def is_young(self, moment: int) -> bool:
        """Tells whether the file may have changed after `moment`, which is in nanoseconds."""
        return is_young(max(self.modified, self.changed), moment)

    def stamp(self, moment: int) -> str | None:
        """Returns the state as a string, or None if the file is too young at `moment` for its state to be trusted."""
        return None if self.is_young(moment) else f"{self.size}:{self.modified}:{self.changed}:{self.inode}"


def state(path: str | Path) -> State | None:
    """Returns the file's state, or None if the file cannot be examined."""
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    return State(status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino)


def stamp(path: str | Path) -> str | None:
    """Returns a string that changes whenever the file does, or None if the file is missing or too young to tell."""
    file_state = state(path)
    return file_state.stamp(time.time_ns()) if file_state else None


def display_path(path: str | Path) -> str:
    """Returns the path as the user would type it from the working directory."""
    cwd = os.getcwd()
    absolute = joined(cwd, os.fspath(path))
    if absolute.startswith(cwd + os.sep):
        return absolute[len(cwd) + 1 :]
    try:
        common = os.path.commonpath([absolute, cwd])
    except ValueError:
        return absolute  # it is on another drive
    shares_only_the_root = os.path.dirname(common) == common
    return absolute if shares_only_the_root else os.path.relpath(absolute)


@functools.lru_cache(maxsize=1 << 16)
def _join_normalised(folder: str, name: str) -> str:
    return os.path.normpath(os.path.join(folder, name))


def joined(folder: str, name: str) -> str:
    """Joins a folder and a name, and normalises the path unless that would make it name another file.

    That can happen because `link/..` is not the folder that holds the link.
    """
    if ".." in name or ".." in folder:
        path = os.path.join(folder, name)
        through_last_dots = path[: path.rindex("..") + 2]
        if "\0" not in path and os.path.realpath(through_last_dots) != os.path.realpath(
            os.path.normpath(through_last_dots)
        ):
            return path
    return _join_normalised(folder, name)


def joiner(folder: str) -> Callable[[str], str]:
    """Returns a faster `joined` for many names in few folders, which looks at each folder's links only once."""
    join = functools.cache(functools.partial(joined, folder))

    def join_name(name: str) -> str:
        parent, last = os.path.split(name)
        return join(name) if last in ("", ".", "..") else os.path.join(join(parent), last)

    return functools.cache(join_name)


def from_utf8(text: str) -> str:
    """Converts a name from a manifest to this process's file system encoding. Names on disk are UTF-8 in any locale."""
    return text if text.isascii() or os.name == "nt" else os.fsdecode(text.encode(errors="surrogateescape"))


def portable(path: str) -> str:
    """Spells the path with forward slashes, as files that are shared between machines have it."""
    return path.replace(os.sep, "/")


def relative(path: str, folder: str) -> str:
    """Returns the path relative to the folder, or unchanged if it is on another drive.

    Both arguments must be absolute and normalised.
    """
    if path.startswith(folder + os.sep):
        return path[len(folder) + 1 :]
    try:
        return os.path.relpath(path, folder)
    except ValueError:
        return path


def relative_inside(path: str, folder: str) -> str:
    """Returns the path relative to the folder if it lies inside the folder, and otherwise in full."""
    return os.path.normpath(path).removeprefix(folder + os.sep)


def listing(folder: str) -> list[tuple[str, bool]]:
    """Returns the folder's sorted names, each with whether it is a folder. An unreadable folder gives an empty list."""
    try:
        with os.scandir(folder) as children:
            return sorted((child.name, child.is_dir(follow_symlinks=False)) for child in children)
    except (OSError, ValueError):
        return []


def is_within(path: str, folder: str) -> bool:
    """Tells whether the path is the folder or lies under it. Both must have their links resolved."""
    return path == folder or path.startswith(folder.rstrip(os.sep) + os.sep)


def digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def digest_of(path: str | Path) -> str | None:
    """Returns the digest of a file of any size, or None if the file cannot be read."""
    try:
        if not stat.S_ISREG(os.stat(path).st_mode):
            return None
        with open(path, "rb") as stream:
            hasher = hashlib.sha256()
            while block := stream.read(1 << 20):
                hasher.update(block)
    except (OSError, ValueError):
        return None
    return hasher.hexdigest()
