"""How full a cache is."""

from __future__ import annotations

from kbuild.cache.store import Usage
from kbuild.cli.render.style import plural


def size(count: float) -> str:
    return next(
        f"{count / 1024**power:.{min(power, 1)}f} {unit}"
        for power, unit in enumerate(("B", "KiB", "MiB", "GiB"))
        if count < 1024 ** (power + 1) or power == 3
    )


def spelled(usage: Usage) -> str:
    return f"{plural(usage.entries, 'entry', 'entries')}, {size(usage.size)}"
