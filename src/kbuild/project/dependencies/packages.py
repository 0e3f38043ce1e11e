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
    """kbuild may have an environment of its own, as under pipx, beside the one that is active."""
    active = [os.environ.get(name, "") for name in ("VIRTUAL_ENV", "CONDA_PREFIX")]
    on_path = [os.path.dirname(folder) for folder in os.get_exec_path() if os.path.isabs(folder)]
    return list(
        dict.fromkeys([*filter(None, active), *(p for p in on_path if os.path.isfile(os.path.join(p, "pyvenv.cfg")))])
    )


def sites() -> Iterator[str]:
    """The folders of packages: kbuild's own, and then the active environment's."""
    # Not the working directory, where a pull request could put anything under a package's name.
    yield from (site for site in sys.path if os.path.isabs(site) and site != os.getcwd())
    for prefix in prefixes():
        yield from sorted(glob.glob(os.path.join(glob.escape(prefix), "lib", "python3*", "site-packages")))
        yield os.path.join(prefix, "Lib", "site-packages")


def find(distribution: str, marker: str) -> tuple[str, str | None] | None:
    """The first folder of packages that holds the file `marker`, and the distribution's version there."""
    site = next((site for site in sites() if os.path.isfile(os.path.join(site, marker))), None)
    if site is None:
        return None
    stem = distribution.replace("-", "_") + "-"
    names = (name for name, _ in files.listing(site) if name.lower().startswith(stem) and name.endswith(".dist-info"))
    return site, next((name[len(stem) : -len(".dist-info")].partition("+")[0] for name in names), None)


def dialect_named_in(build_tool: str) -> str:
    """The newest C++ standard that a package's tool for building extensions passes; empty if there is no such file."""
    with contextlib.suppress(OSError):
        return bytes(
            max(re.findall(rb"""['"]-std=(c\+\+[12]\d)['"]""", files.read_file(build_tool)), default=b"")
        ).decode()
    return ""
