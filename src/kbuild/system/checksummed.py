"""JSON after a line with its checksum. Whatever cannot be read back, for any reason, is a miss."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from kbuild.system import files, tally


def _checksum(body: bytes, context: str) -> bytes:
    return files.digest(context.encode() + body).encode()


def dumps(value: Any, context: str = "", spell: Callable[[Any], Any] | None = None) -> bytes:
    """It opens only in the same `context`. `spell` gives the JSON form of what has none."""
    body = json.dumps(value, separators=(",", ":"), default=spell).encode()
    return _checksum(body, context) + b"\n" + body


def read(path: str | Path, context: str = "") -> Any:
    """Returns the value; None if it is absent, damaged or of another context."""
    with contextlib.suppress(OSError, ValueError, RecursionError):
        checksum, _, body = files.read_file(path, limit=None).partition(b"\n")
        if checksum == _checksum(body, context):
            return json.loads(body)
    return None


class Notes:
    """Values that only save work, each under a subject, in one folder of the cache."""

    def __init__(self, cache: Path, folder: str, spell: Callable[[Any], Any] | None = None) -> None:
        self._cache = cache
        self._folder = folder
        self._spell = spell

    def _path(self, subject: str) -> str:
        return os.path.join(self._cache, self._folder, files.digest(os.fsencode(subject))[:32])

    def recall(self, subject: str, context: str = "") -> Any:
        return read(self._path(subject), context)

    def remember(self, subject: str, value: Any, context: str = "") -> None:
        with contextlib.suppress(OSError):
            tally.write(self._cache, self._path(subject), dumps(value, context, self._spell), sync=False)
