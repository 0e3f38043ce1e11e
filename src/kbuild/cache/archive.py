"""Exports and imports a cache as one tar file, for container images and machines with no network."""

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
    """Represents a tar member, and rejects the headers that kbuild never writes."""

    @classmethod
    def frombuf(cls, buf: bytes | bytearray, encoding: str, errors: str) -> _Member:
        """Parses a header, and raises TarError unless it is a regular file's or a folder's.

        tarfile trusts a header's size: it reads an extended header whole, and steps back for a negative size.
        """
        member = super().frombuf(buf, encoding, errors)
        if member.size < 0 or member.type not in (tarfile.REGTYPE, tarfile.AREGTYPE, tarfile.DIRTYPE):
            raise tarfile.TarError("not a member that kbuild writes")
        return member


def export(store: Store, keys: Iterable[str], path: str, secret: bytes | None) -> int:
    """Writes the intact entries among `keys` to an archive, and returns their number. `secret` signs them."""
    count = 0
    temporary = f"{os.path.realpath(path)}.{os.getpid()}.tmp"
    try:
        with tarfile.open(temporary, "w") as archive:
            for key in keys:
                item = store.get(key, touch=False)
                if item is None:
                    continue
                packed = items.pack(item, secret)
                member = tarfile.TarInfo(item.record.key)
                member.size = len(packed)
                archive.addfile(member, io.BytesIO(packed))
                count += 1
        os.replace(temporary, os.path.realpath(path))
    finally:
        if os.path.exists(temporary):
            os.unlink(temporary)
    return count


def _has_end_marker(archive: tarfile.TarFile) -> bool:
    """Tells whether reading stopped at a block of zeros, which is the real end of an archive.

    tarfile also takes a truncated or damaged header for the end.
    """
    stream = archive.fileobj
    stream.seek(archive.offset)
    return stream.read(tarfile.BLOCKSIZE) == bytes(tarfile.BLOCKSIZE)


def import_into(store: Store, path: str, secret: bytes | None) -> tuple[int, int]:
    """Adds an archive's entries to the store, and returns how many were taken and how many refused.

    No name in the archive is used as a path.
    """
    taken = refused = 0
    try:
        with tarfile.open(path, tarinfo=_Member) as archive:
            for member in archive:
                stream = archive.extractfile(member) if member.isreg() and member.size <= items.MAX_BYTES else None
                try:
                    item = items.unpack(stream.read() if stream else b"", secret)
                except ValueError:
                    refused += 1
                else:
                    store.put(item, sync=False)
                    taken += 1
            if _has_end_marker(archive):
                return taken, refused
    except (tarfile.TarError, EOFError, zlib.error, lzma.LZMAError, gzip.BadGzipFile):
        pass
    if taken:
        raise KbuildError(f"{files.display_path(path)}: it is cut short or damaged after {taken} entries")
    raise KbuildError(f"{files.display_path(path)}: it is not a whole archive from `kbuild cache export`")
