"""System calls that Python's `os` lacks."""

from __future__ import annotations

import ctypes
import functools
import os
import platform

# These came after the architectures agreed on their numbers.
_ON_EVERY_MACHINE = {
    "openat2": 437,
    "mount_setattr": 442,
    "landlock_create_ruleset": 444,
    "landlock_add_rule": 445,
    "landlock_restrict_self": 446,
    "fchmodat2": 452,
    "setxattrat": 463,
    "removexattrat": 466,
}
_NUMBERS = {
    "x86_64": """open=2 connect=42 bind=49 truncate=76 rename=82 creat=85 link=86 unlink=87 openat=257
        unlinkat=263 renameat=264 linkat=265 renameat2=316 chmod=90 fchmod=91 chown=92 fchown=93 lchown=94 ptrace=101
        utime=132 prctl=157 mount=165 setxattr=188 lsetxattr=189 fsetxattr=190 removexattr=197 lremovexattr=198
        fremovexattr=199
        utimes=235 fchownat=260 futimesat=261 fchmodat=268 unshare=272 utimensat=280 seccomp=317""",
    "aarch64": """setxattr=5 lsetxattr=6 fsetxattr=7 removexattr=14 lremovexattr=15 fremovexattr=16
        unlinkat=35 linkat=37 renameat=38 mount=40 truncate=45 openat=56 renameat2=276
        fchmod=52 fchmodat=53 fchownat=54 fchown=55 utimensat=88 unshare=97 ptrace=117 prctl=167 bind=200 connect=203
        seccomp=277""",
}
_PR_SET_NO_NEW_PRIVS = 38
# What any program may write to. They keep nothing.
HARMLESS_DEVICES = ("null", "zero", "full", "random", "urandom", "tty", "nvidia*")

SHARED_MEMORY = "/dev/shm"

Argument = int | str | bytes | ctypes.Array[ctypes.c_char] | None


def is_supported() -> bool:
    return platform.system() == "Linux" and platform.machine() in _NUMBERS


@functools.cache
def numbers() -> dict[str, int]:
    pairs = (item.split("=") for item in _NUMBERS[platform.machine()].split())
    return {**_ON_EVERY_MACHINE, **{name: int(number) for name, number in pairs}}


@functools.cache
def _libc() -> ctypes.CDLL:
    library = ctypes.CDLL(None, use_errno=True)
    library.syscall.restype = ctypes.c_long
    return library


def call(name: str, *arguments: Argument) -> int:
    """Makes a system call, and raises OSError if it fails. Arguments that are left out are 0."""
    padded = (numbers()[name], *arguments, *[0] * (6 - len(arguments)))
    encoded = (os.fsencode(one) if isinstance(one, str) else one for one in padded)
    result: int = _libc().syscall(*(ctypes.c_long(one) if isinstance(one, int) else one for one in encoded))
    if result == -1:
        raise OSError(ctypes.get_errno(), f"{name}: {os.strerror(ctypes.get_errno())}")
    return result


def renounce_privileges() -> None:
    """Landlock and seccomp serve only a process that cannot become root through a program such as sudo."""
    call("prctl", _PR_SET_NO_NEW_PRIVS, 1)
