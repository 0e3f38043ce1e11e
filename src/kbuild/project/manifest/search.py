"""Finds manifests in folders."""

from __future__ import annotations

import fnmatch
import os
from collections.abc import Iterator, Sequence

MANIFEST_NAMES = ("build.json", "build.test.json", "kbuild.toml", "build.toml")
_NEVER_SEARCHED = {"node_modules", "__pycache__", "site-packages"}


def excluded(path: str, patterns: Sequence[str]) -> bool:
    """`patterns` are absolute globs; one that matches a folder covers all below it."""
    return any(fnmatch.fnmatchcase(path, p) or fnmatch.fnmatchcase(path, f"{p}/*") for p in patterns)


def find_manifests(folder: str, exclude: Sequence[str] = ()) -> Iterator[str]:
    """Hidden folders, virtual environments and links to folders are not entered."""
    pending = [folder]
    while pending:
        current = pending.pop()
        try:
            with os.scandir(current) as listing:
                children = {child.name: child.is_dir(follow_symlinks=False) for child in listing}
        except OSError:
            continue
        if current != folder and ("pyvenv.cfg" in children or "CACHEDIR.TAG" in children):
            continue
        for name in MANIFEST_NAMES:
            if children.get(name) is False and not excluded(path := os.path.join(current, name), exclude):
                yield path
        for name in sorted((name for name, is_folder in children.items() if is_folder), reverse=True):
            path = os.path.join(current, name)
            if name[0] != "." and name not in _NEVER_SEARCHED and not excluded(path, exclude):
                pending.append(path)


def manifests_above(path: str) -> Iterator[str]:
    while path != (folder := os.path.dirname(path)):
        yield from filter(os.path.isfile, (os.path.join(folder, name) for name in MANIFEST_NAMES))
        if os.path.exists(os.path.join(folder, ".git")):
            return
        path = folder


def under(root: str, exclude: Sequence[str]) -> Iterator[str]:
    yield from [root] if os.path.isfile(root) else find_manifests(root, exclude)
