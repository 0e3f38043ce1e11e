"""Writes a depfile as nvcc does."""

from __future__ import annotations

from collections.abc import Sequence


def render(target: bytes, prerequisites: Sequence[bytes], *, phony: bool) -> bytes:
    """Returns the rule for a target. With `phony`, each prerequisite but the source also gets an empty rule."""
    escaped = [path.replace(b" ", b"\\ ") for path in prerequisites]
    rules = [b"%s : %s\n" % (target, b" \\\n    ".join(escaped))]
    if phony:
        rules += (b"\n%s:\n" % path for path in escaped[1:])
    return b"".join(rules)
