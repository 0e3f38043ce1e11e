"""Writes the debug log to the file that KBUILD_LOG names."""

from __future__ import annotations

import contextlib
import os
import time


def log(message: str) -> None:
    """Appends a line to the log in a single write, so that many processes can share the file."""
    if path := os.environ.get("KBUILD_LOG"):
        with contextlib.suppress(OSError), open(path, "ab", buffering=0) as stream:
            stream.write(os.fsencode(f"{time.strftime('%F %T')} [{os.getpid()}] {message}\n"))
