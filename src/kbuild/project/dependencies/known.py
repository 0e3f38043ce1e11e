"""From a dependency's name to its folders: those that the project maps it to, or else those in the environment."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from kbuild.project.dependencies import cutlass, python, torch, tvm_ffi
from kbuild.project.dependencies.dependency import Dependency
from kbuild.system import files


class Mapped(NamedTuple):
    """An item of `[tool.kbuild.dependencies]`."""

    include_dirs: tuple[str, ...]  # absolute
    is_host: bool = False
    headers: tuple[str, ...] = ()


class _Known(NamedTuple):
    plain: Dependency
    marker: str  # a header by which to recognise its folder
    installed: Callable[[], Dependency]
    at: Callable[[Sequence[str]], Dependency] | None = None


_KNOWN = {
    "torch": _Known(torch.TORCH, torch.MARKER, torch.installed, torch.at),
    "pybind11": _Known(python.PYBIND11, "pybind11/pybind11.h", python.pybind11),
    "python": _Known(python.PYTHON, "Python.h", python.python),
    "tvm-ffi": _Known(tvm_ffi.TVM_FFI, tvm_ffi.MARKER, tvm_ffi.installed),
    "cutlass": _Known(cutlass.CUTLASS, cutlass.MARKER, cutlass.installed, cutlass.at),
}
NAMES = tuple(_KNOWN)
PLAIN = tuple(known.plain for known in _KNOWN.values())
# Sources that include its headers depend on it, whether or not their manifest says so.
IMPLICIT = "tvm-ffi"
_CUTLASS_SERIES = re.compile(r"cutlass_(\d+)_(\d+)")


def name_at(folder: str) -> str | None:
    """The dependency whose include folder this is."""
    for name, known in _KNOWN.items():
        if os.path.isfile(os.path.join(folder, known.marker)):
            return name
    # pip removes the environment that it builds in, and then the path is all that is left.
    found = re.search(r"/(torch|pybind11)/include(?:/|$)|/include/(python)3", files.portable(folder))
    return found and (found[1] or found[2])


class Resolver:
    """Looks for each dependency once."""

    def __init__(self, mapped: Mapping[str, Mapped] = {}) -> None:
        self.mapped = mapped
        self._found: dict[str, Dependency | None] = {}

    def __call__(self, name: str) -> Dependency | None:
        """None for a name that is neither known nor mapped."""
        if name not in self._found:
            found = self._find(name)
            self._found[name] = found and found._replace(name=name)
        return self._found[name]

    def _find(self, name: str) -> Dependency | None:
        series = _CUTLASS_SERIES.fullmatch(name)
        known, mapped = _KNOWN.get("cutlass" if series else name), self.mapped.get(name)
        if mapped is None:
            return cutlass.installed(".".join(series.groups())) if series else known and known.installed()
        folders = tuple(folder for folder in mapped.include_dirs if files.listing(folder))
        if known is None:
            headers = mapped.headers or (f"{name}/", f"{name}.")
            plain = Dependency(name, mapped.is_host, headers, (f"{name.upper()}_",))
            return plain._replace(include_dirs=folders, is_mapped=True, is_recognised=False)
        is_recognised = bool(folders) and all(os.path.isfile(os.path.join(one, known.marker)) for one in folders[:1])
        found = known.at(folders) if known.at and is_recognised else known.plain._replace(include_dirs=folders)
        return found._replace(is_mapped=True, is_recognised=is_recognised and len(folders) == 1)
