"""A library whose headers are not the project's, the toolkit's or the host compiler's."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple


class Dependency(NamedTuple):
    name: str
    package: str  # on PyPI
    headers: tuple[str, ...]  # what its headers' names start with
    macros: tuple[str, ...]  # and its macros'
    include_dirs: Callable[[], tuple[str, ...]]  # empty if it is not installed
    place: str  # what its folders are called in cache records

    @property
    def how_to_get(self) -> str:
        return f"it needs {self.name}'s headers: pip install {self.package}"
