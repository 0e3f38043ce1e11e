"""Takes slots from GNU make's jobserver."""

from __future__ import annotations

import contextlib
import os
import re
import stat
from collections.abc import Iterator

_AUTHORITY = re.compile(r"--jobserver-(?:auth|fds)=(?:fifo:(\S+)|(\d+),\d+)")


@contextlib.contextmanager
def slots(wanted: int, makeflags: str) -> Iterator[int]:
    """Yields how many it has: its own, and those that are free now. With no jobserver, that is all that it wants."""
    if not (found := _AUTHORITY.findall(makeflags)):
        yield wanted
        return
    fifo, descriptor = found[-1]
    with contextlib.ExitStack() as stack:
        tokens = b""
        with contextlib.suppress(OSError):
            # Opened anew, so that make's own end of the pipe goes on blocking.
            if stat.S_ISFIFO(os.stat(path := fifo or f"/proc/self/fd/{descriptor}").st_mode):
                stack.callback(os.close, pipe := os.open(path, os.O_RDWR | os.O_NONBLOCK))
                stack.callback(os.write, pipe, tokens := os.read(pipe, wanted - 1))
        yield 1 + len(tokens)
