"""Finds Python packages in the user's environment, without importing them or running anything."""

from __future__ import annotations

import contextlib
import glob
import os
import re
import sys
from collections.abc import Iterator

from kbuild.system import files


def prefixes() -> list[str]:
    """Returns the active environments, and then the virtual environments on PATH.

    They may differ from kbuild's own environment, as under pipx.
    """
    active = [os.environ.get(name, "") for name in ("VIRTUAL_ENV", "CONDA_PREFIX")]
    parents = [os.path.dirname(folder) for folder in os.get_exec_path() if os.path.isabs(folder)]
    on_path = [parent for parent in parents if os.path.isfile(os.path.join(parent, "pyvenv.cfg"))]
    return list(dict.fromkeys([*filter(None, active), *on_path]))


def sites() -> Iterator[str]:
    """Yields the folders that hold packages: kbuild's own, and then those of the user's environments."""
    # Not the working directory, where a pull request could put anything under a package's name.
    yield from (site for site in sys.path if os.path.isabs(site) and site != os.getcwd())
    for prefix in prefixes():
        yield from sorted(glob.glob(os.path.join(glob.escape(prefix), "lib", "python3*", "site-packages")))
        yield os.path.join(prefix, "Lib", "site-packages")


def find(distribution: str, marker: str) -> tuple[str, str | None] | None:
    """Returns the first package folder that holds the file `marker`, and the distribution's version there."""
    site = next((site for site in sites() if os.path.isfile(os.path.join(site, marker))), None)
    if site is None:
        return None
    stem = distribution.replace("-", "_") + "-"
    for name, _ in files.listing(site):
        if name.lower().startswith(stem) and name.endswith(".dist-info"):
            version = name[len(stem) : -len(".dist-info")]
            return site, version.partition("+")[0]
    return site, None


def dialect_named_in(build_tool: str) -> str:
    """Returns the newest C++ standard that a package's build script passes, or "" if there is no script or no flag."""
    with contextlib.suppress(OSError):
        dialects: list[bytes] = re.findall(rb"""['"]-std=(c\+\+[12]\d)['"]""", files.read_file(build_tool))
        return max(dialects, default=b"").decode()
    return ""
