"""Moves an entry to another build folder, since each developer names that folder differently.

The build folder is the first item of a manifest's `generated`, unless that item is a file.
"""

from __future__ import annotations

import os
import posixpath
import re

from kbuild.project.manifest.model import Entry, Flags
from kbuild.system import files

VARIABLE = "KBUILD_BUILD_DIR"
_FILE_NAME = re.compile(r"\.(?:h|hh|hpp|hxx|h\+\+|cuh|inc|inl|def|c|cc|cpp|cxx|cu|ptx)$", re.I)


def folder_of(entry: Entry) -> str | None:
    """Returns the entry's build folder, relative to the manifest, or None if it has none."""
    if not entry.generated or _FILE_NAME.search(entry.generated[0]):
        return None
    return posixpath.normpath(entry.generated[0])


def chosen(root: str) -> str | None:
    """Returns the build folder that the user named, relative to `root`, or None if they named none."""
    folder = os.environ.get(VARIABLE)
    return files.portable(files.relative(os.path.abspath(folder), root)) if folder else None


def renamed(word: str, old: str, new: str) -> str:
    """Returns a path or a flag with the folder `old` replaced, if the path or the flag's value starts with it."""
    start = r"^(-I|-(?:I|isystem|include|-include-path|-system-include|-pre-include)=|)(?:\./)?"
    return re.sub(f"{start}{re.escape(old)}(?=/|$)", lambda match: match[1] + new, word)


def moved(entry: Entry, new: str) -> Entry:
    """Returns the entry as it would be if its build folder were `new`."""
    old = folder_of(entry)
    if old is None or old == new:
        return entry

    def rename_all(words: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(renamed(word, old, new) for word in words)

    return entry._replace(
        sources=tuple(source._replace(path=renamed(source.path, old, new)) for source in entry.sources),
        include_dirs=rename_all(entry.include_dirs),
        flags=Flags(tuple(group._replace(flags=rename_all(group.flags)) for group in entry.flags.groups)),
        generated=rename_all(entry.generated),
    )
