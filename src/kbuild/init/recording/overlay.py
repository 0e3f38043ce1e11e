"""Gives this process a view of the machine in which every change goes to a scratch folder, or is refused.

Paths stay what they are, so a build that is configured already, or that names its folders in full, works in it.
"""

from __future__ import annotations

import contextlib
import errno
import glob
import os
import re
import stat
import struct
from pathlib import Path

from kbuild.init.recording import linux
from kbuild.system import files

_NEW_MOUNTS, _NEW_USER = 0x20000, 0x10000000
_BIND, _RECURSIVE, _PRIVATE = 0x1000, 0x4000, 0x40000
_READ_ONLY, _NO_DEVICES = 1, 4
_AT_CWD, _AT_RECURSIVE = -100, 0x8000
_DROP_CAPABILITY, _MAY_MOUNT = 24, 21
_OF_THE_KERNEL = ("/dev", "/proc", "/sys")


def _enter_namespace() -> None:
    user, group = os.geteuid(), os.getegid()
    try:
        linux.call("unshare", _NEW_MOUNTS)  # root needs no more, and so keeps its access to other users' files
    except PermissionError:
        linux.call("unshare", _NEW_MOUNTS | _NEW_USER)
        for name, text in (("setgroups", "deny"), ("uid_map", f"{user} {user} 1"), ("gid_map", f"{group} {group} 1")):
            Path("/proc/self", name).write_text(text)
    linux.call("mount", None, "/", None, _RECURSIVE | _PRIVATE)


def _change_mount(path: str, *, add: int = 0, remove: int = 0, flags: int = 0) -> None:
    attributes = struct.pack("4Q", add, remove, 0, 0)
    linux.call("mount_setattr", _AT_CWD, path, flags, attributes, len(attributes))


def _exempt(path: str, restriction: int) -> None:
    linux.call("mount", path, path, None, _BIND)
    _change_mount(path, remove=restriction)


def _mount_points() -> list[str]:
    spelled = (line.split()[4] for line in Path("/proc/self/mountinfo").read_bytes().splitlines())
    return [os.fsdecode(re.sub(rb"\\(\d{3})", lambda code: bytes([int(code[1], 8)]), path)) for path in spelled]


def _coverable(project: str) -> list[str]:
    """The outermost first. An overlay would hide a mount that lies inside it."""
    mounts = _mount_points()
    wanted = {*glob.glob("/*"), os.path.expanduser("~"), os.path.dirname(project), project}
    return [
        folder
        for folder in sorted(filter(os.path.isdir, set(map(os.path.realpath, wanted))), key=len)
        if folder not in _OF_THE_KERNEL and not any(one != folder and files.is_within(one, folder) for one in mounts)
    ]


def _held(folder: str) -> str:
    """A name for the folder that outlasts a mount on top of it."""
    return f"/proc/self/fd/{os.open(folder, os.O_PATH)}"


def _cover(folder: str, original: str, layer: str) -> None:
    for name in ("changes", "work"):
        os.makedirs(os.path.join(layer, name))
    os.chmod(f"{layer}/changes", stat.S_IMODE(os.stat(original).st_mode) | stat.S_IRWXU)
    options = f"lowerdir={original},upperdir={layer}/changes,workdir={layer}/work,userxattr"
    linux.call("mount", "overlay", folder, "overlay", 0, options)


def changes_in(layers: str) -> str:
    """The folder that holds, afterwards, the files that were made in the project."""
    return os.path.join(layers, "project", "changes")


def enter(project: str, layers: str, writable: str) -> None:
    """Confines this process and its children. `writable` is the one folder that stays as it is. Raises OSError."""
    _enter_namespace()
    folders = _coverable(project)
    if project not in folders:
        raise OSError(errno.EBUSY, "another file system is mounted inside the project")
    _change_mount("/", add=_READ_ONLY | _NO_DEVICES, flags=_AT_RECURSIVE)
    originals = {folder: _held(folder) for folder in folders}
    for folder in (layers, writable):
        _exempt(folder, _READ_ONLY)
    held_layers, held_writable = _held(layers), _held(writable)
    for index, folder in enumerate(folders):
        if folder == project:
            _cover(folder, originals[folder], f"{held_layers}/project")
        elif not files.is_within(folder, project):
            with contextlib.suppress(OSError):  # then it stays read-only
                _cover(folder, originals[folder], f"{held_layers}/{index}")
    linux.call("mount", held_writable, writable, None, _BIND)
    for device in (path for name in linux.HARMLESS_DEVICES for path in glob.glob(f"/dev/{name}")):
        _exempt(device, _NO_DEVICES)
    if os.path.isdir("/dev/shm") and not files.is_within(project, "/dev/shm"):
        linux.call("mount", "tmpfs", "/dev/shm", "tmpfs")
    linux.call("prctl", _DROP_CAPABILITY, _MAY_MOUNT)
