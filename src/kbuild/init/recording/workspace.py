"""Prepares the project for a build with stand-ins: copies it if need be, and makes its outputs out of date."""

from __future__ import annotations

import os
import shutil
from collections import deque
from collections.abc import Collection

from kbuild.init.call import SOURCE_SUFFIXES
from kbuild.system import files

_OBJECT_SUFFIXES = (".o", ".obj", ".cubin", ".fatbin")
_LIBRARY_SUFFIXES = (".so", ".a")
# A folder that holds one of these is a virtual environment or a conda environment.
_ENVIRONMENT_MARKERS = {"pyvenv.cfg", "conda-meta"}
_BUILD_DIR_MARKERS = {"CMakeCache.txt", ".ninja_log"}
_LARGEST_COPIED = 16 << 20


def _names_in(folder: str) -> set[str]:
    return {name for name, _ in files.listing(folder)}


def _copy_tree(folder: str, destination: str, scratch: str) -> None:
    """Copies a folder. Large files, unreadable ones, environments and git's objects become symbolic links."""
    os.makedirs(destination)
    for name, is_folder in files.listing(folder):
        path = os.path.join(folder, name)
        copy = os.path.join(destination, name)
        children = _names_in(path) if is_folder else set()
        # A configured build names the real folders, and would not work in a copy.
        is_build_dir = not children.isdisjoint(_BUILD_DIR_MARKERS) and "CMakeLists.txt" not in children
        if path == scratch or is_build_dir:
            continue
        is_git_objects = name == "objects" and os.path.exists(os.path.join(folder, "HEAD"))
        is_environment = not children.isdisjoint(_ENVIRONMENT_MARKERS)
        if os.path.islink(path):
            os.symlink(os.readlink(path), copy)
        elif is_git_objects or is_environment or not os.access(path, os.R_OK):
            os.symlink(path, copy)
        elif is_folder:
            _copy_tree(path, copy, scratch)
        elif os.path.getsize(path) > _LARGEST_COPIED:
            os.symlink(path, copy)
        elif os.path.isfile(path):
            shutil.copy2(path, copy)


def copy_project(project: str, new_parent: str, scratch: str) -> str:
    """Copies the project into `new_parent`, beside links to its neighbours, and returns the copy's path."""
    parent, project_name = os.path.split(project)
    copy = os.path.join(new_parent, project_name)
    _copy_tree(project, copy, scratch)
    for name in _names_in(parent) - {project_name}:
        os.symlink(os.path.join(parent, name), os.path.join(new_parent, name))
    return copy


def force_rebuild(root: str, tracked: Collection[str]) -> None:
    """Removes the objects and libraries that git does not track, and touches the sources.

    `root` is a copy or an overlay of the project, and the `tracked` paths are relative to it.
    """
    pending: deque[tuple[str, tuple[str, ...]]] = deque([(root, _OBJECT_SUFFIXES + _LIBRARY_SUFFIXES)])
    while pending:
        folder, output_suffixes = pending.popleft()
        for name, is_folder in files.listing(folder):
            path = os.path.join(folder, name)
            if is_folder:
                children = _names_in(path)
                is_installed_library = "include" in children and not children.isdisjoint(("lib", "lib64"))
                if name != ".git" and children.isdisjoint(_ENVIRONMENT_MARKERS):
                    pending.append((path, _OBJECT_SUFFIXES if is_installed_library else output_suffixes))
            elif name.endswith(output_suffixes) and files.relative(path, root) not in tracked:
                os.unlink(path)
            elif name.lower().endswith(SOURCE_SUFFIXES):
                os.utime(path, follow_symlinks=False)
