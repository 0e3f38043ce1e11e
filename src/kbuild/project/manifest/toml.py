"""Formats values as TOML. tomli only reads, and TOML writers break up values that we want on one line."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

_MAX_WIDTH = 120


def key(name: str) -> str:
    """Formats a key, with quotes if it needs them."""
    return name if re.fullmatch(r"[A-Za-z0-9_-]+", name) else value(name)


def value(data: Any) -> str:
    """Formats a value on one line."""
    if isinstance(data, Mapping):
        if not data:
            return "{}"
        return "{ " + ", ".join(f"{key(name)} = {value(item)}" for name, item in data.items()) + " }"
    if isinstance(data, list | tuple):
        return f"[{', '.join(map(value, data))}]"
    return json.dumps(data, ensure_ascii=False, default=str).replace("\x7f", "\\u007f")


def _wrap(data: Any, used_width: int, indent: str) -> str:
    """Formats a value, and gives each item of a list its own line if the list does not fit after `used_width`."""
    if used_width + len(value(data)) < _MAX_WIDTH or not isinstance(data, list | tuple):
        return value(data)
    inner = f"{indent}  "
    return "".join(["[\n", *(f"{inner}{_wrap(item, len(inner) + 1, inner)},\n" for item in data), f"{indent}]"])


def assignment(name: str, data: Any) -> str:
    """Formats `name = data`, with a final newline.

    A list, or a table of lists, that is too long for one line gets a line for each item, so diffs are easy to review.
    """
    start = f"{key(name)} = "
    is_long_table = isinstance(data, Mapping) and len(start + value(data)) >= _MAX_WIDTH
    if is_long_table and isinstance(next(iter(data.values())), list):
        return "".join(f"{key(name)}.{assignment(inner_name, item)}" for inner_name, item in data.items())
    return f"{start}{_wrap(data, len(start), '')}\n"


def _comment_lines(comments: Iterable[str], indent: str = "") -> str:
    return "".join(f"{indent}# {' '.join(comment.split())}\n" for comment in comments)


def table(data: Mapping[str, Any], comments: Mapping[str, Sequence[str]]) -> str:
    """Formats a table's keys, each on its own line and below its comments."""
    return "".join(_comment_lines(comments.get(name, ())) + assignment(name, item) for name, item in data.items())


def list_item(data: Mapping[str, Any], comments: Mapping[str, Sequence[str]]) -> str:
    """Formats a table as one line of a list, below the comments on its keys."""
    return _comment_lines((comment for name in data for comment in comments.get(name, ())), "  ") + f"  {value(data)}"
