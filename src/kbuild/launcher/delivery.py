"""Hands a command's result to the build."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Sequence

from kbuild.cache.item import Stored
from kbuild.launcher.call import Bypass
from kbuild.system import files


def deliver(result: bytes, paths: Sequence[str]) -> None:
    """The result has stdout, stderr and a part for each path. Nothing is printed before every file is whole."""
    stdout, stderr, *contents = Stored.unpacked(result).parts
    if any(os.path.islink(path) or (os.path.exists(path) and not os.path.isfile(path)) for path in paths):
        raise Bypass("an output is not a plain file")
    try:
        for path, content in zip(paths, contents, strict=True):
            files.write_atomically(path, content, sync=False)
    except OSError:
        raise Bypass("an output cannot be written") from None
    for stream, printed in ((sys.stdout, stdout), (sys.stderr, stderr)):
        with contextlib.suppress(OSError, AttributeError):
            stream.buffer.write(printed)
            stream.flush()
