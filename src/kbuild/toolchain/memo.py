"""Remembers slow facts about large, rarely changing files: a compiler's version or digest."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar, cast

from kbuild import files

T = TypeVar("T")


def remembered(topic: str, path: Path, compute: Callable[[], T], *context: str) -> T:
    """`compute()`, or its last result if neither `path` nor `context` has changed. Results are JSON."""
    stamp = files.stamp(path)
    if stamp is None:
        return compute()
    name = hashlib.sha256(os.fsencode("\0".join([topic, str(path), *context]))).hexdigest()[:32]
    note = files.cache_dir() / "tools" / name
    with contextlib.suppress(OSError):
        check, _, stored = note.read_bytes().partition(b"\n")
        if check == _check(stamp, stored):
            return cast(T, json.loads(stored))
    value = compute()
    if value is not None and files.stamp(path) == stamp:
        stored = json.dumps(value).encode()
        with contextlib.suppress(OSError):
            files.make_cache_folder(files.cache_dir(), "tools")
            files.write_atomically(note, _check(stamp, stored) + b"\n" + stored, sync=False)
    return value


def _check(stamp: str, stored: bytes) -> bytes:
    return hashlib.sha256(stamp.encode() + stored).hexdigest().encode()
