"""Walks folders, wheels and archives for the binaries in them."""

from __future__ import annotations

import contextlib
import errno
import lzma
import os
import re
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import IO

from kbuild.audit import archives, binaries, fatbin, hosts, joining, ptx
from kbuild.audit.binaries import Binary
from kbuild.audit.model import Contents, DamagedError, Unreadable
from kbuild.errors import KbuildError
from kbuild.system import files, scratch
from kbuild.system.limits import usable_cores

_ZIP_MAGIC = b"PK\3\4"
_WINDOWS_IMPORT_MAGIC = b"\0\0\xff\xff\0\0"  # a member of an import library, which is named after its DLL
_ARCHIVE_MAGICS = (archives.MAGIC, archives.THIN_MAGIC)
_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, RuntimeError, ValueError, OverflowError)
_HEAD_SIZE = 64  # enough to tell a file's format
_LARGEST_MEMBER = 16 << 30
_LARGEST_METADATA = 1 << 20
_MAX_NESTING = 2
_COPY_BLOCK_SIZE = 1 << 20
_THREADS = 3  # each holds an unpacked image, and more would only wait for Python's lock
_NAMED_AS_CODE = re.compile(r"\.(?:cubin|fatbin|ptx|whl|dll|pyd|exe|o|a|so(?:\.\d+)*)$", re.I)
_LINKER_SCRIPT = re.compile(rb"\s*(?:/\*|INPUT|GROUP|OUTPUT_FORMAT)")
_REQUIREMENT = re.compile(r"^Requires-Dist: *(.+)", re.M)
_X86_WHEEL = re.compile(r"(?:x86_64|amd64)\.whl$")


def _should_read(name: str, head: bytes) -> bool:
    """Tells whether a file may hold device code. One named like a binary counts whatever it holds: it may be broken."""
    if head.startswith((binaries.ELF_MAGIC, binaries.TILE_IR_MAGIC, fatbin.MAGIC, *_ARCHIVE_MAGICS)):
        return True
    if ptx.is_from_nvcc(head):
        return True
    if head.startswith(_WINDOWS_IMPORT_MAGIC):
        return False
    if name.lower().endswith((".obj", ".o")) and hosts.is_windows_object(head):
        return True
    is_linker_script = not name.endswith(".ptx") and _LINKER_SCRIPT.match(head)
    return bool(_NAMED_AS_CODE.search(name)) and not is_linker_script


def _read_head(path: str) -> bytes:
    with open(path, "rb") as stream:
        return stream.read(_HEAD_SIZE)


@contextlib.contextmanager
def _zip_errors_as_damage() -> Iterator[None]:
    try:
        yield
    except (*_ZIP_ERRORS, OSError) as error:
        # A seek to a negative offset, or a bad stream of bzip2, is the file's fault; a full disk is not.
        if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):
            raise
        raise DamagedError(f"the zip file cannot be read ({error})") from None


class _Reader:
    """Reads files into `contents`.

    In its methods, `path` is where the bytes lie, `name` is shown to the user, and `depth` counts the wheels and
    archives around the file.
    """

    def __init__(self, pool: Executor, with_resources: bool) -> None:
        self._pool = pool
        self._with_resources = with_resources
        self.contents = Contents([], [], {}, set(), [])

    @contextlib.contextmanager
    def _noting_damage(self, name: str) -> Iterator[None]:
        """Lists the file as unreadable if the block raises DamagedError, so that the other files are still read."""
        try:
            yield
        except DamagedError as error:
            self.contents.unreadable.append(Unreadable(name, str(error)))

    def _read_member(self, stream: IO[bytes], size: int, name: str, depth: int) -> None:
        """Reads a member of a wheel or an archive through a copy, since a compressed one allows no random access."""
        head = stream.read(min(size, _HEAD_SIZE))
        if not _should_read(name, head):
            return
        if size > _LARGEST_MEMBER or depth >= _MAX_NESTING:
            raise DamagedError("it is larger than the limit of 16 GiB, or nested too deeply")
        with scratch.folder() as folder:
            copy_path = os.path.join(folder, "member")
            with open(copy_path, "wb") as copy:
                copy.write(head)
                while remaining := size - copy.tell():
                    block = stream.read(min(remaining, _COPY_BLOCK_SIZE))
                    if not block:
                        raise DamagedError("it is cut short")
                    copy.write(block)
            self.read_file(copy_path, name, depth + 1)

    def _read_wheel(self, path: str, name: str, depth: int) -> None:
        modules = self.contents.modules
        first_index = len(modules)
        with _zip_errors_as_damage(), zipfile.ZipFile(path) as wheel:
            for member in wheel.infolist():
                if member.filename.endswith("/"):
                    continue
                inner_name = f"{name}/{member.filename}"
                with self._noting_damage(inner_name), _zip_errors_as_damage(), wheel.open(member) as stream:
                    if member.filename.endswith(".dist-info/METADATA"):
                        metadata = stream.read(_LARGEST_METADATA).decode(errors="replace")
                        self.contents.requirements.extend(_REQUIREMENT.findall(metadata))
                    else:
                        self._read_member(stream, member.file_size, inner_name, depth)
        if _X86_WHEEL.search(name):
            modules[first_index:] = [module._replace(is_for_x86=True) for module in modules[first_index:]]

    def _read_archive(self, path: str, name: str, depth: int) -> None:
        """Reads a static library. Its modules are listed under its own name, and not under their members'."""
        modules = self.contents.modules
        first_index = len(modules)
        with open(path, "rb") as stream:
            for member in archives.members(stream, os.path.getsize(path)):
                inner_name = f"{name}/{member.name}"
                thin_member_path = os.path.join(os.path.dirname(path), member.name)
                with self._noting_damage(inner_name):
                    if member.start is not None:
                        stream.seek(member.start)
                        self._read_member(stream, member.size, inner_name, depth)
                    elif depth == 0 and os.path.isfile(thin_member_path):
                        self.read_file(thin_member_path, inner_name, depth + 1)
                    else:
                        raise DamagedError("the archive is thin, and this member is not beside it")
        modules[first_index:] = [module._replace(file=name) for module in modules[first_index:]]

    def read_file(self, path: str, name: str, depth: int = 0) -> None:
        """Reads a wheel, an archive or a single binary."""
        self.contents.file_names.add(os.path.basename(name))
        head = _read_head(path)
        with self._noting_damage(name):
            if head.startswith(_ZIP_MAGIC):
                self._read_wheel(path, name, depth)
            elif head.startswith(_ARCHIVE_MAGICS):
                self._read_archive(path, name, depth)
            else:
                binary = Binary(path, name, self._pool, with_resources=self._with_resources)
                self.contents.modules.extend(binary.modules(head))
                for library in binary.needed_libraries:
                    self.contents.needed_libraries.setdefault(library, []).append(name)


def _find_binaries(path: str, unreadable: list[Unreadable]) -> Iterator[str]:
    """Yields the path itself if it is a file, or else the binaries under it. Errors are added to `unreadable`."""
    if not os.path.isdir(path):
        if not os.path.isfile(path):
            raise KbuildError(f"{path} is no file or folder")
        yield path
        return

    def note_error(error: OSError) -> None:
        unreadable.append(Unreadable(files.display_path(error.filename), error.strerror or "it cannot be opened"))

    for folder, subfolders, names in os.walk(path, onerror=note_error):
        subfolders.sort()
        for name in sorted(names):
            file_path = os.path.join(folder, name)
            if not os.path.isfile(file_path):
                continue
            try:
                head = _read_head(file_path)
            except OSError as error:
                note_error(error)
                continue
            if _should_read(file_path, head):
                yield file_path


def read(paths: Sequence[str], *, with_resources: bool) -> Contents:
    """Reads all the device code. Every image is unpacked, so that a corrupt one is found."""
    # Unpacking takes most of the time, and does not hold Python's lock.
    pool = ThreadPoolExecutor(min(usable_cores(), _THREADS))
    reader = _Reader(pool, with_resources)
    contents = reader.contents
    try:
        binary_paths = [file for path in paths for file in _find_binaries(path, contents.unreadable)]
        contents.file_names.update(map(os.path.basename, binary_paths))
        # A library and the symbolic links to it are read once.
        by_real_path = {os.path.realpath(path): path for path in binary_paths}
        for path in by_real_path.values():
            reader.read_file(path, files.portable(files.display_path(path)))
    finally:
        pool.shutdown(cancel_futures=True)
    if not any(module.has_kernels for module in contents.modules):
        raise KbuildError("\n".join(map(str, contents.unreadable)) or f"no CUDA kernel was found in {', '.join(paths)}")
    return contents._replace(modules=joining.by_file_names(contents.modules))
