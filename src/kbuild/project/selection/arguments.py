"""Turns `PATH` and `PATH#ENTRY` arguments into manifests and entry names."""

from __future__ import annotations

import fnmatch
import os
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from kbuild.cuda import targets
from kbuild.errors import SelectionError, did_you_mean, near_misses
from kbuild.project.manifest.globs import is_glob
from kbuild.project.manifest.search import MANIFEST_NAMES, find_manifests, is_excluded, manifests_above, manifests_under
from kbuild.system import files


class Selector(NamedTuple):
    """Holds one parsed argument: the manifests that it covers, and how it narrows their entries."""

    text: str  # as typed
    manifests: tuple[str, ...]  # absolute
    searched: bool  # the manifests were found by a search, rather than named
    pattern: str = ""  # the part after `#`
    file: str = ""  # the real path of a source or header


def _split(text: str) -> tuple[str, str]:
    """Splits `PATH#ENTRY` into its two parts, unless a file has that whole name."""
    if "#" not in text or os.path.lexists(text):
        return text, ""
    path, _, pattern = text.rpartition("#")
    return path or ".", pattern


def is_manifest_name(path: str) -> bool:
    return path.lower().endswith((".json", ".toml"))


def resolve(arguments: Sequence[str], roots: Sequence[str], exclude: Sequence[str]) -> list[Selector]:
    """Turns each argument into a selector. It searches `roots` for the manifests that might use a source file."""
    selectors = []
    under_roots: tuple[str, ...] | None = None
    for text in arguments:
        typed, pattern = _split(text)
        path = os.path.abspath(typed)
        if os.path.isdir(path):
            selectors.append(Selector(text, tuple(find_manifests(path, exclude)), True, pattern))
        elif is_manifest_name(path):
            if not os.path.lexists(path):
                raise no_such_file(typed)
            selectors.append(Selector(text, (path,), False, pattern))
        else:
            if under_roots is None:
                under_roots = tuple(manifest for root in roots for manifest in manifests_under(root, exclude))
            above = (manifest for manifest in manifests_above(path) if not is_excluded(manifest, exclude))
            manifests = tuple(dict.fromkeys((*under_roots, *above)))
            selectors.append(Selector(text, manifests, True, pattern, os.path.realpath(path)))
    return selectors


def no_such_file(typed: str) -> SelectionError:
    """Returns the error for a path that does not exist, with the similar names in its folder."""
    folder, name = os.path.split(typed)
    folder = folder or "."
    siblings = os.listdir(folder) if os.access(folder, os.R_OK) and os.path.isdir(folder) else []
    return SelectionError(f"{typed}: no such file or folder{did_you_mean(name, siblings)}")


def no_manifest_error(selector: Selector) -> SelectionError:
    names = ", ".join(MANIFEST_NAMES)
    return SelectionError(f"no manifest ({names}) is in {files.display_path(selector.text)}; `kbuild init` writes one")


def unused_file_error(selector: Selector) -> SelectionError:
    if not os.path.exists(selector.file):
        return no_such_file(_split(selector.text)[0])
    return SelectionError(f"no entry uses {selector.text}; `kbuild scan` checks a source that has no manifest")


def valid_arches(typed: Iterable[str]) -> list[str]:
    """Reads `--arch` values, each of which may list several targets."""
    arches = [name for value in typed for name in targets.expand(value)]
    for arch in arches:
        target = targets.parse(arch)
        if not target or str(target) != arch:
            raise SelectionError(f"{arch!r} is not a target{did_you_mean(arch, targets.known())}")
    return list(dict.fromkeys(arches))


def no_such_arch_error(wanted: Sequence[str], present: Iterable[str]) -> SelectionError:
    available = ", ".join(sorted(present, key=lambda arch: (len(arch), arch))) or "none"
    return SelectionError(f"no selected entry is for {' or '.join(wanted)}; their targets are {available}")


def match_names(selector: Selector, arch_by_name: dict[str, str]) -> set[str]:
    """Returns the entry names that the selector's pattern picks.

    A fragment must fit exactly one kernel, and picks all of that kernel's targets that it fits.
    """
    pattern = selector.pattern
    program_by_name = {name: name.removesuffix(f"_{arch}") for name, arch in arch_by_name.items()}
    if pattern in arch_by_name:
        return {pattern}
    if is_glob(pattern):
        matches = {name for name in arch_by_name if fnmatch.fnmatchcase(name, pattern)}
    else:
        matches = {name for name in arch_by_name if program_by_name[name] == pattern}
        if not matches:
            matches = {name for name in arch_by_name if pattern in name}
        programs = sorted({program_by_name[name] for name in matches})
        if len(programs) > 1:
            raise SelectionError(
                f"{selector.text}: {pattern!r} fits {len(programs)} kernels ({_abbreviate(programs, 5)}); "
                f"type more of the name, or '*{pattern}*' for all of them"
            )
    if not matches:
        where = files.display_path(selector.manifests[0]) if len(selector.manifests) == 1 else "any manifest"
        raise SelectionError(f"no entry of {where} matches {pattern!r}{_hint(pattern, list(arch_by_name))}")
    return matches


def _abbreviate(names: Sequence[str], limit: int) -> str:
    """Joins the first `limit` names, and adds an ellipsis if there are more."""
    return ", ".join(names[:limit]) + (", ..." if len(names) > limit else "")


def _hint(pattern: str, names: list[str]) -> str:
    """Returns the end of the error for a pattern that matches nothing: near misses, or else some of the names."""
    if hint := did_you_mean(pattern, names):
        return hint
    # A mistyped fragment is near a piece of a name, not near the whole of it.
    names_by_piece = {word[: len(pattern) + 1]: name for name in names for word in name.split("_")}
    suggestions = [names_by_piece[piece] for piece in near_misses(pattern, names_by_piece)]
    if suggestions:
        return f"; did you mean {' or '.join(suggestions)}?"
    return f"; the entries are {_abbreviate(names, 4)}" if names else ""
