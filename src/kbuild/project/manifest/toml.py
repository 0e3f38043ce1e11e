"""Spells values as TOML. tomli only reads, and the writers reflow what we want on one line."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from typing import Any

_WIDEST = 120


def key(name: str) -> str:
    return name if re.fullmatch(r"[A-Za-z0-9_-]+", name) else value(name)


def value(data: Any) -> str:
    if isinstance(data, Mapping):
        return "{ " + ", ".join(f"{key(name)} = {value(item)}" for name, item in data.items()) + " }"
    if isinstance(data, list | tuple):
        return f"[{', '.join(map(value, data))}]"
    return json.dumps(data, ensure_ascii=False, default=str).replace("\x7f", "\\u007f")


def _within(data: Any, used: int, indent: str) -> str:
    if used + len(value(data)) < _WIDEST or not isinstance(data, list | tuple):
        return value(data)
    inner = f"{indent}  "
    return "".join(["[\n", *(f"{inner}{_within(item, len(inner) + 1, inner)},\n" for item in data), f"{indent}]"])


def assignment(name: str, data: Any) -> str:
    """A list or a table that is too long for a line gets one for each item, so that a change to it can be reviewed."""
    start = f"{key(name)} = "
    if (
        isinstance(data, Mapping)
        and len(start + value(data)) >= _WIDEST
        and isinstance(next(iter(data.values())), list)
    ):
        return "".join(f"{key(name)}.{assignment(inner, item)}" for inner, item in data.items())
    return f"{start}{_within(data, len(start), '')}\n"
