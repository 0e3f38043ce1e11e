"""Turns `PATH` and `PATH#ENTRY` arguments into manifests and entry names."""

from __future__ import annotations

import fnmatch
import os
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from kbuild.cuda import targets
from kbuild.errors import SelectionError, did_you_mean, near_misses
from kbuild.project.manifest.globs import is_glob
from kbuild.project.manifest.search import MANIFEST_NAMES, excluded, find_manifests, manifests_above, under
from kbuild.system import files


class Selector(NamedTuple):
    text: str  # as typed
    manifests: tuple[str, ...]  # absolute
    searched: bool  # were the manifests found, rather than named?
    pattern: str = ""
    file: str = ""  # the real path of a source or header


def _split(text: str) -> tuple[str, str]:
    if "#" not in text or os.path.lexists(text):
        return text, ""
    path, _, pattern = text.rpartition("#")
    return path or ".", pattern


def is_manifest_name(path: str) -> bool:
    return path.lower().endswith((".json", ".toml"))


def resolve(arguments: Sequence[str], roots: Sequence[str], exclude: Sequence[str]) -> list[Selector]:
    """`roots` are where to look for the manifests that might use a source file."""
    selectors = []
    everywhere: tuple[str, ...] | None = None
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
            if everywhere is None:
                everywhere = tuple(found for root in roots for found in under(root, exclude))
            above = (found for found in manifests_above(path) if not excluded(found, exclude))
            manifests = tuple(dict.fromkeys((*everywhere, *above)))
            selectors.append(Selector(text, manifests, True, pattern, os.path.realpath(path)))
    return selectors


def no_such_file(typed: str) -> SelectionError:
    folder, name = os.path.split(typed)
    siblings = os.listdir(folder or ".") if os.access(folder or ".", os.R_OK) and os.path.isdir(folder or ".") else []
    return SelectionError(f"{typed}: no such file or folder{did_you_mean(name, siblings)}")


def no_manifest(selector: Selector) -> SelectionError:
    names = ", ".join(MANIFEST_NAMES)
    return SelectionError(f"no manifest ({names}) is in {files.shown(selector.text)}; `kbuild init` writes one")


def unused_file(selector: Selector) -> SelectionError:
    if not os.path.exists(selector.file):
        return no_such_file(_split(selector.text)[0])
    return SelectionError(f"no entry uses {selector.text}; `kbuild scan` checks a source that has no manifest")


def valid_arches(typed: Iterable[str]) -> list[str]:
    """Reads `--arch` values, each of which may list several targets."""
    arches = [name for value in typed for name in targets.expand(value)]
    for arch in arches:
        if not (parsed := targets.parse(arch)) or str(parsed) != arch:
            raise SelectionError(f"{arch!r} is not a target{did_you_mean(arch, targets.known())}")
    return list(dict.fromkeys(arches))


def no_such_arch(wanted: Sequence[str], present: Iterable[str]) -> SelectionError:
    others = ", ".join(sorted(present, key=lambda arch: (len(arch), arch))) or "none"
    return SelectionError(f"no selected entry is for {' or '.join(wanted)}; their targets are {others}")


def match_names(selector: Selector, arch_of: dict[str, str]) -> set[str]:
    """The names that the selector's pattern picks. The targets of one program count as one match."""
    pattern = selector.pattern
    program = {name: name.removesuffix(f"_{arch}") for name, arch in arch_of.items()}
    if pattern in arch_of:
        return {pattern}
    if is_glob(pattern):
        found = {name for name in arch_of if fnmatch.fnmatchcase(name, pattern)}
    else:
        found = {name for name in arch_of if program[name] == pattern}
        found = found or {name for name in arch_of if pattern in name}
        if len(programs := sorted({program[name] for name in found})) > 1:
            some = ", ".join(programs[:5]) + (", ..." if len(programs) > 5 else "")
            raise SelectionError(
                f"{selector.text}: {pattern!r} fits {len(programs)} kernels ({some}); "
                f"type more of the name, or '*{pattern}*' for all of them"
            )
    if not found:
        where = files.shown(selector.manifests[0]) if len(selector.manifests) == 1 else "any manifest"
        raise SelectionError(f"no entry of {where} matches {pattern!r}{_hint(pattern, list(arch_of))}")
    return found


def _hint(pattern: str, names: list[str]) -> str:
    if hint := did_you_mean(pattern, names):
        return hint
    # A mistyped fragment is near a piece of a name, not near the whole of it.
    pieces = {word[: len(pattern) + 1]: name for name in names for word in name.split("_")}
    near = [pieces[piece] for piece in near_misses(pattern, pieces)]
    if near:
        return f"; did you mean {' or '.join(near)}?"
    return f"; the entries are {', '.join(names[:4])}{', ...' if len(names) > 4 else ''}" if names else ""
