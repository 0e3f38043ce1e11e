"""Defines a place in a source or a manifest."""

from __future__ import annotations

from typing import NamedTuple


class Location(NamedTuple):
    """Identifies `length` characters of a file. Lines and columns count from 1."""

    path: str
    line: int
    column: int
    length: int = 1
