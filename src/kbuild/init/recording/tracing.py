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
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

from kbuild.errors import KbuildError
from kbuild.init.recording import linux
from kbuild.init.recording.guard import Guard

_POKE, _CONTINUE, _DETACH, _SEIZE, _LISTEN, _SYSCALL_INFO = 4, 7, 17, 0x4206, 0x4208, 0x420E
_GET_REGISTERS, _SET_REGISTERS, _GENERAL_REGISTERS, _ARM_CALL_NUMBER = 0x4204, 0x4205, 1, 0x404
_X86_RESULT, _X86_CALL_NUMBER, _ARM_RESULT = 10, 15, 0
_FOLLOW_CHILDREN_AND_EXECS, _STOP_AT_FILTERED_CALLS, _KILL_WITH_TRACER = 0x1E, 0x80, 0x100000
_EXEC_EVENT, _FILTER_EVENT, _STOP_EVENT = 4, 7, 128
_FILTERED_CALL = struct.Struct("24xQ6Q")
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


def _transfer(request: int, pid: int, kind: int, registers: ctypes.Array[Any]) -> None:
    place = struct.pack("PN", ctypes.addressof(registers), ctypes.sizeof(registers))
    linux.call("ptrace", request, pid, kind, ctypes.create_string_buffer(place))


def _fail_call(pid: int, error: int) -> None:
    """Makes the kernel skip the system call that the process is stopped at, and return an error."""
    is_x86 = platform.machine() == "x86_64"
    registers = (ctypes.c_long * (27 if is_x86 else 34))()
    _transfer(_GET_REGISTERS, pid, _GENERAL_REGISTERS, registers)
    if is_x86:
        registers[_X86_RESULT], registers[_X86_CALL_NUMBER] = -error, -1
    else:
        registers[_ARM_RESULT] = -error
        _transfer(_SET_REGISTERS, pid, _ARM_CALL_NUMBER, (ctypes.c_int * 1)(-1))
    _transfer(_SET_REGISTERS, pid, _GENERAL_REGISTERS, registers)


def _ancestors(pid: int) -> Iterator[int]:
    """Yields the process and its parents, up to the tracer."""
    while pid > 1 and pid != os.getpid():
        yield pid
        try:
            with open(f"/proc/{pid}/stat", "rb") as stream:
                pid = int(stream.read().rpartition(b")")[2].split()[1])
        except (FileNotFoundError, ProcessLookupError):  # a parent has just ended
            return


class _Tracer:
    def __init__(self, decide: Callable[[Program], Fate], guard: Guard | None) -> None:
        self._decide = decide
        self._guard = guard
        self.released: set[int] = set()  # these stay traced, since the guard's filter fails calls that have no tracer

    def _on_exec(self, pid: int) -> int:
        """Returns the request with which the process goes on."""
        if self.released and not self.released.isdisjoint(_ancestors(pid)):
            return _CONTINUE
        fate = self._decide(Program(pid, _strings(pid, "cmdline")))
        if fate is Fate.SUCCEED:
            _succeed(pid)
        elif fate is Fate.RELEASE and self._guard is None:
            return _DETACH
        elif fate is Fate.RELEASE:
            self.released.add(pid)
        return _CONTINUE

    def _on_filtered_call(self, pid: int, guard: Guard) -> None:
        state = ctypes.create_string_buffer(_FILTERED_CALL.size)
        linux.call("ptrace", _SYSCALL_INFO, pid, len(state), state)
        number, *arguments = _FILTERED_CALL.unpack(state.raw)
        if error := guard.error_for(pid, number, arguments):
            _fail_call(pid, error)

    def resume(self, pid: int, status: int) -> None:
        event, received, request = status >> 16, os.WSTOPSIG(status), _CONTINUE
        if event == _STOP_EVENT and received != signal.SIGTRAP:
            request = _LISTEN
        elif event == _EXEC_EVENT:
            request = self._on_exec(pid)
        elif event == _FILTER_EVENT and self._guard:
            self._on_filtered_call(pid, self._guard)
        linux.call("ptrace", request, pid, 0, 0 if event else received)


def _become(command: Sequence[str], environment: Mapping[str, str], guard: Guard | None, go: int) -> NoReturn:
    try:
        if os.read(go, 1):
            for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
                signal.signal(ignored_by_python, signal.SIG_DFL)
            if guard:
                guard.install()
            os.execvpe(command[0], list(command), environment)
    except OSError as error:
        os.write(2, os.fsencode(f"{command[0]}: {error.strerror}\n"))
    finally:
        os._exit(127)


def follow(
    command: Sequence[str],
    environment: Mapping[str, str],
    decide: Callable[[Program], Fate],
    guard: Guard | None = None,
    *,
    leave_nothing: bool,
) -> int:
    """Runs the command, and returns its status. With `leave_nothing`, what it left running ends with this process."""
    go, signal_go = os.pipe()
    if (first := os.fork()) == 0:
        os.close(signal_go)
        _become(command, environment, guard, go)
    options = _FOLLOW_CHILDREN_AND_EXECS
    options |= _STOP_AT_FILTERED_CALLS if guard else 0
    options |= _KILL_WITH_TRACER if leave_nothing else 0
    try:
        linux.call("ptrace", _SEIZE, first, 0, options)
    except OSError as error:
        raise KbuildError(
            f"this machine does not let kbuild watch a build ({error.strerror}); pass a compile_commands.json instead"
        ) from None
    os.write(signal_go, b".")
    tracer = _Tracer(decide, guard)
    while True:
        pid, status = os.waitpid(-1, _THREADS_TOO)
        if os.WIFSTOPPED(status):
            with contextlib.suppress(ProcessLookupError, FileNotFoundError):  # it was killed meanwhile
                tracer.resume(pid, status)
        elif pid == first:
            return os.waitstatus_to_exitcode(status)
        else:
            tracer.released.discard(pid)
