"""A cache as one tar file, for container images and machines with no network."""

from __future__ import annotations

import io
import os
import tarfile
from collections.abc import Iterable

from kbuild.cache import item as items
from kbuild.cache.store import Store
from kbuild.errors import KbuildError
from kbuild.system import files


def export(store: Store, keys: Iterable[str], path: str, secret: bytes | None) -> int:
    count, partial = 0, f"{path}.{os.getpid()}.tmp"
    try:
        with tarfile.open(partial, "w") as archive:
            for item in filter(None, (store.get(key, touch=False) for key in keys)):
                packed = items.pack(item, secret)
                member = tarfile.TarInfo(item.record.key)
                member.size = len(packed)
                archive.addfile(member, io.BytesIO(packed))
                count += 1
        os.replace(partial, path)
    finally:
        if os.path.exists(partial):
            os.unlink(partial)
    return count


def import_into(store: Store, path: str, secret: bytes | None) -> tuple[int, int]:
    """Returns how many entries were taken and how many refused. No name in the archive is used as a path."""
    taken = refused = 0
    try:
        with tarfile.open(path) as archive:
            for member in archive:
                stream = archive.extractfile(member) if member.isfile() else None
                try:
                    item = items.unpack(stream.read() if stream else b"", secret)
                except ValueError:
                    refused += 1
                else:
                    store.put(item, sync=False)
                    taken += 1
    except (tarfile.TarError, EOFError):
        problem = (
            f"it is cut short after {taken} entries" if taken else "it is not an archive from `kbuild cache export`"
        )
        raise KbuildError(f"{files.shown(path)}: {problem}") from None
    return taken, refused
