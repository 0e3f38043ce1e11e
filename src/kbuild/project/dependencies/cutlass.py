"""CUTLASS and CuTe."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Sequence

from kbuild.project.dependencies import packages
from kbuild.project.dependencies.dependency import Dependency
from kbuild.system import files

_PACKAGE = "nvidia-cutlass"
CUTLASS = Dependency(
    "cutlass",
    False,
    ("cutlass/", "cute/"),
    ("CUTLASS_", "CUTE_"),
    f"pip install {_PACKAGE}",
    flags=("--expt-relaxed-constexpr",),
)
MARKER = "cutlass/cutlass.h"
_VARIABLES = ("CUTLASS_PATH", "CUTLASS_DIR", "CUTLASS_SRC_DIR")
# The releases that kernel-builder takes for a series, where that is not the first. Few series have a wheel.
_TAGS = {"3.5": "3.5.1", "3.9": "3.9.2", "4.4": "4.4.2", "4.5": "4.5.2"}


def _version(include_dir: str) -> str | None:
    """Before 3.4 it is stated only in the CMakeLists.txt of a checkout."""
    with contextlib.suppress(OSError):
        header = files.read_file(os.path.join(include_dir, "cutlass", "version.h"))
        return b".".join(re.findall(rb"#define CUTLASS_(?:MAJOR|MINOR|PATCH) (\d+)", header)).decode() or None
    with contextlib.suppress(OSError):
        script = files.read_file(os.path.join(os.path.dirname(include_dir), "CMakeLists.txt"))
        if stated := re.search(rb"project\(CUTLASS VERSION ([\d.]+)", script):
            return stated[1].decode()
    return None


def at(folders: Sequence[str]) -> Dependency:
    tools = os.path.join(os.path.dirname(folders[0]), "tools", "util", "include")
    include_dirs = tuple(dict.fromkeys((*folders, *filter(os.path.isdir, [tools]))))
    return CUTLASS._replace(include_dirs=include_dirs, version=_version(folders[0]))


def installed(series: str = "") -> Dependency:
    """`series`, such as "3.6", is the only one that will do: another's templates would give other verdicts."""
    homes = [os.path.join(home, "include") for name in _VARIABLES if (home := os.environ.get(name))]
    if found := packages.find(_PACKAGE, f"cutlass_library/source/include/{MARKER}"):
        homes.append(os.path.join(found[0], "cutlass_library", "source", "include"))
    for home in homes:
        if os.path.isfile(os.path.join(home, MARKER)):
            cutlass = at([os.path.abspath(home)])
            if not series or f"{cutlass.version}.".startswith(f"{series}."):
                return cutlass
    clone = f"git clone --depth 1 -b v{_TAGS.get(series, f'{series}.0')} https://github.com/NVIDIA/cutlass"
    return CUTLASS._replace(source=f"run `{clone}` and set CUTLASS_PATH to it") if series else CUTLASS
