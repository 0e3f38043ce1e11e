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
    return json.dumps(data, ensure_ascii=False).replace("\x7f", "\\u007f")


def assignment(name: str, data: Any) -> str:
    """A list that is too long for a line gets one for each item, so that a change to it can be reviewed."""
    line = f"{key(name)} = {value(data)}\n"
    if len(line) <= _WIDEST or not isinstance(data, list | tuple):
        return line
    return "".join([f"{key(name)} = [\n", *(f"  {value(item)},\n" for item in data), "]\n"])
