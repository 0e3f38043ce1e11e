"""Allows or refuses the system calls that a confined file system does not stop.

A seccomp filter pauses each such call, and the tracer asks the guard about it. A daemon that runs outside, such as
Docker's, could change files on the build's behalf, and a server could keep a stand-in's empty output. Landlock also
leaves a file's time stamps, mode, owner and attributes unprotected, and so it does shared memory.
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
# The opcodes of BPF, in which a filter is written.
_LOAD = 0x20
_JUMP_IF_EQUAL = 0x15
_JUMP_IF_ANY_BIT = 0x45
_RETURN = 0x06
# The offsets in `struct seccomp_data`, which a filter reads.
_NUMBER_OFFSET = 0
_ARCHITECTURE_OFFSET = 4
_ARGUMENTS_OFFSET = 16
# These are named as in Linux's headers.
_SECCOMP_RET_ALLOW = 0x7FFF0000
_SECCOMP_RET_TRACE = 0x7FF00000
_SECCOMP_SET_MODE_FILTER = 1
_SECCOMP_GET_ACTION_AVAIL = 2
_AT_FDCWD = -100
_AT_SYMLINK_NOFOLLOW = 0x100
_PATH_MAX = 4096

_WRITING_OPEN_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC

# An opcode, how many instructions to skip if its test is true, how many if it is false, and an operand.
_Instruction = tuple[int, int, int, int]


class _Operands(NamedTuple):
    """Holds the indexes of the arguments by which a system call names a file."""

    descriptor: int | None = None
    path: int | None = None
    flags: int | None = None
    follows_links: bool = True


_CHANGES_METADATA = {
    **dict.fromkeys(("chmod", "chown", "utime", "utimes", "setxattr", "removexattr"), _Operands(path=0)),
    **dict.fromkeys(("lchown", "lsetxattr", "lremovexattr"), _Operands(path=0, follows_links=False)),
    **dict.fromkeys(("fchmod", "fchown", "fsetxattr", "fremovexattr"), _Operands(0)),
    **dict.fromkeys(("fchmodat", "futimesat"), _Operands(0, 1)),
    **dict.fromkeys(("setxattrat", "removexattrat"), _Operands(0, 1, 2)),
    **dict.fromkeys(("utimensat", "fchmodat2"), _Operands(0, 1, 3)),
    "fchownat": _Operands(0, 1, 4),
}
_ENTRY_BY_PATH = _Operands(path=0, follows_links=False)
_ENTRY_IN_FOLDER = _Operands(0, 1, follows_links=False)
_WRITES_OR_REMOVES = {
    **dict.fromkeys(("open", "creat", "truncate"), (_Operands(path=0),)),
    **dict.fromkeys(("openat", "openat2"), (_Operands(0, 1),)),
    "unlink": (_ENTRY_BY_PATH,),
    "unlinkat": (_ENTRY_IN_FOLDER,),
    **dict.fromkeys(("rename", "link"), (_ENTRY_BY_PATH, _Operands(path=1, follows_links=False))),
    **dict.fromkeys(("renameat", "renameat2", "linkat"), (_ENTRY_IN_FOLDER, _Operands(2, 3, follows_links=False))),
}
_OPEN_FLAGS_INDEX = {"open": 1, "openat": 2}


def _rule(name: str) -> list[_Instruction]:
    """Returns the filter's instructions for one system call. Opening a file only to read it does not pause."""
    action = [(_RETURN, 0, 0, _SECCOMP_RET_TRACE)]
    if name in _OPEN_FLAGS_INDEX:
        action = [
            (_LOAD, 0, 0, _ARGUMENTS_OFFSET + 8 * _OPEN_FLAGS_INDEX[name]),
            (_JUMP_IF_ANY_BIT, 0, 1, _WRITING_OPEN_FLAGS),
            (_RETURN, 0, 0, _SECCOMP_RET_TRACE),
            (_RETURN, 0, 0, _SECCOMP_RET_ALLOW),
        ]
    return [(_JUMP_IF_EQUAL, 0, len(action), linux.numbers()[name]), *action]


def _install_filter(names: Iterable[str]) -> None:
    """Installs a seccomp filter that pauses the named system calls for the tracer."""
    rules = [instruction for name in names for instruction in _rule(name)]
    program = [
        (_LOAD, 0, 0, _ARCHITECTURE_OFFSET),
        (_JUMP_IF_EQUAL, 0, len(rules) + 1, _ARCHITECTURES[platform.machine()]),
        (_LOAD, 0, 0, _NUMBER_OFFSET),
        *rules,
        (_RETURN, 0, 0, _SECCOMP_RET_ALLOW),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *instruction) for instruction in program))
    linux.renounce_privileges()
    linux.syscall("seccomp", _SECCOMP_SET_MODE_FILTER, 0, struct.pack("HP", len(program), ctypes.addressof(code)))


def _read_memory(pid: int, address: int, size: int) -> bytes:
    with open(f"/proc/{pid}/mem", "rb", buffering=0) as stream:
        return os.pread(stream.fileno(), min(size, _PATH_MAX), address) if address else b""


def _file_of(pid: int, arguments: Sequence[int], operands: _Operands) -> str:
    """Returns the real path of the file that a paused system call names."""
    descriptor = _AT_FDCWD if operands.descriptor is None else ctypes.c_int(arguments[operands.descriptor]).value
    base = f"/proc/{pid}/cwd" if descriptor == _AT_FDCWD else f"/proc/{pid}/fd/{descriptor}"
    name = b""
    if operands.path is not None:
        name = _read_memory(pid, arguments[operands.path], _PATH_MAX).partition(b"\0")[0]
    if not name:
        return os.path.realpath(base)
    path = os.path.join(base, re.sub("^/proc/self/", f"/proc/{pid}/", os.fsdecode(name)))
    flags = 0 if operands.flags is None else arguments[operands.flags]
    if operands.follows_links and not flags & _AT_SYMLINK_NOFOLLOW:
        return os.path.realpath(path)
    return os.path.normpath(os.path.join(os.path.realpath(os.path.dirname(path)), os.path.basename(path)))


class Guard:
    """Decides which of one build's filtered system calls may go ahead."""

    def __init__(self, scratch: str, *, guards_files: bool) -> None:
        """Raises OSError unless the kernel can filter system calls.

        `guards_files` protects shared memory, and the time stamps and modes of files outside `scratch`.
        """
        linux.syscall("seccomp", _SECCOMP_GET_ACTION_AVAIL, 0, struct.pack("I", _SECCOMP_RET_TRACE))
        self.is_network_open = True
        self._scratch = scratch
        self._bound_sockets: set[bytes] = set()
        self._shared_memory = os.path.realpath(linux.SHARED_MEMORY)
        self._created_shared_files: set[str] = set()
        names = ["connect", "bind"]
        if guards_files:
            names += [*_CHANGES_METADATA, *_WRITES_OR_REMOVES]
        self._names_by_number = {linux.numbers()[name]: name for name in names if name in linux.numbers()}

    def install(self) -> None:
        """Installs the filter for this process and its children. They must be traced from then on."""
        _install_filter(self._names_by_number.values())

    def remove_shared_files(self) -> None:
        """Removes the files that the build made in shared memory."""
        for path in self._created_shared_files:
            with contextlib.suppress(OSError):
                os.unlink(path)

    def _is_build_file(self, path: str) -> bool:
        return files.is_within(path, self._scratch) or path in self._created_shared_files

    def _may_write(self, path: str) -> bool:
        """Lets the build make new files at the top of shared memory. Outside shared memory, Landlock decides."""
        if os.path.dirname(path) == self._shared_memory and not os.path.lexists(path):
            self._created_shared_files.add(path)
        return self._is_build_file(path) or not files.is_within(path, self._shared_memory)

    def _is_build_socket(self, address: bytes) -> bool:
        """Tells whether the build made a Unix socket. Its folder counts too: under WSL another filter takes `bind`."""
        if address in self._bound_sockets:
            return True
        return files.is_within(os.path.normpath(os.fsdecode(address[2:])), self._scratch)

    def _socket_error(self, name: str, address: bytes) -> int:
        is_unix_socket = address.startswith(struct.pack("H", socket.AF_UNIX))
        if not is_unix_socket:
            return 0 if name == "bind" or self.is_network_open else errno.ENETUNREACH
        address = address.rstrip(b"\0")
        if name == "bind":
            self._bound_sockets.add(address)
        return 0 if self._is_build_socket(address) else errno.ECONNREFUSED

    def _error(self, pid: int, name: str, arguments: Sequence[int]) -> int:
        if name in _CHANGES_METADATA:
            return 0 if self._is_build_file(_file_of(pid, arguments, _CHANGES_METADATA[name])) else errno.EPERM
        if name in _WRITES_OR_REMOVES:
            paths = [_file_of(pid, arguments, operands) for operands in _WRITES_OR_REMOVES[name]]
            return 0 if all(map(self._may_write, paths)) else errno.EACCES
        return self._socket_error(name, _read_memory(pid, arguments[1], arguments[2]))

    def error_for(self, pid: int, number: int, arguments: Sequence[int]) -> int:
        """Returns the error to fail a system call with, or 0 to let it through."""
        if number not in self._names_by_number:
            return errno.ENOSYS
        try:
            return self._error(pid, self._names_by_number[number], arguments)
        except (OSError, OverflowError):
            return errno.EPERM
