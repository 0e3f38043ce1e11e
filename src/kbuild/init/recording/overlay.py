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

# These are named as in Linux's headers.
_CLONE_NEWNS = 0x20000
_CLONE_NEWUSER = 0x10000000
_MS_BIND = 0x1000
_MS_REC = 0x4000
_MS_PRIVATE = 0x40000
_MOUNT_ATTR_RDONLY = 1
_MOUNT_ATTR_NODEV = 4
_AT_FDCWD = -100
_AT_RECURSIVE = 0x8000
_PR_CAPBSET_DROP = 24
_CAP_SYS_ADMIN = 21

_KERNEL_FOLDERS = ("/dev", "/proc", "/sys")


def _enter_namespace() -> None:
    """Moves this process into a mount namespace of its own, and if necessary into a user namespace."""
    user, group = os.geteuid(), os.getegid()
    try:
        linux.syscall("unshare", _CLONE_NEWNS)  # root needs no more, and so keeps its access to other users' files
    except PermissionError:
        linux.syscall("unshare", _CLONE_NEWNS | _CLONE_NEWUSER)
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
        Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
    linux.syscall("mount", None, "/", None, _MS_REC | _MS_PRIVATE)


def _change_mount(path: str, *, add: int = 0, remove: int = 0, flags: int = 0) -> None:
    attributes = struct.pack("4Q", add, remove, 0, 0)
    linux.syscall("mount_setattr", _AT_FDCWD, path, flags, attributes, len(attributes))


def _exempt(path: str, restriction: int) -> None:
    """Lifts a restriction from one path, by making that a mount of its own."""
    linux.syscall("mount", path, path, None, _MS_BIND)
    _change_mount(path, remove=restriction)


def _mount_points() -> list[str]:
    escaped_paths = (line.split()[4] for line in Path("/proc/self/mountinfo").read_bytes().splitlines())
    return [os.fsdecode(re.sub(rb"\\(\d{3})", lambda code: bytes([int(code[1], 8)]), path)) for path in escaped_paths]


def _folders_to_overlay(project: str) -> list[str]:
    """Returns the folders that can get an overlay, the outermost first. An overlay would hide a mount inside it."""
    mounts = _mount_points()
    candidates = {*glob.glob("/*"), os.path.expanduser("~"), os.path.dirname(project), project}
    real_folders = filter(os.path.isdir, set(map(os.path.realpath, candidates)))
    folders = []
    for folder in sorted(real_folders, key=len):
        has_inner_mount = any(mount != folder and files.is_within(mount, folder) for mount in mounts)
        if folder not in _KERNEL_FOLDERS and not has_inner_mount:
            folders.append(folder)
    return folders


def _stable_path(folder: str) -> str:
    """Returns a path that still leads to the folder after something is mounted on top of it."""
    return f"/proc/self/fd/{os.open(folder, os.O_PATH)}"


def _mount_overlay(folder: str, original: str, layer: str) -> None:
    """Mounts an overlay on `folder` that shows `original`, and keeps its changes under `layer`."""
    for name in ("changes", "work"):
        os.makedirs(os.path.join(layer, name))
    os.chmod(f"{layer}/changes", stat.S_IMODE(os.stat(original).st_mode) | stat.S_IRWXU)
    options = f"lowerdir={original},upperdir={layer}/changes,workdir={layer}/work,userxattr"
    linux.syscall("mount", "overlay", folder, "overlay", 0, options)


def changes_in(layers_dir: str) -> str:
    """Returns the folder that holds, afterwards, the files that the build made in the project."""
    return os.path.join(layers_dir, "project", "changes")


def enter(project: str, layers_dir: str, writable_dir: str) -> None:
    """Confines this process and its children, or raises OSError. Only `writable_dir` can really be changed."""
    _enter_namespace()
    folders = _folders_to_overlay(project)
    if project not in folders:
        raise OSError(errno.EBUSY, "another file system is mounted inside the project")
    _change_mount("/", add=_MOUNT_ATTR_RDONLY | _MOUNT_ATTR_NODEV, flags=_AT_RECURSIVE)
    originals = {folder: _stable_path(folder) for folder in folders}
    for folder in (layers_dir, writable_dir):
        _exempt(folder, _MOUNT_ATTR_RDONLY)
    stable_layers_dir = _stable_path(layers_dir)
    stable_writable_dir = _stable_path(writable_dir)
    for index, folder in enumerate(folders):
        if folder == project:
            _mount_overlay(folder, originals[folder], f"{stable_layers_dir}/project")
        elif not files.is_within(folder, project):
            with contextlib.suppress(OSError):  # then it stays read-only
                _mount_overlay(folder, originals[folder], f"{stable_layers_dir}/{index}")
    linux.syscall("mount", stable_writable_dir, writable_dir, None, _MS_BIND)
    for device in linux.harmless_devices():
        _exempt(device, _MOUNT_ATTR_NODEV)
    if os.path.isdir("/dev/shm") and not files.is_within(project, "/dev/shm"):
        linux.syscall("mount", "tmpfs", "/dev/shm", "tmpfs")
    # Without this capability, the build cannot undo the mounts.
    linux.syscall("prctl", _PR_CAPBSET_DROP, _CAP_SYS_ADMIN)
