"""Resolves a dependency's name to its folders, from the project's configuration or else from the environment."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from kbuild.project.dependencies import cutlass, python, torch, tvm_ffi
from kbuild.project.dependencies.dependency import Dependency
from kbuild.system import files


class DependencyMapping(NamedTuple):
    """Holds an item of `[tool.kbuild.dependencies]`."""

    include_dirs: tuple[str, ...]  # absolute
    is_host: bool = False
    headers: tuple[str, ...] = ()


class _KnownLibrary(NamedTuple):
    """Says how to find and recognise a library that kbuild has built-in support for."""

    description: Dependency  # with no folders or version
    marker: str  # a header by which to recognise its folder
    find_installed: Callable[[], Dependency]
    describe_folders: Callable[[Sequence[str]], Dependency] | None = None


_KNOWN = {
    "torch": _KnownLibrary(torch.TORCH, torch.MARKER, torch.installed, torch.describe_folders),
    "pybind11": _KnownLibrary(python.PYBIND11, "pybind11/pybind11.h", python.pybind11),
    "python": _KnownLibrary(python.PYTHON, "Python.h", python.python),
    "tvm-ffi": _KnownLibrary(tvm_ffi.TVM_FFI, tvm_ffi.MARKER, tvm_ffi.installed),
    "cutlass": _KnownLibrary(cutlass.CUTLASS, cutlass.MARKER, cutlass.installed, cutlass.describe_folders),
}
NAMES = tuple(_KNOWN)
DESCRIPTIONS = tuple(library.description for library in _KNOWN.values())
# Sources that include its headers depend on it, whether or not their manifest says so.
IMPLICIT = "tvm-ffi"
_CUTLASS_SERIES = re.compile(r"cutlass_(\d+)_(\d+)")


def name_at(folder: str) -> str | None:
    """Returns the name of the known dependency whose include folder this is, or None."""
    for name, library in _KNOWN.items():
        if os.path.isfile(os.path.join(folder, library.marker)):
            return name
    # pip removes the environment that it builds in, and then the path is all that is left.
    match = re.search(r"/(torch|pybind11)/include(?:/|$)|/include/(python)3", files.portable(folder))
    if match is None:
        return None
    return match[1] or match[2]


class Resolver:
    """Resolves the names of dependencies, and looks for each one only once."""

    def __init__(self, mapped: Mapping[str, DependencyMapping] = {}) -> None:
        self.mapped = mapped
        self._resolved: dict[str, Dependency | None] = {}

    def __call__(self, name: str) -> Dependency | None:
        """Returns the dependency, or None if the name is neither known nor mapped."""
        if name not in self._resolved:
            dependency = self._find(name)
            self._resolved[name] = dependency._replace(name=name) if dependency else None
        return self._resolved[name]

    def _find(self, name: str) -> Dependency | None:
        series = _CUTLASS_SERIES.fullmatch(name)
        library = _KNOWN.get("cutlass" if series else name)
        mapping = self.mapped.get(name)
        if mapping is None:
            if series:
                return cutlass.installed(".".join(series.groups()))
            return library.find_installed() if library else None
        folders = tuple(folder for folder in mapping.include_dirs if files.listing(folder))
        if library is None:
            headers = mapping.headers or (f"{name}/", f"{name}.")
            dependency = Dependency(name, mapping.is_host, headers, (f"{name.upper()}_",))
            return dependency._replace(include_dirs=folders, is_mapped=True, is_recognised=False)
        has_marker = bool(folders) and os.path.isfile(os.path.join(folders[0], library.marker))
        if library.describe_folders and has_marker:
            dependency = library.describe_folders(folders)
        else:
            dependency = library.description._replace(include_dirs=folders)
        return dependency._replace(is_mapped=True, is_recognised=has_marker and len(folders) == 1)
