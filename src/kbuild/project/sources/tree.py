"""Finds the CUDA sources under a folder."""

from __future__ import annotations

import os
from collections.abc import Iterator

from kbuild.system import files

# A folder that holds one of these was made by a tool, or is a repository of its own.
_FOREIGN_FOLDER_MARKERS = {"pyvenv.cfg", "CACHEDIR.TAG", "CMakeCache.txt", ".git"}


def sources_under(top: str, suffixes: tuple[str, ...]) -> Iterator[str]:
    """Yields the files with these suffixes. It skips hidden folders, tools' folders and nested repositories."""
    pending = [top]
    while pending:
        folder = pending.pop()
        children = files.listing(folder)
        if folder != top and not _FOREIGN_FOLDER_MARKERS.isdisjoint(name for name, _ in children):
            continue
        for name, is_folder in children:
            if not is_folder and name.lower().endswith(suffixes):
                yield os.path.join(folder, name)
        for name, is_folder in reversed(children):
            if is_folder and name[0] != ".":
                pending.append(os.path.join(folder, name))
