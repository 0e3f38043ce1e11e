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

# These are named as in Linux's headers.
_PTRACE_POKETEXT = 4
_PTRACE_CONT = 7
_PTRACE_DETACH = 17
_PTRACE_GETREGSET = 0x4204
_PTRACE_SETREGSET = 0x4205
_PTRACE_SEIZE = 0x4206
_PTRACE_LISTEN = 0x4208
_PTRACE_GET_SYSCALL_INFO = 0x420E
_PTRACE_O_TRACESECCOMP = 0x80
_PTRACE_O_EXITKILL = 0x100000
_PTRACE_EVENT_EXEC = 4
_PTRACE_EVENT_SECCOMP = 7
_PTRACE_EVENT_STOP = 128
_NT_PRSTATUS = 1
_NT_ARM_SYSTEM_CALL = 0x404
_WALL = 0x40000000  # waits for threads too

# PTRACE_O_TRACEFORK, TRACEVFORK, TRACECLONE and TRACEEXEC.
_FOLLOW_CHILDREN_AND_EXECS = 0x1E
# Indexes among the general registers.
_X86_RESULT = 10
_X86_CALL_NUMBER = 15
_ARM_RESULT = 0
# The call's number and its arguments, in `struct ptrace_syscall_info`.
_FILTERED_CALL = struct.Struct("24xQ6Q")
# Machine code for exit_group(0).
_EXIT_INSTRUCTIONS = {"x86_64": "b8e7000000 31ff 0f05 90909090909090", "aarch64": "c80b80d2 000080d2 010000d4 1f2003d5"}


class Program(NamedTuple):
    """Describes a process whose program has been loaded, and has not yet run."""

    pid: int
    words: list[str]

    @property
    def folder(self) -> str:
        return os.readlink(f"/proc/{self.pid}/cwd")

    @property
    def environment(self) -> dict[str, str]:
        assignments = (item.partition("=") for item in _proc_strings(self.pid, "environ"))
        return {name: value for name, _, value in assignments}


class Action(enum.Enum):
    """Says what the tracer does with a program that is about to start."""

    FOLLOW = enum.auto()  # it runs, and the programs that it starts are reported too
    RELEASE = enum.auto()  # it runs, and what it starts is of no interest
    SUCCEED = enum.auto()  # it exits with 0 before its first instruction


def _proc_strings(pid: int, name: str) -> list[str]:
    with open(f"/proc/{pid}/{name}", "rb") as stream:
        return os.fsdecode(stream.read()).split("\0")[:-1]


def _force_success(pid: int) -> None:
    """Overwrites the program's first instructions with ones that exit with 0."""
    state = ctypes.create_string_buffer(16)
    linux.syscall("ptrace", _PTRACE_GET_SYSCALL_INFO, pid, len(state), state)
    (entry_point,) = struct.unpack_from("q", state, 8)
    code = bytes.fromhex(_EXIT_INSTRUCTIONS[platform.machine()])
    for index, (word,) in enumerate(struct.iter_unpack("q", code)):
        linux.syscall("ptrace", _PTRACE_POKETEXT, pid, entry_point + 8 * index, word)


def _transfer_registers(request: int, pid: int, register_set: int, registers: ctypes.Array[Any]) -> None:
    """Reads a set of the process's registers into `registers`, or writes it from there, as `request` says."""
    iovec = struct.pack("PN", ctypes.addressof(registers), ctypes.sizeof(registers))
    linux.syscall("ptrace", request, pid, register_set, ctypes.create_string_buffer(iovec))


def _fail_call(pid: int, error: int) -> None:
    """Makes the kernel skip the system call that the process is stopped at, and return an error."""
    is_x86 = platform.machine() == "x86_64"
    register_count = 27 if is_x86 else 34
    registers = (ctypes.c_long * register_count)()
    _transfer_registers(_PTRACE_GETREGSET, pid, _NT_PRSTATUS, registers)
    if is_x86:
        registers[_X86_RESULT] = -error
        registers[_X86_CALL_NUMBER] = -1
    else:
        registers[_ARM_RESULT] = -error
        _transfer_registers(_PTRACE_SETREGSET, pid, _NT_ARM_SYSTEM_CALL, (ctypes.c_int * 1)(-1))
    _transfer_registers(_PTRACE_SETREGSET, pid, _NT_PRSTATUS, registers)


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
    """Handles the stops of the traced processes."""

    def __init__(self, decide: Callable[[Program], Action], guard: Guard | None) -> None:
        self._decide = decide
        self._guard = guard
        self.released: set[int] = set()  # these stay traced, since the guard's filter fails calls that have no tracer

    def _on_exec(self, pid: int) -> int:
        """Decides on a program that was just loaded, and returns the ptrace request that resumes it."""
        if self.released and not self.released.isdisjoint(_ancestors(pid)):
            return _PTRACE_CONT
        action = self._decide(Program(pid, _proc_strings(pid, "cmdline")))
        if action is Action.SUCCEED:
            _force_success(pid)
        elif action is Action.RELEASE and self._guard is None:
            return _PTRACE_DETACH
        elif action is Action.RELEASE:
            self.released.add(pid)
        return _PTRACE_CONT

    def _on_filtered_call(self, pid: int, guard: Guard) -> None:
        state = ctypes.create_string_buffer(_FILTERED_CALL.size)
        linux.syscall("ptrace", _PTRACE_GET_SYSCALL_INFO, pid, len(state), state)
        number, *arguments = _FILTERED_CALL.unpack(state.raw)
        if error := guard.error_for(pid, number, arguments):
            _fail_call(pid, error)

    def resume(self, pid: int, status: int) -> None:
        """Handles one stop of a process, given its status from `waitpid`, and lets it go on."""
        event = status >> 16
        stop_signal = os.WSTOPSIG(status)
        request = _PTRACE_CONT
        if event == _PTRACE_EVENT_STOP and stop_signal != signal.SIGTRAP:
            request = _PTRACE_LISTEN
        elif event == _PTRACE_EVENT_EXEC:
            request = self._on_exec(pid)
        elif event == _PTRACE_EVENT_SECCOMP and self._guard:
            self._on_filtered_call(pid, self._guard)
        linux.syscall("ptrace", request, pid, 0, 0 if event else stop_signal)


def _exec_when_traced(
    command: Sequence[str], environment: Mapping[str, str], guard: Guard | None, ready_reader: int
) -> NoReturn:
    """Waits in the forked child until the tracer has attached, and then executes the command."""
    try:
        if os.read(ready_reader, 1):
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
    decide: Callable[[Program], Action],
    guard: Guard | None = None,
    *,
    kill_leftovers: bool,
) -> int:
    """Runs the command, asks `decide` about each program that it starts, and returns its status.

    With `kill_leftovers`, the processes that it leaves running end with this one.
    """
    ready_reader, ready_writer = os.pipe()
    command_pid = os.fork()
    if command_pid == 0:
        os.close(ready_writer)
        _exec_when_traced(command, environment, guard, ready_reader)
    options = _FOLLOW_CHILDREN_AND_EXECS
    if guard:
        options |= _PTRACE_O_TRACESECCOMP
    if kill_leftovers:
        options |= _PTRACE_O_EXITKILL
    try:
        linux.syscall("ptrace", _PTRACE_SEIZE, command_pid, 0, options)
    except OSError as error:
        raise KbuildError(
            f"this machine does not let kbuild watch a build ({error.strerror}); pass a compile_commands.json instead"
        ) from None
    os.write(ready_writer, b".")
    tracer = _Tracer(decide, guard)
    while True:
        pid, status = os.waitpid(-1, _WALL)
        if os.WIFSTOPPED(status):
            with contextlib.suppress(ProcessLookupError, FileNotFoundError):  # it was killed meanwhile
                tracer.resume(pid, status)
        elif pid == command_pid:
            return os.waitstatus_to_exitcode(status)
        else:
            tracer.released.discard(pid)
