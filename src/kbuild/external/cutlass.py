"""CUTLASS and CuTe."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Sequence

from kbuild.external import packages
from kbuild.external.dependency import Dependency
from kbuild.system import files

CUTLASS = Dependency(
    "cutlass",
    False,
    ("cutlass/", "cute/"),
    ("CUTLASS_", "CUTE_"),
    "nvidia-cutlass",
    flags=("--expt-relaxed-constexpr",),
)
MARKER = "cutlass/cutlass.h"


def at(folders: Sequence[str]) -> Dependency:
    home, version = folders[0], None
    with contextlib.suppress(OSError):
        parts = re.findall(
            rb"#define CUTLASS_(?:MAJOR|MINOR|PATCH) (\d+)", files.read_file(os.path.join(home, "cutlass", "version.h"))
        )
        version = b".".join(parts).decode() or None
    tools = os.path.join(os.path.dirname(home), "tools", "util", "include")
    return CUTLASS._replace(
        include_dirs=tuple(dict.fromkeys((*folders, *filter(os.path.isdir, [tools])))), version=version
    )


def installed(series: str = "") -> Dependency:
    """`series`, such as "3.6", is the only one that will do: another's templates would give other verdicts."""
    homes = [
        os.path.join(home, "include") for name in ("CUTLASS_PATH", "CUTLASS_DIR") if (home := os.environ.get(name))
    ]
    if found := packages.find(CUTLASS.package, f"cutlass_library/source/include/{MARKER}"):
        homes.append(os.path.join(found[0], "cutlass_library", "source", "include"))
    for home in homes:
        if os.path.isfile(os.path.join(home, MARKER)):
            cutlass = at([os.path.abspath(home)])
            if not series or f"{cutlass.version}.".startswith(f"{series}."):
                return cutlass
    return CUTLASS._replace(package=f"'{CUTLASS.package}=={series}.*'") if series else CUTLASS
