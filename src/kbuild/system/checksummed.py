"""Stores JSON after a line with its checksum. A file that cannot be read back, for any reason, is a cache miss."""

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


def dumps(value: Any, context: str = "", to_json: Callable[[Any], Any] | None = None) -> bytes:
    """Serialises a value, which `read` returns only when it is given the same `context`.

    `to_json` converts the objects that JSON cannot represent.
    """
    body = json.dumps(value, separators=(",", ":"), default=to_json).encode()
    return _checksum(body, context) + b"\n" + body


def read(path: str | Path, context: str = "") -> Any:
    """Returns the stored value, or None if the file is absent, damaged or was written with another context."""
    with contextlib.suppress(OSError, ValueError, RecursionError):
        checksum, _, body = files.read_file(path, limit=None).partition(b"\n")
        if checksum == _checksum(body, context):
            return json.loads(body)
    return None


class Notes:
    """Stores notes in one folder of the cache.

    A note is a JSON value that only saves work, so losing it does no harm. Its `subject` is its key, and its `context`
    says what must be unchanged for the value to be valid.
    """

    def __init__(self, cache: Path, folder: str, to_json: Callable[[Any], Any] | None = None) -> None:
        self._cache = cache
        self._folder = folder
        self._to_json = to_json

    def _path(self, subject: str) -> str:
        return os.path.join(self._cache, self._folder, files.digest(os.fsencode(subject))[:32])

    def recall(self, subject: str, context: str = "") -> Any:
        """Returns the value that was stored for the subject with the same context, or None."""
        return read(self._path(subject), context)

    def remember(self, subject: str, value: Any, context: str = "") -> None:
        """Stores a value for the subject. A failure to write is ignored."""
        with contextlib.suppress(OSError):
            tally.write(self._cache, self._path(subject), dumps(value, context, self._to_json), sync=False)
