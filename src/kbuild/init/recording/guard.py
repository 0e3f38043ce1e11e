"""Rules on the system calls that get past a confined file system. The kernel stops each one for the tracer.

A daemon that runs outside, such as Docker's, could change files on the build's behalf, and a server could keep what a
stand-in made. Under Landlock, a file's time stamps, mode, owner and attributes are open too, and so is shared memory.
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
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from kbuild.init.recording import linux
from kbuild.system import files

_ARCHITECTURES = {"x86_64": 0xC000003E, "aarch64": 0xC00000B7}
_LOAD, _JUMP_IF_EQUAL, _JUMP_IF_ANY, _RETURN = 0x20, 0x15, 0x45, 0x06
_ALLOW, _TRACE = 0x7FFF0000, 0x7FF00000
_SET_FILTER, _IS_AVAILABLE = 1, 2
_NUMBER_AT, _ARCHITECTURE_AT, _ARGUMENTS_AT = 0, 4, 16
_TO_WRITE = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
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
_ENTRY_AT_0, _ENTRY_AT_1 = _Operands(path=0, follows=False), _Operands(0, 1, follows=False)
_WRITES_OR_REMOVES = {
    **dict.fromkeys(("open", "creat", "truncate"), (_Operands(path=0),)),
    **dict.fromkeys(("openat", "openat2"), (_Operands(0, 1),)),
    "unlink": (_ENTRY_AT_0,),
    "unlinkat": (_ENTRY_AT_1,),
    **dict.fromkeys(("rename", "link"), (_ENTRY_AT_0, _Operands(path=1, follows=False))),
    **dict.fromkeys(("renameat", "renameat2", "linkat"), (_ENTRY_AT_1, _Operands(2, 3, follows=False))),
}
_OPEN_FLAGS_AT = {"open": 1, "openat": 2}


def _rule(name: str) -> list[tuple[int, int, int, int]]:
    """Returns the filter's steps for one system call. A file that is opened only to be read costs no stop."""
    steps = [(_RETURN, 0, 0, _TRACE)]
    if name in _OPEN_FLAGS_AT:
        flags = (_LOAD, 0, 0, _ARGUMENTS_AT + 8 * _OPEN_FLAGS_AT[name])
        steps = [flags, (_JUMP_IF_ANY, 0, 1, _TO_WRITE), *steps, (_RETURN, 0, 0, _ALLOW)]
    return [(_JUMP_IF_EQUAL, 0, len(steps), linux.numbers()[name]), *steps]


def _install_filter(names: Iterable[str]) -> None:
    rules = [step for name in names for step in _rule(name)]
    steps = [
        (_LOAD, 0, 0, _ARCHITECTURE_AT),
        (_JUMP_IF_EQUAL, 0, len(rules) + 1, _ARCHITECTURES[platform.machine()]),
        (_LOAD, 0, 0, _NUMBER_AT),
        *rules,
        (_RETURN, 0, 0, _ALLOW),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    linux.renounce_privileges()
    linux.call("seccomp", _SET_FILTER, 0, struct.pack("HP", len(steps), ctypes.addressof(code)))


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
    """Raises OSError unless the kernel can filter system calls."""

    def __init__(self, scratch: str, *, guards_files: bool) -> None:
        """`guards_files` protects shared memory, and the time stamps and modes of files outside `scratch`."""
        linux.call("seccomp", _IS_AVAILABLE, 0, struct.pack("I", _TRACE))
        self.is_network_open = True
        self._scratch = scratch
        self._own_sockets: set[bytes] = set()
        self._shared_memory = os.path.realpath(linux.SHARED_MEMORY)
        self._own_shared_files: set[str] = set()
        wanted = ["connect", "bind"]
        if guards_files:
            wanted += [*_CHANGES_A_FILE, *_WRITES_OR_REMOVES]
        self._names = {linux.numbers()[name]: name for name in wanted if name in linux.numbers()}

    def install(self) -> None:
        """Covers this process and its children. They must be traced from now on."""
        _install_filter(self._names.values())

    def remove_shared_files(self) -> None:
        for path in self._own_shared_files:
            with contextlib.suppress(OSError):
                os.unlink(path)

    def _is_own(self, path: str) -> bool:
        return files.is_within(path, self._scratch) or path in self._own_shared_files

    def _may_write(self, path: str) -> bool:
        """Lets the build have new files at the top of shared memory. Landlock rules on everything outside that."""
        if os.path.dirname(path) == self._shared_memory and not os.path.lexists(path):
            self._own_shared_files.add(path)
        return self._is_own(path) or not files.is_within(path, self._shared_memory)

    def _is_own_socket(self, address: bytes) -> bool:
        """Also goes by the folder, since under WSL another filter answers for `bind`."""
        return address in self._own_sockets or files.is_within(
            os.path.normpath(os.fsdecode(address[2:])), self._scratch
        )

    def _socket_error(self, name: str, address: bytes) -> int:
        if not address.startswith(struct.pack("H", socket.AF_UNIX)):
            return 0 if name == "bind" or self.is_network_open else errno.ENETUNREACH
        if name == "bind":
            self._own_sockets.add(address.rstrip(b"\0"))
        return 0 if self._is_own_socket(address.rstrip(b"\0")) else errno.ECONNREFUSED

    def _error(self, pid: int, name: str, arguments: Sequence[int]) -> int:
        if name in _CHANGES_A_FILE:
            return 0 if self._is_own(_file_of(pid, arguments, _CHANGES_A_FILE[name])) else errno.EPERM
        if name in _WRITES_OR_REMOVES:
            paths = [_file_of(pid, arguments, operands) for operands in _WRITES_OR_REMOVES[name]]
            return 0 if all(map(self._may_write, paths)) else errno.EACCES
        return self._socket_error(name, _memory(pid, arguments[1], arguments[2]))

    def error_for(self, pid: int, number: int, arguments: Sequence[int]) -> int:
        """Returns the error to fail the call with; 0 lets it through."""
        try:
            return self._error(pid, self._names[number], arguments) if number in self._names else errno.ENOSYS
        except (OSError, OverflowError):
            return errno.EPERM
