"""Respells the absolute paths in an nvcc command, so that commands from different folders can be equal."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence

_PATH_OPTIONS = ("-I", "-isystem", "-include", "--include-path", "--system-include", "--pre-include")
_OUTPUT_OPTIONS = ("-o", "-MF", "-MT", "--output-file", "--dependency-output", "--dependency-target-name")
# nvcc splits a list of paths at commas, and has its own rules for quotes.
_PATH = re.compile(rf"""((?:{"|".join(_PATH_OPTIONS)})=?)?(/[^,"'\\]*)""")
_SOURCE_SUFFIXES = (".cu", ".c", ".cc", ".cpp", ".cxx", ".ptx")


def base_dir(environment: Mapping[str, str]) -> str:
    """Returns KBUILD_BASE_DIR, or "" unless that is an absolute path."""
    folder = environment.get("KBUILD_BASE_DIR", "")
    return folder if os.path.isabs(folder) else ""


def _from_cwd(path: str, cwd: str) -> str:
    """Spells a path from a real folder. Unlike `os.path.relpath`, it keeps each `..`, which may follow a link."""
    path_parts = path.split("/")
    cwd_parts = cwd.rstrip("/").split("/")
    shared = 0
    while shared < min(len(path_parts), len(cwd_parts)) and path_parts[shared] == cwd_parts[shared]:
        shared += 1
    relative = "/".join([*[".."] * (len(cwd_parts) - shared), *path_parts[shared:]]) or "."
    return f"./{relative}" if relative.startswith(("-", "@", "/")) else relative


def made_relative(words: Sequence[str], below: str, cwd: str) -> tuple[str, ...]:
    """Makes each source, include folder and forced include that lies in the folder `below` relative to `cwd`."""
    prefix = os.path.join(below, "")
    result = list(words)
    for index, word in enumerate(words):
        match = _PATH.fullmatch(word)
        if not below or not match or not f"{match[2]}/".startswith(prefix):
            continue
        previous = words[index - 1] if index else ""
        is_source = word.endswith(_SOURCE_SUFFIXES) and previous not in _OUTPUT_OPTIONS
        if match[1] or previous in _PATH_OPTIONS or is_source:
            result[index] = (match[1] or "") + _from_cwd(match[2], cwd)
    return tuple(result)


def for_any_build_folder(words: Sequence[str], cwd: str) -> tuple[tuple[str, ...], list[int]]:
    """Returns the words as a cache key has them, with the paths in `cwd` made relative, and the indices of those."""
    relative = made_relative(words, cwd.rstrip("/"), cwd)
    return relative, [index for index, word in enumerate(words) if word != relative[index]]
