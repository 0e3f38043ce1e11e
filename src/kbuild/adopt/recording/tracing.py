"""Follows a command with ptrace, to see each program that it starts, by whatever path or wrapper.

Nothing on PATH is replaced, so no build can remember a compiler that is gone once the recording ends.
"""

from __future__ import annotations

import contextlib
import ctypes
import enum
import os
import platform
import signal
import struct
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, NoReturn

from kbuild.adopt.recording import linux
from kbuild.errors import KbuildError

_POKE, _CONTINUE, _DETACH, _SEIZE, _LISTEN, _SYSCALL_INFO = 4, 7, 17, 0x4206, 0x4208, 0x420E
_FOLLOW_CHILDREN_AND_EXECS, _KILL_WITH_TRACER = 0x1E, 0x100000
_EXEC_EVENT, _STOP_EVENT = 4, 128
_THREADS_TOO = 0x40000000
# Machine code for exit_group(0).
_EXIT = {"x86_64": "b8e7000000 31ff 0f05 90909090909090", "aarch64": "c80b80d2 000080d2 010000d4 1f2003d5"}


class Program(NamedTuple):
    """A process that has been loaded, and has not yet run."""

    pid: int
    words: list[str]

    @property
    def folder(self) -> str:
        return os.readlink(f"/proc/{self.pid}/cwd")

    @property
    def environment(self) -> dict[str, str]:
        return dict(item.partition("=")[::2] for item in _strings(self.pid, "environ"))


class Fate(enum.Enum):
    FOLLOW = enum.auto()
    RELEASE = enum.auto()  # it runs, and what it starts is of no interest
    SUCCEED = enum.auto()  # it exits with 0 before its first instruction


def _strings(pid: int, name: str) -> list[str]:
    with open(f"/proc/{pid}/{name}", "rb") as stream:
        return os.fsdecode(stream.read()).split("\0")[:-1]


def _succeed(pid: int) -> None:
    state = ctypes.create_string_buffer(16)
    linux.call("ptrace", _SYSCALL_INFO, pid, len(state), state)
    (start,) = struct.unpack_from("q", state, 8)
    for index, (word,) in enumerate(struct.iter_unpack("q", bytes.fromhex(_EXIT[platform.machine()]))):
        linux.call("ptrace", _POKE, pid, start + 8 * index, word)


def _resume(pid: int, status: int, decide: Callable[[Program], Fate]) -> None:
    event, received = status >> 16, os.WSTOPSIG(status)
    request = _LISTEN if event == _STOP_EVENT and received != signal.SIGTRAP else _CONTINUE
    if event == _EXEC_EVENT:
        fate = decide(Program(pid, _strings(pid, "cmdline")))
        if fate is Fate.SUCCEED:
            _succeed(pid)
        request = _DETACH if fate is Fate.RELEASE else _CONTINUE
    linux.call("ptrace", request, pid, 0, 0 if event else received)


def _become(command: Sequence[str], environment: Mapping[str, str], go: int) -> NoReturn:
    try:
        if os.read(go, 1):
            for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
                signal.signal(ignored_by_python, signal.SIG_DFL)
            os.execvpe(command[0], list(command), environment)
    except OSError as error:
        os.write(2, os.fsencode(f"{command[0]}: {error.strerror}\n"))
    finally:
        os._exit(127)


def follow(
    command: Sequence[str], environment: Mapping[str, str], decide: Callable[[Program], Fate], *, leave_nothing: bool
) -> int:
    """Runs the command, and returns its status. With `leave_nothing`, what it left running ends with this process."""
    go, signal_go = os.pipe()
    if (first := os.fork()) == 0:
        os.close(signal_go)
        _become(command, environment, go)
    try:
        linux.call("ptrace", _SEIZE, first, 0, _FOLLOW_CHILDREN_AND_EXECS | (_KILL_WITH_TRACER * leave_nothing))
    except OSError as error:
        raise KbuildError(
            f"this machine does not let kbuild watch a build ({error.strerror}); pass a compile_commands.json instead"
        ) from None
    os.write(signal_go, b".")
    while True:
        pid, status = os.waitpid(-1, _THREADS_TOO)
        if os.WIFSTOPPED(status):
            with contextlib.suppress(ProcessLookupError, FileNotFoundError):  # it was killed meanwhile
                _resume(pid, status, decide)
        elif pid == first:
            return os.waitstatus_to_exitcode(status)
