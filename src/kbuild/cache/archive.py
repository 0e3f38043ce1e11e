"""A cache as one tar file, for container images and machines with no network."""

from __future__ import annotations

import gzip
import io
import lzma
import os
import tarfile
import zlib
from collections.abc import Iterable

from kbuild.cache import item as items
from kbuild.cache.store import Store
from kbuild.errors import KbuildError
from kbuild.system import files


class _Member(tarfile.TarInfo):
    @classmethod
    def frombuf(cls, buf: bytes | bytearray, encoding: str, errors: str) -> _Member:
        """tarfile trusts a header's size: it reads an extended one whole, and steps back for a negative one."""
        member = super().frombuf(buf, encoding, errors)
        if member.size < 0 or member.type not in (tarfile.REGTYPE, tarfile.AREGTYPE, tarfile.DIRTYPE):
            raise tarfile.TarError("not a member that kbuild writes")
        return member


def export(store: Store, keys: Iterable[str], path: str, secret: bytes | None) -> int:
    count, partial = 0, f"{os.path.realpath(path)}.{os.getpid()}.tmp"
    try:
        with tarfile.open(partial, "w") as archive:
            for item in filter(None, (store.get(key, touch=False) for key in keys)):
                packed = items.pack(item, secret)
                member = tarfile.TarInfo(item.record.key)
                member.size = len(packed)
                archive.addfile(member, io.BytesIO(packed))
                count += 1
        os.replace(partial, os.path.realpath(path))
    finally:
        if os.path.exists(partial):
            os.unlink(partial)
    return count


def _has_its_end(archive: tarfile.TarFile) -> bool:
    """tarfile takes a header that is cut short, or damaged, for the end. The real end is a block of zeros."""
    stream = archive.fileobj
    stream.seek(archive.offset)
    return stream.read(tarfile.BLOCKSIZE) == bytes(tarfile.BLOCKSIZE)


def import_into(store: Store, path: str, secret: bytes | None) -> tuple[int, int]:
    """Returns how many entries were taken and how many refused. No name in the archive is used as a path."""
    taken = refused = 0
    try:
        with tarfile.open(path, tarinfo=_Member) as archive:
            for member in archive:
                stream = archive.extractfile(member) if member.isreg() and member.size <= items.LARGEST else None
                try:
                    item = items.unpack(stream.read() if stream else b"", secret)
                except ValueError:
                    refused += 1
                else:
                    store.put(item, sync=False)
                    taken += 1
            if _has_its_end(archive):
                return taken, refused
    except (tarfile.TarError, EOFError, zlib.error, lzma.LZMAError, gzip.BadGzipFile):
        pass
    problem = (
        f"it is cut short or damaged after {taken} entries"
        if taken
        else "it is not a whole archive from `kbuild cache export`"
    )
    raise KbuildError(f"{files.shown(path)}: {problem}")
