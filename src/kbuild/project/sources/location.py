"""A place in a source or a manifest."""

from __future__ import annotations

from typing import NamedTuple


class Location(NamedTuple):
    path: str
    line: int
    column: int
    length: int = 1
