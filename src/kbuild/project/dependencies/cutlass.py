"""Finds CUTLASS and CuTe."""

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
    """Returns CUTLASS's version, or None. Before 3.4, only the CMakeLists.txt of a checkout states it."""
    with contextlib.suppress(OSError):
        header = files.read_file(os.path.join(include_dir, "cutlass", "version.h"))
        return b".".join(re.findall(rb"#define CUTLASS_(?:MAJOR|MINOR|PATCH) (\d+)", header)).decode() or None
    with contextlib.suppress(OSError):
        script = files.read_file(os.path.join(os.path.dirname(include_dir), "CMakeLists.txt"))
        if match := re.search(rb"project\(CUTLASS VERSION ([\d.]+)", script):
            return match[1].decode()
    return None


def describe_folders(folders: Sequence[str]) -> Dependency:
    """Describes the CUTLASS in these folders. It adds the checkout's utility headers, if there are any."""
    include_dirs = list(folders)
    utilities = os.path.join(os.path.dirname(folders[0]), "tools", "util", "include")
    if os.path.isdir(utilities):
        include_dirs.append(utilities)
    return CUTLASS._replace(include_dirs=tuple(dict.fromkeys(include_dirs)), version=_version(folders[0]))


def installed(series: str = "") -> Dependency:
    """Finds CUTLASS through the environment variables, or else as a Python package.

    If a `series` such as "3.6" is given, no other will do, because its templates could give different verdicts.
    """
    checkouts = filter(None, map(os.environ.get, _VARIABLES))
    include_dirs = [os.path.join(checkout, "include") for checkout in checkouts]
    if package := packages.find(_PACKAGE, f"cutlass_library/source/include/{MARKER}"):
        site, _ = package
        include_dirs.append(os.path.join(site, "cutlass_library", "source", "include"))
    for include_dir in include_dirs:
        if os.path.isfile(os.path.join(include_dir, MARKER)):
            cutlass = describe_folders([os.path.abspath(include_dir)])
            if not series or f"{cutlass.version}.".startswith(f"{series}."):
                return cutlass
    if not series:
        return CUTLASS
    clone = f"git clone --depth 1 -b v{_TAGS.get(series, f'{series}.0')} https://github.com/NVIDIA/cutlass"
    return CUTLASS._replace(source=f"run `{clone}` and set CUTLASS_PATH to it")
