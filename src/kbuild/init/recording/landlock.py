"""Lets this process write in one folder alone. It serves where namespaces are forbidden, as in most containers."""

from __future__ import annotations

import errno
import glob
import os
import struct

from kbuild.init.recording import linux

_WRITE_FILE, _REMOVE_FILE, _MAKE_FILE, _TRUNCATE = 1 << 1, 1 << 5, 1 << 8, 1 << 14
# Removing and making files of every kind, and moving or linking them between folders.
_EVERY_CHANGE = _WRITE_FILE | _TRUNCATE | sum(1 << bit for bit in range(4, 14))
_FIRST_WITH_TRUNCATE = 3
_ASK_VERSION = _BENEATH = 1


def require() -> None:
    """Raises OSError unless the kernel can do it."""
    if linux.call("landlock_create_ruleset", None, 0, _ASK_VERSION) < _FIRST_WITH_TRUNCATE:
        raise OSError(errno.ENOSYS, "it needs Linux 6.2")


def enter(writable: str) -> None:
    """Confines this process and its children. Landlock leaves time stamps and modes open; `guard` sees to those."""
    rules = linux.call("landlock_create_ruleset", struct.pack("Q", _EVERY_CHANGE), 8)
    devices = (path for name in linux.HARMLESS_DEVICES for path in glob.glob(f"/dev/{name}"))
    allowed = {writable: _EVERY_CHANGE, **dict.fromkeys(devices, _WRITE_FILE | _TRUNCATE)}
    if os.path.isdir(linux.SHARED_MEMORY):
        # Semaphores are files there. `guard` protects the files that are there already.
        allowed[linux.SHARED_MEMORY] = _WRITE_FILE | _REMOVE_FILE | _MAKE_FILE | _TRUNCATE
    for path, rights in allowed.items():
        linux.call("landlock_add_rule", rules, _BENEATH, struct.pack("=Qi", rights, os.open(path, os.O_PATH)))
    linux.renounce_privileges()
    linux.call("landlock_restrict_self", rules)
