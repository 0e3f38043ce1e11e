"""File access that every layer shares: guarded reads, atomic writes, locks and kbuild's folders."""

from __future__ import annotations

import contextlib
import errno
import hashlib
import os
import stat
import time
from collections.abc import Callable, Iterator
from pathlib import Path

MAX_FILE_BYTES = 64 << 20
# As in git: a file this young could change again without its timestamps moving.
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


def stamp(path: str | Path) -> str | None:
    """A value that changes whenever the file does, or None if the file is missing or too young to tell."""
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    if time.time_ns() - max(status.st_mtime_ns, status.st_ctime_ns) < _RACY_NS:
        return None
    return f"{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}:{status.st_ino}"


@contextlib.contextmanager
def locked(path: Path, keep_waiting: Callable[[], bool] = lambda: True) -> Iterator[None]:
    """Hold a lock that the kernel releases. Locks only save work, so go on without one if need be."""
    import fcntl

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


def _own_folder(variable: str, xdg_variable: str, fallback: str, *below: str) -> Path:
    if chosen := os.environ.get(variable):
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get(xdg_variable) or os.path.expanduser(fallback), "kbuild", *below)


def cache_dir() -> Path:
    return _own_folder("KBUILD_CACHE_DIR", "XDG_CACHE_HOME", "~/.cache")


def toolchain_dir() -> Path:
    return _own_folder("KBUILD_TOOLCHAIN_DIR", "XDG_DATA_HOME", "~/.local/share", "toolchains")


def shown(path: str | Path) -> str:
    """A path as the user would type it from the working directory."""
    absolute, here = os.path.abspath(path), os.getcwd()
    if absolute.startswith(here + os.sep):
        return absolute[len(here) + 1 :]
    if os.path.dirname(common := os.path.commonpath([absolute, here])) == common:
        return absolute
    return os.path.relpath(absolute)


def usable_cores(root: str = "/") -> int:
    """The cores this process may use, within its affinity mask and its cgroup's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for limit in cgroup_values("cpu.max", root):
        quota, _, period = limit.partition(" ")
        if quota.isdigit() and period.isdigit():
            cores = min(cores, -(-int(quota) // int(period)))
    return max(cores, 1)


def usable_memory(root: str = "/") -> int:
    """The bytes that new processes may take, within the machine's free memory and the cgroup's limit."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    with contextlib.suppress(OSError):
        lines = Path(root, "proc/meminfo").read_text().splitlines()
        limits += [int(line.split()[1]) << 10 for line in lines if line.startswith("MemAvailable:")]
    for name in ("memory.max", "memory.limit_in_bytes"):
        limits += [int(limit) for limit in cgroup_values(name, root) if limit.isdigit()]
    return min(limits)


def cgroup_values(name: str, root: str = "/") -> Iterator[str]:
    """The contents of the control file `name` in this process's cgroup and in each one above it."""
    try:
        lines = Path(root, "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for line in lines:
        _, controller, group = line.split(":", 2)
        if controller in ("", name.partition(".")[0]):
            for folder in (Path(group), *Path(group).parents):
                with contextlib.suppress(OSError):
                    yield Path(root, f"sys/fs/cgroup/{controller}/{folder}", name).read_text().strip()


def project_of(path: str) -> str:
    """The folder whose files may be quoted in a report on `path`: its repository, else the working directory."""
    start = folder = os.path.realpath(os.path.dirname(path))
    while not os.path.exists(os.path.join(folder, ".git")):
        if folder == os.path.dirname(folder):
            here = os.path.realpath(os.getcwd())
            return here if is_within(start, here) and here != os.sep else start
        folder = os.path.dirname(folder)
    return folder


def is_within(path: str, folder: str) -> bool:
    """Both are real paths."""
    return path == folder or path.startswith(folder.rstrip(os.sep) + os.sep)


CACHE_TAG = (
    "Signature: 8a477f597d28d172789f06886806bc55\n# This folder is kbuild's cache. See https://bford.info/cachedir/\n"
)


def make_cache_folder(cache: Path, below: str) -> Path:
    """Only a cache that kbuild itself created is tagged: the tag makes backup tools skip the whole folder."""
    folder = cache / below
    if not folder.is_dir():
        is_ours = not cache.is_dir() or not any(cache.iterdir())
        folder.mkdir(parents=True, exist_ok=True)
        if is_ours:
            write_atomically(cache / "CACHEDIR.TAG", CACHE_TAG.encode(), sync=False)
    return folder


def digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def digest_of(path: str | Path) -> str | None:
    """None if it cannot be read. Unlike `read_file`, it takes a file of any size."""
    try:
        if not stat.S_ISREG(os.stat(path).st_mode):
            return None
        with open(path, "rb") as stream:
            state = hashlib.sha256()
            while block := stream.read(1 << 20):
                state.update(block)
    except (OSError, ValueError):
        return None
    return state.hexdigest()
