"""A library whose headers are not the project's, the toolkit's or the host compiler's."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import NamedTuple

from kbuild.system import files


def installed_version(package: str) -> str | None:
    """From the name of its metadata's folder; `importlib.metadata` takes longer to import than a check to run."""
    stem = package.lower().replace("-", "_") + "-"
    for site in filter(None, sys.path):
        for name, _ in files.listing(site):
            if name.lower().startswith(stem) and name.endswith(".dist-info"):
                return name[len(stem) : -len(".dist-info")].partition("+")[0]
    return None


class Dependency(NamedTuple):
    name: str
    package: str  # on PyPI
    headers: tuple[str, ...]  # what its headers' names start with
    macros: tuple[str, ...]  # and its macros'
    include_dirs: Callable[[], tuple[str, ...]]  # empty if it is not installed
    place: str  # what its folders are called in cache records

    @property
    def version(self) -> str | None:
        """None if it is not installed."""
        return installed_version(self.package)

    @property
    def how_to_get(self) -> str:
        return f"it needs {self.name}'s headers: pip install {self.package}"
