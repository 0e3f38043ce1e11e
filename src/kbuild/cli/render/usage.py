"""Renders how full a cache is."""

from __future__ import annotations

from kbuild.cache.store import Usage
from kbuild.cli.render.style import plural


def size(byte_count: float) -> str:
    """Returns a size such as "512 B" or "1.5 GiB"."""
    if byte_count < 1024:
        return f"{byte_count:.0f} B"
    if byte_count < 1024**2:
        return f"{byte_count / 1024:.1f} KiB"
    if byte_count < 1024**3:
        return f"{byte_count / 1024**2:.1f} MiB"
    return f"{byte_count / 1024**3:.1f} GiB"


def describe(usage: Usage) -> str:
    return f"{plural(usage.entries, 'entry', 'entries')}, {size(usage.size)}"
