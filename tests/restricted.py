"""Runs a command on a machine that offers less. usage: restricted.py WHAT[,WHAT] COMMAND..."""

import ctypes
import errno
import functools
import os
import struct
import sys
from pathlib import Path

from kbuild.init.recording import linux


def forbid(name, action=0x50000 | errno.EPERM, flags=0):
    steps = [
        (0x20, 0, 0, 0),
        (0x15, 0, 1, linux.numbers()[name]),
        (6, 0, 0, action),
        (6, 0, 0, 0x7FFF0000),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    linux.renounce_privileges()
    return linux.call("seccomp", 1, flags, struct.pack("HP", len(steps), ctypes.addressof(code)))


def take_the_listener():
    """A process tree can have one seccomp listener, and under WSL it is taken."""
    os.set_inheritable(forbid("mount_setattr", 0x7FFF0000, flags=8), True)


def give_up_root():
    """It keeps its files, and loses its capabilities."""
    if os.geteuid() == 0:
        linux.call("unshare", 0x10000000)
        for name, text in (("setgroups", "deny"), ("uid_map", "1000 0 1"), ("gid_map", "1000 0 1")):
            Path("/proc/self", name).write_text(text)


if __name__ == "__main__":
    for what in sys.argv[1].split(","):
        {"root": give_up_root, "listener": take_the_listener}.get(what, functools.partial(forbid, what))()
    os.execv(sys.argv[2], sys.argv[2:])
