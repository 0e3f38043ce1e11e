"""What a preprocessor says that it read."""

from __future__ import annotations

import os
import re

from kbuild.system import files


def read(path: str) -> tuple[str, ...] | None:
    """The prerequisites of the first rule; None if there is no such file."""
    try:
        rule = os.fsdecode(files.read_file(path))
    except OSError:
        return None
    words = re.findall(r"(?:\\[ #]|\S)+", rule.replace("\\\n", " ").partition("\n")[0].partition(": ")[2])
    return tuple(re.sub(r"\\([ #])", r"\1", word).replace("$$", "$") for word in words) or None
