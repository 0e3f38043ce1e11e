"""Rules on the system calls that get past a confined file system. The kernel holds each one until it is answered.

A daemon that runs outside, such as Docker's, could change files on the build's behalf, and a server could keep what a
stand-in made. Under Landlock, a file's time stamps, mode, owner and attributes are open too.
"""

from __future__ import annotations

import contextlib
import ctypes
import errno
import os
import platform
import re
import socket
import struct
import threading
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from kbuild.adopt.recording import linux
from kbuild.system import files

_ARCHITECTURES = {"x86_64": 0xC000003E, "aarch64": 0xC00000B7}
_LOAD, _JUMP_IF_EQUAL, _RETURN = 0x20, 0x15, 0x06
_ALLOW, _ASK = 0x7FFF0000, 0x7FC00000
_SET_FILTER, _NEW_LISTENER = 1, 8
_RECEIVE, _SEND, _CARRY_ON = 0xC0502100, 0xC0182101, 1
_QUESTION = struct.Struct("QIIiIQ6Q")
_AT_CWD, _AT_NO_FOLLOW = -100, 0x100
_LONGEST_PATH = 4096


class _Operands(NamedTuple):
    """Which of a call's arguments name its file."""

    descriptor: int | None = None
    path: int | None = None
    flags: int | None = None
    follows: bool = True


_CHANGES_A_FILE = {
    **dict.fromkeys(("chmod", "chown", "utime", "utimes", "setxattr", "removexattr"), _Operands(path=0)),
    **dict.fromkeys(("lchown", "lsetxattr", "lremovexattr"), _Operands(path=0, follows=False)),
    **dict.fromkeys(("fchmod", "fchown", "fsetxattr", "fremovexattr"), _Operands(0)),
    **dict.fromkeys(("fchmodat", "futimesat"), _Operands(0, 1)),
    **dict.fromkeys(("setxattrat", "removexattrat"), _Operands(0, 1, 2)),
    **dict.fromkeys(("utimensat", "fchmodat2"), _Operands(0, 1, 3)),
    "fchownat": _Operands(0, 1, 4),
}


def _listener(numbers: Iterable[int]) -> int:
    asked = [step for number in numbers for step in ((_JUMP_IF_EQUAL, 0, 1, number), (_RETURN, 0, 0, _ASK))]
    steps = [
        (_LOAD, 0, 0, 4),
        (_JUMP_IF_EQUAL, 0, len(asked) + 1, _ARCHITECTURES[platform.machine()]),
        (_LOAD, 0, 0, 0),
        *asked,
        (_RETURN, 0, 0, _ALLOW),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    linux.renounce_privileges()
    return linux.call("seccomp", _SET_FILTER, _NEW_LISTENER, struct.pack("HP", len(steps), ctypes.addressof(code)))


def _memory(pid: int, address: int, size: int) -> bytes:
    with open(f"/proc/{pid}/mem", "rb", buffering=0) as stream:
        return os.pread(stream.fileno(), min(size, _LONGEST_PATH), address) if address else b""


def _file_of(pid: int, arguments: Sequence[int], operands: _Operands) -> str:
    descriptor = _AT_CWD if operands.descriptor is None else ctypes.c_int(arguments[operands.descriptor]).value
    start = f"/proc/{pid}/cwd" if descriptor == _AT_CWD else f"/proc/{pid}/fd/{descriptor}"
    name = b"" if operands.path is None else _memory(pid, arguments[operands.path], _LONGEST_PATH).partition(b"\0")[0]
    if not name:
        return os.path.realpath(start)
    path = os.path.join(start, re.sub("^/proc/self/", f"/proc/{pid}/", os.fsdecode(name)))
    if operands.follows and not (operands.flags and arguments[operands.flags] & _AT_NO_FOLLOW):
        return os.path.realpath(path)
    return os.path.normpath(os.path.join(os.path.realpath(os.path.dirname(path)), os.path.basename(path)))


class Guard:
    """It covers this process and its children from the moment that it is made. Raises OSError."""

    def __init__(self, writable: str | None) -> None:
        """With `writable`, files outside that folder keep their time stamps and modes."""
        self.is_network_open = True
        self._writable = writable
        self._own_sockets: set[bytes] = set()
        wanted = ("connect", "bind", *(_CHANGES_A_FILE if writable else ()))
        self._names = {linux.numbers()[name]: name for name in wanted if name in linux.numbers()}
        threading.Thread(target=self._serve, args=(_listener(self._names),), daemon=True).start()

    def _objection(self, pid: int, name: str, arguments: Sequence[int]) -> int:
        """The error to fail the call with; 0 lets it through."""
        if name in _CHANGES_A_FILE:
            path = _file_of(pid, arguments, _CHANGES_A_FILE[name])
            return 0 if files.is_within(path, str(self._writable)) else errno.EPERM
        address = _memory(pid, arguments[1], arguments[2])
        if not address.startswith(struct.pack("H", socket.AF_UNIX)):
            return 0 if name == "bind" or self.is_network_open else errno.ENETUNREACH
        if name == "bind":
            self._own_sockets.add(address.rstrip(b"\0"))
        return 0 if address.rstrip(b"\0") in self._own_sockets else errno.ECONNREFUSED

    def _serve(self, listener: int) -> None:
        while True:
            question = ctypes.create_string_buffer(_QUESTION.size)
            with contextlib.suppress(OSError):  # whoever asked was interrupted
                linux.call("ioctl", listener, _RECEIVE, question)
                ticket, pid, _, number, _, _, *arguments = _QUESTION.unpack(question.raw)
                try:
                    error = self._objection(pid, self._names[number], arguments)
                except (OSError, OverflowError):
                    error = errno.EPERM
                linux.call("ioctl", listener, _SEND, struct.pack("QqiI", ticket, 0, -error, 0 if error else _CARRY_ON))
