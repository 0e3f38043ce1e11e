"""Uses Landlock to let this process write in one folder only. It works where namespaces do not, as in containers."""

from __future__ import annotations

import errno
import os
import struct

from kbuild.init.recording import linux

# Landlock's access rights.
_WRITE_FILE = 1 << 1
_REMOVE_FILE = 1 << 5
_MAKE_FILE = 1 << 8
_TRUNCATE = 1 << 14
# Bits 4 to 13 are for removing and making files of every kind, and moving or linking them between folders.
_EVERY_CHANGE = _WRITE_FILE | _TRUNCATE | sum(1 << bit for bit in range(4, 14))
_FIRST_ABI_WITH_TRUNCATE = 3
_CREATE_RULESET_VERSION = 1
_RULE_PATH_BENEATH = 1


def require() -> None:
    """Raises OSError unless the kernel has a Landlock that is new enough."""
    if linux.syscall("landlock_create_ruleset", None, 0, _CREATE_RULESET_VERSION) < _FIRST_ABI_WITH_TRUNCATE:
        raise OSError(errno.ENOSYS, "it needs Linux 6.2")


def enter(writable_dir: str) -> None:
    """Confines this process and its children. Landlock does not protect time stamps and modes; `guard` does."""
    ruleset = linux.syscall("landlock_create_ruleset", struct.pack("Q", _EVERY_CHANGE), 8)
    rights_by_path = {writable_dir: _EVERY_CHANGE, **dict.fromkeys(linux.harmless_devices(), _WRITE_FILE | _TRUNCATE)}
    if os.path.isdir(linux.SHARED_MEMORY):
        # Semaphores are files there. `guard` protects the files that are there already.
        rights_by_path[linux.SHARED_MEMORY] = _WRITE_FILE | _REMOVE_FILE | _MAKE_FILE | _TRUNCATE
    for path, rights in rights_by_path.items():
        rule = struct.pack("=Qi", rights, os.open(path, os.O_PATH))
        linux.syscall("landlock_add_rule", ruleset, _RULE_PATH_BENEATH, rule)
    linux.renounce_privileges()
    linux.syscall("landlock_restrict_self", ruleset)
