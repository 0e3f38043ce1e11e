"""Parses the depfile in which a preprocessor lists the files that it read."""

from __future__ import annotations

import os
import re

from kbuild.system import files


def _unescape(word: str) -> str:
    return word.replace("\\ ", " ").replace("\\#", "#").replace("$$", "$")


def read(path: str) -> tuple[str, ...] | None:
    """Returns the prerequisites of the first rule, or None if there are none or the file cannot be read."""
    try:
        text = os.fsdecode(files.read_file(path))
    except OSError:
        return None
    first_rule = text.replace("\\\n", " ").partition("\n")[0]
    prerequisites = first_rule.partition(": ")[2]
    words = re.findall(r"(?:[^\s\\]+|\\[ #]?)+", prerequisites)
    return tuple(map(_unescape, words)) or None
