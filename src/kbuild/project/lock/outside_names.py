"""Tracks the names of headers from outside the project, which a project file of the same name would shadow.

A compile uses hundreds of these outside names. The names of the toolkit, the C and C++ libraries and the declared
dependencies are known without a compiler. So the lock holds only the others, and a whole folder of them as `boost/`.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Sequence

from kbuild.cuda import catalog, headers
from kbuild.project.dependencies.dependency import owner_of
from kbuild.project.manifest.model import Entry
from kbuild.project.sources.reader import Reader
from kbuild.system import files

# The toolkit's and the system's headers include files of these folders.
_USUAL_FOLDERS = (
    "asm",
    "bits",
    "cooperative_groups",
    "crt",
    "cub",
    "cuda",
    "ext",
    "gnu",
    "linux",
    "nv",
    "sys",
    "thrust",
)
_INTERNAL_FOLDERS = ("asm-generic", "backward", "debug", "pstl", "tr1", "tbb", "rpc", "net", "netinet", "arpa")
# What glibc's and libstdc++'s own headers include, and programs do not.
_INTERNAL_HEADER = re.compile(
    r"(?:bits|gnu|asm-generic|backward|pstl)/.+|debug/(?:debug|assertions)\.h|tr1/.+\.tcc|tbb/tbb\.h|rpc/netdb\.h"
    r"|(?:features-time64|libintl|nl_types|stdc-predef|syslimits|stdint-gcc|binders|yvals)\.h|__config"
)


def _is_public(name: str) -> bool:
    """Tells whether this is a header of the system or of the toolkit that programs include."""
    return headers.is_system(name) or bool(catalog.shipped(name))


def _is_known(name: str) -> bool:
    """Tells whether this is an outside name that the lock need not record."""
    folder, slash, _ = name.partition("/")
    is_searched = not slash or folder in _USUAL_FOLDERS or folder in _INTERNAL_FOLDERS
    return is_searched and bool(_INTERNAL_HEADER.fullmatch(name) or _is_public(name))


def to_record(names: Iterable[str], entry: Entry) -> set[str]:
    """Returns the names that the lock must record. A name with a folder is shortened to its top folder."""
    recorded = set()
    for name in names:
        if not owner_of(name, entry.dependencies) and not _is_known(name):
            first_part, slash, _ = name.partition("/")
            recorded.add(first_part + slash)
    return recorded


def _shadowable_prefixes(folder: str, entry: Entry, dependency_dirs: Sequence[str]) -> tuple[str, ...]:
    """Returns the header prefixes of the entry's dependencies that a file in this folder could shadow."""
    if folder in dependency_dirs:
        return ()
    prefixes = []
    for dependency in entry.dependencies:
        for prefix in dependency.headers:
            # A dependency's own checkout, such as ./cutlass, does not shadow its headers.
            if not any(files.is_within(path, files.joined(folder, prefix)) for path in dependency_dirs):
                prefixes.append(prefix)
    return tuple(prefixes)


class OutsideNames:
    """Finds the files in a project's include folders that have an outside name."""

    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self._walks: dict[tuple[str, tuple[str, ...], tuple[str, ...]], tuple[list[str], list[str]]] = {}

    def _walk(
        self, folder: str, recorded: tuple[str, ...], dependency_prefixes: tuple[str, ...]
    ) -> tuple[list[str], list[str]]:
        """Returns the outside names under one folder, and the subfolders that were listed."""
        prefixes = (*dependency_prefixes, *(name for name in recorded if name.endswith("/")))
        names = []
        subfolders = [""]
        for subfolder in subfolders:
            self._reader.look(files.joined(folder, subfolder))
            for child, _ in files.listing(files.joined(folder, subfolder)):
                name = subfolder + child
                if name in recorded or name.startswith(prefixes) or _is_known(name):
                    names.append(name)
                may_hold_names = (
                    subfolder
                    or child in _USUAL_FOLDERS
                    or child in _INTERNAL_FOLDERS
                    or f"{child}/".startswith(prefixes)
                )
                if may_hold_names and name.count("/") < 8 and files.listing(files.joined(folder, name)):
                    subfolders.append(f"{name}/")
        return names, [files.joined(folder, subfolder) for subfolder in subfolders]

    def find_in(self, folders: Collection[str], entry: Entry, recorded: tuple[str, ...]) -> tuple[list[str], list[str]]:
        """Returns the outside names that exist in these folders, and every folder that was listed."""
        dependency_dirs = [folder for dependency in entry.dependencies for folder in dependency.include_dirs]
        names = set()
        listed_dirs = []
        for folder in folders:
            key = (folder, recorded, _shadowable_prefixes(folder, entry, dependency_dirs))
            if key not in self._walks:
                self._walks[key] = self._walk(*key)
            folder_names, subfolders = self._walks[key]
            names.update(folder_names)
            listed_dirs += subfolders
        return sorted(names), listed_dirs
