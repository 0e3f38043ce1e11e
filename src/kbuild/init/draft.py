"""`init`: the kernels of a `kbuild/1` manifest for some compilations, and the text of a new manifest."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

from kbuild.cuda import gencode
from kbuild.init import merge, settings
from kbuild.init.build import Build, Generated, generated_paths
from kbuild.init.compilation import Compilation
from kbuild.init.floors import Floors
from kbuild.init.settings import Table
from kbuild.project.dependencies import known
from kbuild.project.dependencies.dependency import owner_of
from kbuild.project.dependencies.known import Resolver
from kbuild.project.manifest import toml
from kbuild.project.sources.includes import Scanner
from kbuild.system import files


class Kernel(NamedTuple):
    table: Table  # whole: with what the top level will hold for it
    readable: Mapping[str, Any] = {}  # the keys to replace in order to read files that only the recording has
    marks: Sequence[str] = ()  # of what the build said
    reasons: Sequence[str] = ()  # for its bounds


def spelled_kernel(table: Mapping[str, Any], reasons: Sequence[str]) -> str:
    lines = ["[[kernels]]\n"]
    for key, value in table.items():
        if key == "min_cuda":
            lines += (f"# {' '.join(reason.split())}\n" for reason in reasons)
        lines.append(toml.assignment(key, value))
    return "".join(lines)


def without_empty(table: Mapping[str, Any]) -> Table:
    return {key: value for key, value in table.items() if value}


def spelled(of_project: Table, kernels: Sequence[Kernel], *, as_toml: bool) -> str:
    top = settings.in_common([kernel.table for kernel in kernels])
    of_top, own = merge.divided(
        merge.marks(of_project, of_project), [(merge.shared_key(k.table), k.marks) for k in kernels]
    )
    tables = [
        without_empty({**settings.own_part(top, kernel.table), merge.KEY: marks})
        for kernel, marks in zip(kernels, own, strict=True)
    ]
    top = without_empty({"schema": "kbuild/1", **top, **of_project, **of_top})
    if not as_toml:
        return json.dumps({**top, "kernels": tables}, indent=2, ensure_ascii=False) + "\n"
    note = "# Digests of what the build said. `kbuild init --update` tells hand edits by them.\n"
    start = "".join((note if key == merge.KEY else "") + toml.assignment(key, value) for key, value in top.items())
    return "\n".join([start, *(spelled_kernel(one, k.reasons) for one, k in zip(tables, kernels, strict=True))])


def _merged(compilations: Sequence[Compilation]) -> list[Compilation]:
    """A source that is compiled alike for several targets, or for several programs, is one kernel."""
    found: dict[Compilation, Compilation] = {}
    for one in compilations:
        first = found.setdefault(alike := one._replace(targets=(), gencode=(), linked_into=()), one)
        found[alike] = one._replace(
            targets=tuple(dict.fromkeys(first.targets + one.targets)),
            gencode=tuple(dict.fromkeys(first.gencode + one.gencode)),
            linked_into=tuple(sorted({*first.linked_into, *one.linked_into})),
        )
    return list(found.values())


def unused_name(source: str, taken: Collection[str]) -> str:
    stem = re.sub(r"\W", "_", os.path.splitext(os.path.basename(source))[0])
    names = (stem, *(f"{stem}_{number}" for number in range(2, len(taken) + 2)))
    return next(name for name in names if name not in taken)


class Drafter:
    def __init__(
        self, path: str, resolve: Resolver, generated: Generated, floors: Floors, warn: Callable[[str], object]
    ) -> None:
        """`path` is the manifest's."""
        self.floors = floors
        self._root = os.path.dirname(path)
        self._resolve = resolve
        self._generated = generated
        self._warn = warn
        self._scanner = Scanner()

    def near(self, path: str) -> str:
        """Relative, unless it has nothing in common with the project."""
        if not os.path.isabs(path):
            return path
        shown = files.relative(path, self._root)
        if os.path.isabs(shown) or os.path.dirname(common := os.path.commonpath([path, self._root])) == common:
            self._warn(f"{path} is of this machine; name it under [tool.kbuild.dependencies], and list that in depends")
            return files.portable(path)
        return files.portable(shown)

    def _included(self, one: Compilation) -> list[str]:
        """The known dependencies whose headers it includes, and whose folders it was not given."""
        closure = self._scanner.closure([one.source], one.searched_dirs)
        listed = tuple(filter(None, map(self._resolve, one.depends)))
        unseen = (name for name in closure.outside if not owner_of(name, listed))
        by_rank = known.PLAIN[::-1]
        names = {owner.name for name in unseen if (owner := owner_of(name, by_rank))} - {known.IMPLICIT}
        return sorted(names - {"python", "pybind11"} if "torch" in names else names)

    @staticmethod
    def _paths(one: Compilation, spell: Callable[[str], str]) -> Table:
        return {
            "sources": [spell(one.source)],
            "include_dirs": list(map(spell, one.include_dirs)),
            "flags": [*one.flags, *(f"{flag}={spell(path)}" for flag, path in one.path_flags)],
        }

    def kernels(self, compilations: Sequence[Compilation], *, is_built: bool, infer_depends: bool) -> list[Kernel]:
        """Drafts the kernels, without bounds. `is_built` says that their settings are a build's, and not the user's."""
        found: list[Kernel] = []
        names: set[str] = set()
        for one in _merged(compilations):
            if not os.path.exists((readable := self._generated.readable(one)).source):
                self._warn(f"left out {files.shown(one.source)}, which the build has yet to generate, or which is gone")
                continue
            paths, is_implied = self._paths(one, self.near), all(map(gencode.is_implied, one.gencode))
            table = {
                "name": unused_name(one.source, names),
                "sources": paths["sources"],
                "host": one.by_host,
                "depends": [*one.depends, *(self._included(one) if infer_depends else ())],
                "include_dirs": paths["include_dirs"],
                "flags": paths["flags"],
                "targets": list(one.targets),
                "gencode": [] if is_implied else list(map(list, one.gencode)),
                "linked_into": list(one.linked_into),
            }
            names.add(str(table["name"]))
            found.append(Kernel(table, self._paths(readable, str), merge.marks_of_kernel(table) if is_built else ()))
        return found

    def of_project(self, build: Build) -> Table:
        made = generated_paths(build.compilations, self._generated)
        return {"generated": list(map(self.near, made)), "links": dict(build.links)}

    def with_bounds(self, kernels: Sequence[Kernel], flags_if: Sequence[Any] = ()) -> list[Kernel]:
        """Adds the bounds, and drops each target that builds nowhere and each kernel that is then left with none."""
        all_bounds = self.floors.of([{**kernel.table, **kernel.readable} for kernel in kernels], flags_if)
        return [
            kernel._replace(
                table={**kernel.table, "targets": list(bounds.floors), **bounds.keys()}, reasons=bounds.reasons
            )
            for kernel, bounds in zip(kernels, all_bounds, strict=True)
            if bounds.floors
        ]
