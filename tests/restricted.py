"""Runs a command with some of the machine's features taken away.

usage: restricted.py WHAT[,WHAT] COMMAND...

WHAT is `root`, `listener`, or the name of a system call to forbid.
"""

import ctypes
import errno
import os
import struct
import sys
from pathlib import Path

from kbuild.init.recording import linux

_BPF_LOAD_WORD = 0x20
_BPF_JUMP_IF_EQUAL = 0x15
_BPF_RETURN = 6
_SECCOMP_SET_MODE_FILTER = 1
_SECCOMP_FILTER_FLAG_NEW_LISTENER = 8
_SECCOMP_RET_ERRNO = 0x50000
_SECCOMP_RET_ALLOW = 0x7FFF0000
_CLONE_NEWUSER = 0x10000000


def filter_system_call(name, action, flags=0):
    """Installs a seccomp filter that answers one system call with `action`, and allows all the others."""
    instructions = [
        (_BPF_LOAD_WORD, 0, 0, 0),  # the call's number
        (_BPF_JUMP_IF_EQUAL, 0, 1, linux.numbers()[name]),
        (_BPF_RETURN, 0, 0, action),
        (_BPF_RETURN, 0, 0, _SECCOMP_RET_ALLOW),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *instruction) for instruction in instructions))
    linux.renounce_privileges()
    program = struct.pack("HP", len(instructions), ctypes.addressof(code))
    return linux.syscall("seccomp", _SECCOMP_SET_MODE_FILTER, flags, program)


def take_the_listener():
    """Takes the only seccomp listener that a process tree can have, as WSL does."""
    listener = filter_system_call("mount_setattr", _SECCOMP_RET_ALLOW, _SECCOMP_FILTER_FLAG_NEW_LISTENER)
    os.set_inheritable(listener, True)


def give_up_root():
    """Turns root into an ordinary user, who keeps root's files and loses its capabilities."""
    if os.geteuid() == 0:
        linux.syscall("unshare", _CLONE_NEWUSER)
        for name, text in (("setgroups", "deny"), ("uid_map", "1000 0 1"), ("gid_map", "1000 0 1")):
            Path("/proc/self", name).write_text(text)


if __name__ == "__main__":
    for restriction in sys.argv[1].split(","):
        if restriction == "root":
            give_up_root()
        elif restriction == "listener":
            take_the_listener()
        else:
            filter_system_call(restriction, _SECCOMP_RET_ERRNO | errno.EPERM)
    os.execv(sys.argv[2], sys.argv[2:])
