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

_ZIP = b"PK\3\4"
_WINDOWS_IMPORT = b"\0\0\xff\xff\0\0"  # a member of an import library, which is named after its DLL
_ARCHIVES = (archives.MAGIC, archives.THIN_MAGIC)
_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, RuntimeError, ValueError, OverflowError)
_START = 64
_LARGEST_MEMBER, _LARGEST_METADATA, _DEEPEST = 16 << 30, 1 << 20, 2
_THREADS = 3  # each holds an unpacked image, and more would only wait for Python's lock
_NAMED_AS_CODE = re.compile(r"\.(?:cubin|fatbin|ptx|whl|dll|pyd|exe|o|a|so(?:\.\d+)*)$", re.I)
_LINKER_SCRIPT = re.compile(rb"\s*(?:/\*|INPUT|GROUP|OUTPUT_FORMAT)")
_REQUIREMENT = re.compile(r"^Requires-Dist: *(.+)", re.M)
_X86_WHEEL = re.compile(r"(?:x86_64|amd64)\.whl$")


def _is_wanted(name: str, start: bytes) -> bool:
    """Takes a file that is named as a binary whatever it holds, since it may be a broken one."""
    if start.startswith((binaries.ELF, binaries.TILE_IR, fatbin.MAGIC, *_ARCHIVES)) or ptx.is_from_nvcc(start):
        return True
    if start.startswith(_WINDOWS_IMPORT):
        return False
    if name.lower().endswith((".obj", ".o")) and hosts.is_windows_object(start):
        return True
    return bool(_NAMED_AS_CODE.search(name)) and (name.endswith(".ptx") or not _LINKER_SCRIPT.match(start))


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
    def __init__(self, pool: Executor, with_resources: bool) -> None:
        self._pool = pool
        self._with_resources = with_resources
        self.contents = Contents([], [], {}, set(), [])

    @contextlib.contextmanager
    def _noting_damage(self, name: str) -> Iterator[None]:
        try:
            yield
        except DamagedError as error:
            self.contents.unreadable.append(Unreadable(name, str(error)))

    def _member(self, stream: IO[bytes], size: int, name: str, depth: int) -> None:
        """Reads a member through a copy, since a compressed one cannot be read in any order."""
        if not _is_wanted(name, start := stream.read(min(size, _START))):
            return
        if size > _LARGEST_MEMBER or depth >= _DEEPEST:
            raise DamagedError("it is larger than the limit of 16 GiB, or nested too deeply")
        with scratch.folder() as folder:
            with open(copy := os.path.join(folder, "member"), "wb") as written:
                written.write(start)
                while (left := size - written.tell()) and (block := stream.read(min(left, 1 << 20))):
                    written.write(block)
                if written.tell() != size:
                    raise DamagedError("it is cut short")
            self.file(copy, name, depth + 1)

    def _wheel(self, path: str, name: str, depth: int) -> None:
        modules, first = self.contents.modules, len(self.contents.modules)
        with _zip_errors_as_damage(), zipfile.ZipFile(path) as wheel:
            for member in (member for member in wheel.infolist() if not member.filename.endswith("/")):
                inner_name = f"{name}/{member.filename}"
                with self._noting_damage(inner_name), _zip_errors_as_damage(), wheel.open(member) as stream:
                    if member.filename.endswith(".dist-info/METADATA"):
                        metadata = stream.read(_LARGEST_METADATA).decode(errors="replace")
                        self.contents.requirements.extend(_REQUIREMENT.findall(metadata))
                    else:
                        self._member(stream, member.file_size, inner_name, depth)
        if _X86_WHEEL.search(name):
            modules[first:] = [module._replace(is_for_x86=True) for module in modules[first:]]

    def _archive(self, path: str, name: str, depth: int) -> None:
        modules, first = self.contents.modules, len(self.contents.modules)
        with open(path, "rb") as stream:
            for member in archives.members(stream, os.path.getsize(path)):
                inner_name, beside = f"{name}/{member.name}", os.path.join(os.path.dirname(path), member.name)
                with self._noting_damage(inner_name):
                    if member.start is not None:
                        stream.seek(member.start)
                        self._member(stream, member.size, inner_name, depth)
                    elif depth == 0 and os.path.isfile(beside):
                        self.file(beside, inner_name, depth + 1)
                    else:
                        raise DamagedError("the archive is thin, and this member is not beside it")
        modules[first:] = [module._replace(file=name) for module in modules[first:]]

    def file(self, path: str, name: str, depth: int = 0) -> None:
        self.contents.held.add(os.path.basename(name))
        with open(path, "rb") as stream:
            start = stream.read(_START)
        with self._noting_damage(name):
            if start.startswith(_ZIP):
                self._wheel(path, name, depth)
            elif start.startswith(_ARCHIVES):
                self._archive(path, name, depth)
            else:
                binary = Binary(path, name, self._pool, with_resources=self._with_resources)
                self.contents.modules.extend(binary.modules(start))
                for library in binary.needed:
                    self.contents.needed.setdefault(library, []).append(name)


def _files(path: str, unreadable: list[Unreadable]) -> Iterator[str]:
    if not os.path.isdir(path):
        if not os.path.isfile(path):
            raise KbuildError(f"{path} is no file or folder")
        yield path
        return

    def note(error: OSError) -> None:
        unreadable.append(Unreadable(files.shown(error.filename), error.strerror or "it cannot be opened"))

    for folder, inside, names in os.walk(path, onerror=note):
        inside.sort()
        for found in filter(os.path.isfile, (os.path.join(folder, name) for name in sorted(names))):
            try:
                with open(found, "rb") as stream:
                    start = stream.read(_START)
            except OSError as error:
                note(error)
                continue
            if _is_wanted(found, start):
                yield found


def read(paths: Sequence[str], *, with_resources: bool) -> Contents:
    """Reads all the device code. Every image is unpacked, so that a corrupt one is found."""
    # Unpacking takes most of the time, and does not hold Python's lock.
    pool = ThreadPoolExecutor(min(usable_cores(), _THREADS))
    contents = (reader := _Reader(pool, with_resources)).contents
    try:
        found = [file for path in paths for file in _files(path, contents.unreadable)]
        contents.held.update(map(os.path.basename, found))
        for path in {os.path.realpath(file): file for file in found}.values():
            reader.file(path, files.portable(files.shown(path)))
    finally:
        pool.shutdown(cancel_futures=True)
    if not any(module.has_kernels for module in contents.modules):
        raise KbuildError("\n".join(map(str, contents.unreadable)) or f"no CUDA kernel was found in {', '.join(paths)}")
    return contents._replace(modules=joining.by_file_names(contents.modules))
