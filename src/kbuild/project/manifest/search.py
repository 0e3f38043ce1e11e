"""Finds manifests in folders."""

from __future__ import annotations

import fnmatch
import os
from collections.abc import Iterator, Sequence

MANIFEST_NAMES = ("build.json", "build.test.json", "kbuild.toml", "build.toml")
_NEVER_SEARCHED = {"node_modules", "__pycache__", "site-packages"}


def is_excluded(path: str, patterns: Sequence[str]) -> bool:
    """Tells whether the path matches one of the absolute globs. A glob that matches a folder covers its contents."""
    return any(fnmatch.fnmatchcase(path, glob) or fnmatch.fnmatchcase(path, f"{glob}/*") for glob in patterns)


def find_manifests(folder: str, exclude: Sequence[str] = ()) -> Iterator[str]:
    """Yields the manifests under a folder, skipping hidden folders, virtual environments and linked folders."""
    pending = [folder]
    while pending:
        current = pending.pop()
        try:
            with os.scandir(current) as listing:
                is_folder_by_name = {child.name: child.is_dir(follow_symlinks=False) for child in listing}
        except OSError:
            continue
        if current != folder and ("pyvenv.cfg" in is_folder_by_name or "CACHEDIR.TAG" in is_folder_by_name):
            continue
        for name in MANIFEST_NAMES:
            if name in is_folder_by_name and not is_folder_by_name[name]:
                path = os.path.join(current, name)
                if not is_excluded(path, exclude):
                    yield path
        for name in sorted((name for name, is_folder in is_folder_by_name.items() if is_folder), reverse=True):
            path = os.path.join(current, name)
            if name[0] != "." and name not in _NEVER_SEARCHED and not is_excluded(path, exclude):
                pending.append(path)


def manifests_above(path: str) -> Iterator[str]:
    """Yields the manifests in the path's parent folders, nearest first, up to the top of the repository."""
    while path != (folder := os.path.dirname(path)):
        yield from filter(os.path.isfile, (os.path.join(folder, name) for name in MANIFEST_NAMES))
        if os.path.exists(os.path.join(folder, ".git")):
            return
        path = folder


def manifests_under(root: str, exclude: Sequence[str]) -> Iterator[str]:
    """Yields `root` itself if it is a file, or else the manifests under it."""
    if os.path.isfile(root):
        yield root
    else:
        yield from find_manifests(root, exclude)
