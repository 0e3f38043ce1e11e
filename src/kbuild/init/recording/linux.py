"""Makes the system calls that Python's `os` lacks."""

from __future__ import annotations

import ctypes
import functools
import glob
import os
import platform

# These came after the architectures agreed on their numbers.
_COMMON_NUMBERS = {
    "openat2": 437,
    "mount_setattr": 442,
    "landlock_create_ruleset": 444,
    "landlock_add_rule": 445,
    "landlock_restrict_self": 446,
    "fchmodat2": 452,
    "setxattrat": 463,
    "removexattrat": 466,
}
_NUMBERS_BY_MACHINE = {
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
# Any program may write to these, since they store nothing.
_HARMLESS_DEVICES = ("null", "zero", "full", "random", "urandom", "tty", "nvidia*")

SHARED_MEMORY = "/dev/shm"

Argument = int | str | bytes | ctypes.Array[ctypes.c_char] | None


def is_supported() -> bool:
    return platform.system() == "Linux" and platform.machine() in _NUMBERS_BY_MACHINE


@functools.cache
def numbers() -> dict[str, int]:
    """Returns this machine's number for each system call."""
    pairs = (item.split("=") for item in _NUMBERS_BY_MACHINE[platform.machine()].split())
    return {**_COMMON_NUMBERS, **{name: int(number) for name, number in pairs}}


def harmless_devices() -> list[str]:
    """Returns the paths of the devices that a confined build may write to."""
    return [path for name in _HARMLESS_DEVICES for path in glob.glob(f"/dev/{name}")]


@functools.cache
def _libc() -> ctypes.CDLL:
    library = ctypes.CDLL(None, use_errno=True)
    library.syscall.restype = ctypes.c_long
    return library


def _to_c(argument: Argument) -> object:
    if isinstance(argument, str):
        return os.fsencode(argument)
    if isinstance(argument, int):
        return ctypes.c_long(argument)
    return argument


def syscall(name: str, *arguments: Argument) -> int:
    """Makes a system call, and raises OSError if it fails. Arguments that are left out are 0."""
    padding = [0] * (6 - len(arguments))
    result: int = _libc().syscall(*map(_to_c, (numbers()[name], *arguments, *padding)))
    if result == -1:
        raise OSError(ctypes.get_errno(), f"{name}: {os.strerror(ctypes.get_errno())}")
    return result


def renounce_privileges() -> None:
    """Keeps this process from becoming root through a program such as sudo. Landlock and seccomp require that."""
    syscall("prctl", _PR_SET_NO_NEW_PRIVS, 1)
