"""The project as a build with stand-ins finds it: not yet built, and in a copy if it cannot be at its own path."""

from __future__ import annotations

import os
import shutil
from collections.abc import Collection

from kbuild.init.call import SOURCE_SUFFIXES
from kbuild.system import files

_OBJECTS = (".o", ".obj", ".cubin", ".fatbin")
_LIBRARIES = (".so", ".a")
_MARKS_OF_TOOLS = {"pyvenv.cfg", "conda-meta"}
_LARGEST_COPIED = 16 << 20


def _names_in(folder: str) -> set[str]:
    return {name for name, _ in files.listing(folder)}


def _copy(folder: str, to: str, scratch: str) -> None:
    os.makedirs(to)
    for name, is_folder in files.listing(folder):
        path, copy = os.path.join(folder, name), os.path.join(to, name)
        inside = _names_in(path) if is_folder else set()
        # A configured build names the real folders, and would not work in a copy.
        if path == scratch or (inside & {"CMakeCache.txt", ".ninja_log"} and "CMakeLists.txt" not in inside):
            continue
        is_history = name == "objects" and os.path.exists(os.path.join(folder, "HEAD"))
        if os.path.islink(path):
            os.symlink(os.readlink(path), copy)
        elif is_history or inside & _MARKS_OF_TOOLS or not os.access(path, os.R_OK):
            os.symlink(path, copy)
        elif is_folder:
            _copy(path, copy, scratch)
        elif os.path.getsize(path) > _LARGEST_COPIED:
            os.symlink(path, copy)
        elif os.path.isfile(path):
            shutil.copy2(path, copy)


def copy(project: str, above: str, scratch: str) -> str:
    """Copies the project into `above`, beside links to its neighbours, and returns the copy's path."""
    parent, own = os.path.split(project)
    _copy(project, os.path.join(above, own), scratch)
    for name in _names_in(parent) - {own}:
        os.symlink(os.path.join(parent, name), os.path.join(above, name))
    return os.path.join(above, own)


def unbuild(top: str, tracked: Collection[str]) -> None:
    """Makes whatever was built out of date. `top` is a copy or an overlay, and `tracked` are relative to it."""
    pending: list[tuple[str, tuple[str, ...]]] = [(top, _OBJECTS + _LIBRARIES)]
    for folder, products in pending:
        for name, is_folder in files.listing(folder):
            path = os.path.join(folder, name)
            if is_folder:
                inside = _names_in(path)
                is_installed_library = "include" in inside and not inside.isdisjoint(("lib", "lib64"))
                if name != ".git" and inside.isdisjoint(_MARKS_OF_TOOLS):
                    pending.append((path, _OBJECTS if is_installed_library else products))
            elif name.endswith(products) and files.relative(path, top) not in tracked:
                os.unlink(path)
            elif name.lower().endswith(SOURCE_SUFFIXES):
                os.utime(path, follow_symlinks=False)
