"""Takes slots from GNU make's jobserver."""

from __future__ import annotations

import contextlib
import os
import re
import stat
from collections.abc import Iterator

_JOBSERVER_OPTION = re.compile(r"--jobserver-(?:auth|fds)=(?:fifo:(\S+)|(\d+),\d+)")


@contextlib.contextmanager
def slots(wanted: int, makeflags: str) -> Iterator[int]:
    """Takes up to `wanted` job slots, yields their number, and gives them back afterwards.

    The number counts the process's own slot and the slots that are free at once. With no jobserver, it is `wanted`.
    """
    jobservers = _JOBSERVER_OPTION.findall(makeflags)
    if not jobservers:
        yield wanted
        return
    fifo, descriptor = jobservers[-1]
    path = fifo or f"/proc/self/fd/{descriptor}"
    with contextlib.ExitStack() as stack:
        tokens = b""
        with contextlib.suppress(OSError):
            if stat.S_ISFIFO(os.stat(path).st_mode):
                # The pipe is opened anew, because O_NONBLOCK on the inherited descriptor would affect make too.
                pipe = os.open(path, os.O_RDWR | os.O_NONBLOCK)
                stack.callback(os.close, pipe)
                tokens = os.read(pipe, wanted - 1)
                stack.callback(os.write, pipe, tokens)
        yield 1 + len(tokens)
