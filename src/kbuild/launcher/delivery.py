"""Hands a command's result to the build."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Sequence

from kbuild.cache.item import MultipartOutput
from kbuild.launcher.call import Bypass
from kbuild.system import files


def _is_link_or_special(path: str) -> bool:
    if os.path.islink(path):
        return True
    return os.path.exists(path) and not os.path.isfile(path)


def deliver(result: bytes, paths: Sequence[str]) -> None:
    """Writes a result's files, and then prints its messages. Raises Bypass, before anything is printed.

    The parts of the result are stdout, stderr and the content for each path.
    """
    stdout, stderr, *contents = MultipartOutput.unpacked(result).parts
    if any(map(_is_link_or_special, paths)):
        raise Bypass("an output is not a plain file")
    try:
        for path, content in zip(paths, contents, strict=True):
            files.write_atomically(path, content, sync=False)
    except OSError:
        raise Bypass("an output cannot be written") from None
    for stream, messages in ((sys.stdout, stdout), (sys.stderr, stderr)):
        with contextlib.suppress(OSError, AttributeError):
            stream.buffer.write(messages)
            stream.flush()
