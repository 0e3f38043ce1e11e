"""Keeps results on disk between runs. Whatever cannot be read back, for any reason, is a miss."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import json
import os
import zlib
from typing import Any

import kbuild
from kbuild import files

_CODE_THAT_DECIDES: tuple[str, ...] = (
    "analysis",
    "analysis/detect",
    "analysis/preprocess",
    "analysis/reach",
    "checker",
    "cuda",
)
_CODE_THAT_DECIDES += ("cuda/data", "manifest", "manifest/schemas", "rules")


@functools.cache
def _version() -> str:
    """Moves with the tables and with the code, also between two commits that share a version number."""
    home = os.path.dirname(kbuild.__file__)
    listing = [
        (item.name, item.stat().st_size, item.stat().st_mtime_ns)
        for folder in _CODE_THAT_DECIDES
        for item in os.scandir(os.path.join(home, folder))
        if item.is_file()
    ]
    return hashlib.sha256(repr([kbuild.__version__, sorted(listing)]).encode()).hexdigest()


def _path(kind: str, subject: str) -> str:
    name = hashlib.sha256(os.fsencode(subject)).hexdigest()[:32]
    return os.path.join(files.cache_dir(), "check", f"{name}.{kind}")


def _seal(body: bytes) -> bytes:
    return f"{_version()} {zlib.crc32(body):08x}".encode()


def recall(kind: str, subject: str) -> Any:
    with contextlib.suppress(OSError):
        seal, _, body = files.read_file(_path(kind, subject)).partition(b"\n")
        if seal == _seal(body):
            return json.loads(body)
    return None


def remember(kind: str, subject: str, value: Any) -> None:
    body = json.dumps(value, separators=(",", ":")).encode()
    with contextlib.suppress(OSError):
        files.make_cache_folder(files.cache_dir(), "check")
        files.write_atomically(_path(kind, subject), _seal(body) + b"\n" + body, sync=False)
