"""Decides whether a command may run one more of its steps beside those that are running."""

from __future__ import annotations

import contextlib
import os
import re
import stat
from collections.abc import Mapping

from kbuild.system import memory, procfs
from kbuild.system.limits import usable_cores

_JOBSERVER_OPTION = re.compile(r"--jobserver-(?:auth|fds)=(?:fifo:(\S+)|(\d+),(\d+))")
_JOBS_OPTION = re.compile(r"(?:^| )(?:-j|--jobs[ =]) ?([1-9]\d*)\b")


def _stated_limit(makeflags: str) -> int | None:
    """Returns the -j of the make or the ninja that runs this process, if it was given one."""
    ninjas = (" ".join(words) for words in procfs.ancestors_commands() if os.path.basename(words[0]) == "ninja")
    match = _JOBS_OPTION.search(makeflags) or _JOBS_OPTION.search(next(ninjas, ""))
    return int(match[1]) if match else None


def _jobserver_path(fifo: str, read_end: str, write_end: str) -> str:
    """Returns a path to the jobserver's pipe, or "" if there is none.

    Before 4.4, make names two descriptors, and closes them for any recipe that is not another make. It still has them.
    """
    if fifo:
        return fifo
    for pid in procfs.ancestors():
        path = f"/proc/{pid}/fd/{read_end}"
        with contextlib.suppress(OSError):
            if stat.S_ISFIFO(os.stat(path).st_mode) and os.path.samefile(path, f"/proc/{pid}/fd/{write_end}"):
                return path
    return ""


class Lanes:
    """Hands out a command's lanes, each of which runs one step at a time. The first lane is always there."""

    def __init__(self, environment: Mapping[str, str], *, threads: int | None = None, jobs: int | None = None) -> None:
        """Takes nvcc's --threads, which is a number of lanes, and kbuild's --jobs, which limits all steps together."""
        self._makeflags = environment.get("MAKEFLAGS", "")
        self._threads = threads
        self._jobs = jobs
        self._jobservers = _JOBSERVER_OPTION.findall(self._makeflags)
        self._pipe: int | None = None
        self._tokens = bytearray()
        self.most = threads or usable_cores()

    def _take_token(self) -> bool:
        with contextlib.suppress(OSError):
            if self._pipe is None and stat.S_ISFIFO(os.stat(path := _jobserver_path(*self._jobservers[-1])).st_mode):
                # The pipe is opened anew, because O_NONBLOCK on the inherited descriptor would affect make too.
                self._pipe = os.open(path, os.O_RDWR | os.O_NONBLOCK)
            if self._pipe is not None and (token := os.read(self._pipe, 1)):
                self._tokens += token
                return True
        return False

    def _has_an_idle_core(self, lanes_in_use: int) -> bool:
        if self._jobs is None:
            self._jobs = min(_stated_limit(self._makeflags) or self.most, self.most)
        if max(lanes_in_use, memory.running_steps()) >= min(self._jobs, self.most):
            return False
        return procfs.other_runnable_threads() < (os.cpu_count() or 1)

    def try_to_add(self, lanes_in_use: int) -> bool:
        """Tells whether one more step may start. Under a jobserver, that takes one of its free slots."""
        if lanes_in_use == 0:
            return True
        if lanes_in_use >= self.most or not (self._threads or self._has_an_idle_core(lanes_in_use)):
            return False
        return self._take_token() if self._jobservers else True

    def give_back(self, lanes_in_use: int) -> None:
        """Returns the jobserver's slots that this many lanes do not need."""
        while self._pipe is not None and len(self._tokens) > max(lanes_in_use - 1, 0):
            os.write(self._pipe, bytes([self._tokens.pop()]))

    def close(self) -> None:
        self.give_back(0)
        if self._pipe is not None:
            os.close(self._pipe)
            self._pipe = None
