"""Finds the modules in wheels, folders, archives and single files."""

from __future__ import annotations

import errno
import functools
import lzma
import os
import re
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import IO

from kbuild.audit import cubin, fatbin, hosts, images
from kbuild.audit.fatbin import Span
from kbuild.audit.model import DamagedError, Module
from kbuild.errors import KbuildError
from kbuild.system import files, scratch
from kbuild.system.limits import usable_cores

_ELF, _PE, _ZIP, _ARCHIVE = b"\x7fELF", b"MZ", b"PK\3\4", b"!<arch>\n"
_START = 64
_LARGEST_MEMBER = 16 << 30
_THREADS = 4
_NAMED_AS_CODE = re.compile(r"\.(?:cubin|fatbin|ptx|whl|dll|pyd|o|a|so(?:\.\d+)*)$")
_NAMED_AS_PE = re.compile(r"\.(?:dll|pyd|exe)$", re.I)
_LINKER_SCRIPT = re.compile(rb"\s*(?:/\*|INPUT|GROUP|OUTPUT_FORMAT)")
_TARGET_IN_A_NAME = re.compile(r"(?:sm|compute)_?\d{2,3}[af]?(?![a-zA-Z0-9])|\.(?:cubin|ptx)$")


def _is_wanted(name: str, start: bytes) -> bool:
    """A file that is named as a binary is never passed over, since it may be a broken one."""
    if start.startswith((_ELF, fatbin.MAGIC, _ARCHIVE)):
        return True
    return bool(_NAMED_AS_PE.search(name) or _NAMED_AS_CODE.search(name)) and (
        name.endswith(".ptx") or not _LINKER_SCRIPT.match(start)
    )


class _Reader:
    def __init__(self, pool: ThreadPoolExecutor, with_resources: bool) -> None:
        self._pool, self._with_resources = pool, with_resources

    def _module(self, path: str, name: str, body: Span) -> Module:
        with open(path, "rb") as stream:
            return Module(name, *fatbin.read(stream, body, with_resources=self._with_resources))

    def _fatbins(self, path: str, name: str, spans: Sequence[Span]) -> list[Module]:
        with open(path, "rb") as stream:
            if any(span.end > os.path.getsize(path) for span in spans):
                raise DamagedError("it is cut short")
            bodies = [body for span in spans for body in fatbin.bodies(stream, span)]
        return list(self._pool.map(functools.partial(self._module, path, name), bodies))

    def _host(self, path: str, name: str, sections: hosts.Sections) -> Iterator[Module]:
        relocatable = tuple(self._fatbins(path, name, sections.relocatable))
        symbols = dict.fromkeys(symbol for part in relocatable for symbol in part.symbols)
        for module in self._fatbins(path, name, sections.linked) or relocatable:
            # A link of PTX alone is empty, and leaves it all to the driver.
            module = module if module.images else module._replace(symbols=tuple(symbols))
            is_linked = bool(sections.linked) and not symbols.keys().isdisjoint(module.symbols)
            yield module._replace(runtime=sections.runtime, parts=relocatable if is_linked else ())

    def _member(self, stream: IO[bytes], size: int, name: str, depth: int) -> list[Module]:
        """It is copied out, since a compressed member cannot be read in any order."""
        if not _is_wanted(name, start := stream.read(min(size, _START))):
            return []
        if size > _LARGEST_MEMBER or depth > 1:
            raise DamagedError("a member is larger than the limit of 16 GiB, or nested too deeply")
        with scratch.folder() as folder:
            with open(copy := os.path.join(folder, "member"), "wb") as written:
                written.write(start)
                while (left := size - written.tell()) and (block := stream.read(min(left, 1 << 20))):
                    written.write(block)
                if written.tell() != size:
                    raise DamagedError("it is cut short")
            return self.file(copy, name, depth + 1)

    def _wheel(self, path: str, name: str, depth: int) -> Iterator[Module]:
        try:
            with zipfile.ZipFile(path) as wheel:
                for member in (one for one in wheel.infolist() if not one.filename.endswith("/")):
                    with wheel.open(member) as stream:
                        yield from self._member(stream, member.file_size, f"{name}/{member.filename}", depth)
        except (
            zipfile.BadZipFile,
            zlib.error,
            lzma.LZMAError,
            EOFError,
            RuntimeError,
            ValueError,
            OverflowError,
            OSError,
        ) as error:
            # A seek to a negative offset, or a bad stream of bzip2, is the file's fault; a full disk is not.
            if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):
                raise
            raise DamagedError(f"it is a zip file that cannot be read ({error})") from None

    def _archive(self, path: str, name: str, depth: int) -> Iterator[Module]:
        with open(path, "rb") as stream:
            position, end = len(_ARCHIVE), os.path.getsize(path)
            while position < end:
                stream.seek(position)
                header = stream.read(60)
                if (
                    header[58:] != b"`\n"
                    or not header[48:58].strip().isdigit()
                    or position + 60 + int(header[48:58]) > end
                ):
                    raise DamagedError("it is an archive that is cut short or corrupt")
                size = int(header[48:58])
                yield from (one._replace(file=name) for one in self._member(stream, size, f"{name}/member", depth))
                position += 60 + size + size % 2

    def _loose(self, path: str, name: str, start: bytes) -> Module:
        if os.path.getsize(path) > fatbin.LARGEST_IMAGE:
            raise DamagedError("it is larger than the limit of 1 GiB")
        content = files.read_file(path, None)
        if cubin.is_one(start):
            image, symbols = images.of_cubin(content, with_symbols=True, with_resources=self._with_resources)
        else:
            image, symbols = images.of_ptx(content)
        return Module(name, (image,), symbols)

    def _by_its_start(self, path: str, name: str, depth: int) -> list[Module]:
        with open(path, "rb") as stream:
            start = stream.read(_START)
            if cubin.is_one(start) or name.endswith(".ptx"):
                return [self._loose(path, name, start)]
            if start.startswith((_ELF, _PE)):
                return list(self._host(path, name, (hosts.of_elf if start.startswith(_ELF) else hosts.of_pe)(stream)))
        if start.startswith(fatbin.MAGIC):
            return self._fatbins(path, name, [Span(0, os.path.getsize(path))])
        if start.startswith((_ZIP, _ARCHIVE)):
            return list((self._wheel if start.startswith(_ZIP) else self._archive)(path, name, depth))
        raise DamagedError("it is no wheel, library, object, fatbin, cubin or PTX")

    def file(self, path: str, name: str, depth: int = 0) -> list[Module]:
        try:
            return self._by_its_start(path, name, depth)
        except DamagedError as error:
            raise KbuildError(f"{name} cannot be audited: {error}; build or download it again") from None


def _files(path: str) -> Iterator[str]:
    if not os.path.isdir(path):
        if not os.path.isfile(path):
            raise KbuildError(f"{path} is no file or folder")
        yield path
        return

    def fail(error: OSError) -> None:
        raise error

    for folder, inside, names in os.walk(path, onerror=fail):
        inside.sort()
        for found in filter(os.path.isfile, (os.path.join(folder, name) for name in sorted(names))):
            with open(found, "rb") as stream:
                if _is_wanted(found, stream.read(_START)):
                    yield found


def _with_targets_joined(modules: list[Module]) -> list[Module]:
    """Files such as k_sm_90a.cubin and k_sm_100a.cubin are one module, of which a loader picks the one that fits."""
    by_file: dict[str, list[Module]] = {}
    for module in modules:
        by_file.setdefault(module.file, []).append(module)
    joined: dict[str | tuple[str, int], Module] = {}
    for name, own in by_file.items():
        family = _TARGET_IN_A_NAME.sub("*", name).replace("**", "*")
        is_alone = sum(bool(one.symbols) for one in own) == 1
        for index, module in enumerate(own):
            key = family if is_alone and module.symbols else (name, index)
            if other := joined.get(key):
                symbols = tuple(dict.fromkeys(other.symbols + module.symbols))
                module = other._replace(file=family, images=other.images + module.images, symbols=symbols)
            joined[key] = module
    return list(joined.values())


def modules_in(paths: Sequence[str], *, with_resources: bool) -> list[Module]:
    """Every image is unpacked, so that a corrupt one is found."""
    found = {os.path.realpath(one): one for path in paths for one in _files(path)}
    # Unpacking takes most of the time, and does not hold Python's lock.
    pool = ThreadPoolExecutor(min(usable_cores(), _THREADS))
    try:
        reader = _Reader(pool, with_resources)
        modules = [module for path in found.values() for module in reader.file(path, files.portable(files.shown(path)))]
    finally:
        pool.shutdown(cancel_futures=True)
    if not any(module.has_kernels for module in modules):
        raise KbuildError(f"no CUDA kernel was found in {', '.join(paths)}")
    return _with_targets_joined(modules)
