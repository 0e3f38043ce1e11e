"""The names by which a compiler found headers outside the project, and which a project's file could take over.

A compile has hundreds. Those of the toolkit, the C and C++ libraries and the declared dependencies are known without a
compiler, so the lock holds only the others, and a whole folder of them as `boost/`.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable

from kbuild.cuda import catalog, headers
from kbuild.project.dependencies.dependency import owner_of
from kbuild.project.manifest.model import Entry
from kbuild.project.sources.reader import Reader
from kbuild.system import files

# The toolkit's and the system's headers include files of these folders.
USUAL_FOLDERS = (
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
_INNER_FOLDERS = ("asm-generic", "backward", "debug", "pstl", "tr1", "tbb", "rpc", "net", "netinet", "arpa")
# What glibc's and libstdc++'s own headers include, and programs do not.
_INNER = re.compile(
    r"(?:bits|gnu|asm-generic|backward|pstl)/.+|debug/(?:debug|assertions)\.h|tr1/.+\.tcc|tbb/tbb\.h|rpc/netdb\.h"
    r"|(?:features-time64|libintl|nl_types|stdc-predef|syslimits|stdint-gcc|binders|yvals)\.h|__config"
)


def is_public(name: str) -> bool:
    return headers.is_system(name) or bool(catalog.shipped(name))


def _is_known(name: str) -> bool:
    folder, slash, _ = name.partition("/")
    is_searched = not slash or folder in USUAL_FOLDERS or folder in _INNER_FOLDERS
    return is_searched and bool(_INNER.fullmatch(name) or is_public(name))


def to_record(names: Iterable[str], entry: Entry) -> set[str]:
    unknown = (name for name in names if not owner_of(name, entry.dependencies) and not _is_known(name))
    return {"".join(name.partition("/")[:2]) for name in unknown}


class OutsideNames:
    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self._held: dict[tuple[str, tuple[str, ...], tuple[str, ...]], tuple[list[str], list[str]]] = {}

    def _walk(self, folder: str, recorded: tuple[str, ...], owned: tuple[str, ...]) -> tuple[list[str], list[str]]:
        prefixes = (*owned, *(name for name in recorded if name.endswith("/")))
        names, pending = [], [""]
        for inner in pending:
            self._reader.look(files.joined(folder, inner))
            for child, _ in files.listing(files.joined(folder, inner)):
                name = inner + child
                if name in recorded or name.startswith(prefixes) or _is_known(name):
                    names.append(name)
                leads_on = inner or child in (*USUAL_FOLDERS, *_INNER_FOLDERS) or f"{child}/".startswith(prefixes)
                if leads_on and name.count("/") < 8 and files.listing(files.joined(folder, name)):
                    pending.append(f"{name}/")
        return names, [files.joined(folder, inner) for inner in pending]

    def held_in(self, folders: Collection[str], entry: Entry, recorded: tuple[str, ...]) -> tuple[list[str], list[str]]:
        """Returns the outside names that these folders have, and every folder that was looked in."""
        theirs = [folder for one in entry.dependencies for folder in one.include_dirs]
        names, watched = set(), []
        for folder in folders:
            # A dependency's own checkout, such as ./cutlass, holds no rival of its headers.
            prefixes = (prefix for one in entry.dependencies for prefix in one.headers if folder not in theirs)
            owned = (one for one in prefixes if not any(files.is_within(d, files.joined(folder, one)) for d in theirs))
            key = (folder, recorded, tuple(owned))
            if key not in self._held:
                self._held[key] = self._walk(*key)
            names.update(self._held[key][0])
            watched += self._held[key][1]
        return sorted(names), watched
