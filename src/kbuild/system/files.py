"""Guarded reads, atomic writes, digests, and paths as people type them."""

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


def write_atomically(path: str | Path, data: bytes, *, sync: bool = True, owner: tuple[int, int] | None = None) -> None:
    """Replace `path` in one step, keeping its permissions."""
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
    """Change a file of the user's, and nothing else about it: its links, its owner, its being read-only."""
    path = os.path.realpath(path)
    try:
        status = os.stat(path)
    except FileNotFoundError:
        write_atomically(path, data)
        return
    if not status.st_mode & (stat.S_IWUSR | stat.S_IWGRP | stat.S_IWOTH) or not os.access(path, os.W_OK):
        raise OSError(errno.EACCES, "it is read-only", path)
    if status.st_nlink == 1:
        with contextlib.suppress(PermissionError):
            write_atomically(path, data, owner=(status.st_uid, status.st_gid))
            return
    # A new file would not be the same file. The tail goes first, so that a full disk leaves the old text whole.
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
    """Tells whether what bears the timestamp may have happened after the moment. Both are in nanoseconds."""
    return moment - timestamp < _RACY_NS


class State(NamedTuple):
    """What the file system says of a file. It changes whenever the file does, unless the file is young."""

    size: int
    modified: int
    changed: int
    inode: int

    def is_young(self, moment: int) -> bool:
        """`moment` is in nanoseconds."""
        return is_young(max(self.modified, self.changed), moment)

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
    absolute, here = joined(os.getcwd(), os.fspath(path)), os.getcwd()
    if absolute.startswith(here + os.sep):
        return absolute[len(here) + 1 :]
    try:
        common = os.path.commonpath([absolute, here])
    except ValueError:
        return absolute  # it is on another drive
    return absolute if os.path.dirname(common) == common else os.path.relpath(absolute)


@functools.lru_cache(maxsize=1 << 16)
def _folded(folder: str, name: str) -> str:
    return os.path.normpath(os.path.join(folder, name))


def joined(folder: str, name: str) -> str:
    """Normalised, unless that would name another file: `link/..` is not the folder that holds the link."""
    if ".." in name or ".." in folder:
        path = os.path.join(folder, name)
        climb = path[: path.rindex("..") + 2]
        if "\0" not in path and os.path.realpath(climb) != os.path.realpath(os.path.normpath(climb)):
            return path
    return _folded(folder, name)


def joiner(folder: str) -> Callable[[str], str]:
    """Returns `joined` for many names in few folders. It looks at the links of each folder only once."""
    join = functools.cache(functools.partial(joined, folder))

    def in_the_folder(name: str) -> str:
        above, last = os.path.split(name)
        return join(name) if last in ("", ".", "..") else os.path.join(join(above), last)

    return in_the_folder


def from_utf8(text: str) -> str:
    """A name from a manifest, as this process must spell it: names on disk are UTF-8 in any locale."""
    return text if text.isascii() or os.name == "nt" else os.fsdecode(text.encode(errors="surrogateescape"))


def portable(path: str) -> str:
    """Spells the path with forward slashes, as files that are shared between machines have it."""
    return path.replace(os.sep, "/")


def relative(path: str, folder: str) -> str:
    """Both are absolute and normalised. A path on another drive stays as it is."""
    if path.startswith(folder + os.sep):
        return path[len(folder) + 1 :]
    try:
        return os.path.relpath(path, folder)
    except ValueError:
        return path


def relative_inside(path: str, folder: str) -> str:
    """Names a path from the folder if it lies there, and otherwise in full."""
    return os.path.normpath(path).removeprefix(folder + os.sep)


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
    """Digests a file of any size; None if it cannot be read."""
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
