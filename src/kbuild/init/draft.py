"""Drafts the kernels of a `kbuild/1` manifest from compilations, and writes the text of a new manifest."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

from kbuild.cuda import gencode
from kbuild.init import merge, settings
from kbuild.init.build import Build, GeneratedFiles, generated_paths
from kbuild.init.compilation import Compilation
from kbuild.init.floors import BoundsCalculator
from kbuild.init.settings import Table
from kbuild.project.dependencies import known
from kbuild.project.dependencies.dependency import owner_of
from kbuild.project.dependencies.known import Resolver
from kbuild.project.manifest import toml
from kbuild.project.sources.includes import Scanner
from kbuild.system import files


class DraftKernel(NamedTuple):
    """Holds a drafted kernel of a manifest."""

    table: Table  # all its settings, with those that the top level will hold for it
    readable_paths: Mapping[str, Any] = {}  # the keys to replace in order to read files that only the recording has
    marks: Sequence[str] = ()  # digests of the build's settings; see `merge`
    reasons: Sequence[str] = ()  # for its bounds


def kernel_toml(table: Mapping[str, Any], reasons: Sequence[str]) -> str:
    """Returns a kernel's TOML, with the reasons for its bounds as comments above `min_cuda`."""
    lines = ["[[kernels]]\n"]
    for key, value in table.items():
        if key == "min_cuda":
            lines += (f"# {' '.join(reason.split())}\n" for reason in reasons)
        lines.append(toml.assignment(key, value))
    return "".join(lines)


def without_empty(table: Mapping[str, Any]) -> Table:
    return {key: value for key, value in table.items() if value}


def manifest_text(project_settings: Table, kernels: Sequence[DraftKernel], *, as_toml: bool) -> str:
    """Returns the text of a new manifest, in TOML or JSON. The settings that all kernels share go to the top level."""
    common = settings.in_common([kernel.table for kernel in kernels])
    top_marks, kernel_marks = merge.divide_marks(
        merge.marks(project_settings, keys=project_settings),
        [(merge.shared_key(kernel.table), kernel.marks) for kernel in kernels],
    )
    tables = [
        without_empty({**settings.without_inherited(common, kernel.table), merge.KEY: marks})
        for kernel, marks in zip(kernels, kernel_marks, strict=True)
    ]
    top = without_empty({"schema": "kbuild/1", **common, **project_settings, **top_marks})
    if not as_toml:
        return json.dumps({**top, "kernels": tables}, indent=2, ensure_ascii=False) + "\n"
    top_lines = []
    for key, value in top.items():
        if key == merge.KEY:
            top_lines.append("# Digests of what the build said. `kbuild init --update` tells hand edits by them.\n")
        top_lines.append(toml.assignment(key, value))
    sections = [kernel_toml(table, kernel.reasons) for table, kernel in zip(tables, kernels, strict=True)]
    return "\n".join(["".join(top_lines), *sections])


def _combine_alike(compilations: Sequence[Compilation]) -> list[Compilation]:
    """Combines the compilations that differ only in their targets or their links, since they make one kernel."""
    combined: dict[Compilation, Compilation] = {}
    for compilation in compilations:
        key = compilation._replace(targets=(), gencode=(), linked_into=())
        earlier = combined.get(key, compilation)
        combined[key] = compilation._replace(
            targets=tuple(dict.fromkeys(earlier.targets + compilation.targets)),
            gencode=tuple(dict.fromkeys(earlier.gencode + compilation.gencode)),
            linked_into=tuple(sorted({*earlier.linked_into, *compilation.linked_into})),
        )
    return list(combined.values())


def unused_name(source: str, taken: Collection[str]) -> str:
    """Returns a name for a source's kernel: the file's stem, with a number if that is taken."""
    stem = re.sub(r"\W", "_", os.path.splitext(os.path.basename(source))[0])
    name = stem
    number = 1
    while name in taken:
        number += 1
        name = f"{stem}_{number}"
    return name


def _path_settings(compilation: Compilation, spell: Callable[[str], str]) -> Table:
    """Returns the kernel's keys that hold paths, with each path as `spell` gives it."""
    return {
        "sources": [spell(compilation.source)],
        "include_dirs": list(map(spell, compilation.include_dirs)),
        "flags": [*compilation.flags, *(f"{flag}={spell(path)}" for flag, path in compilation.path_flags)],
    }


class Drafter:
    """Turns compilations into the kernels and the project-wide settings of one manifest."""

    def __init__(
        self,
        path: str,
        resolve: Resolver,
        generated: GeneratedFiles,
        floors: BoundsCalculator,
        warn: Callable[[str], object],
    ) -> None:
        """`path` is that of the manifest."""
        self.floors = floors
        self._root = os.path.dirname(path)
        self._resolve = resolve
        self._generated = generated
        self._warn = warn
        self._scanner = Scanner()

    def _shares_only_the_root_folder(self, path: str) -> bool:
        common = os.path.commonpath([path, self._root])
        return os.path.dirname(common) == common

    def manifest_path(self, path: str) -> str:
        """Spells a path relative to the manifest. One with nothing in common with it stays absolute, with a warning."""
        if not os.path.isabs(path):
            return path
        relative = files.relative(path, self._root)
        if os.path.isabs(relative) or self._shares_only_the_root_folder(path):
            self._warn(f"{path} is of this machine; name it under [tool.kbuild.dependencies], and list that in depends")
            return files.portable(path)
        return files.portable(relative)

    def _inferred_dependencies(self, compilation: Compilation) -> list[str]:
        """Returns the known dependencies whose headers the source includes, and whose folders it was not given."""
        closure = self._scanner.closure([compilation.source], compilation.searched_dirs)
        declared = tuple(filter(None, map(self._resolve, compilation.depends)))
        candidates = known.DESCRIPTIONS[::-1]
        names = set()
        for header in closure.outside:
            if owner_of(header, declared):
                continue
            if owner := owner_of(header, candidates):
                names.add(owner.name)
        names.discard(known.IMPLICIT)
        if "torch" in names:
            names -= {"python", "pybind11"}
        return sorted(names)

    def _table(self, compilation: Compilation, name: str, *, infer_depends: bool) -> Table:
        paths = _path_settings(compilation, self.manifest_path)
        is_gencode_implied = all(map(gencode.is_implied, compilation.gencode))
        depends = list(compilation.depends)
        if infer_depends:
            depends += self._inferred_dependencies(compilation)
        return {
            "name": name,
            "sources": paths["sources"],
            "host": compilation.by_host,
            "depends": depends,
            "include_dirs": paths["include_dirs"],
            "flags": paths["flags"],
            "targets": list(compilation.targets),
            "gencode": [] if is_gencode_implied else list(map(list, compilation.gencode)),
            "linked_into": list(compilation.linked_into),
        }

    def kernels(self, compilations: Sequence[Compilation], *, is_built: bool, infer_depends: bool) -> list[DraftKernel]:
        """Drafts the kernels, without bounds. `is_built` says that their settings come from a build, not the user."""
        kernels: list[DraftKernel] = []
        names: set[str] = set()
        for compilation in _combine_alike(compilations):
            readable_compilation = self._generated.with_readable_paths(compilation)
            if not os.path.exists(readable_compilation.source):
                source = files.display_path(compilation.source)
                self._warn(f"left out {source}, which the build has yet to generate, or which is gone")
                continue
            name = unused_name(compilation.source, names)
            names.add(name)
            table = self._table(compilation, name, infer_depends=infer_depends)
            marks = merge.marks_of_kernel(table) if is_built else ()
            kernels.append(DraftKernel(table, _path_settings(readable_compilation, str), marks))
        return kernels

    def project_settings(self, build: Build) -> Table:
        """Returns the settings of the project as a whole: its generated paths and its links."""
        paths = generated_paths(build.compilations, self._generated)
        return {"generated": list(map(self.manifest_path, paths)), "links": dict(build.links)}

    def with_bounds(self, kernels: Sequence[DraftKernel], flags_if: Sequence[Any] = ()) -> list[DraftKernel]:
        """Adds the bounds, and drops each target that builds nowhere and each kernel that is then left with none."""
        all_bounds = self.floors.compute([{**kernel.table, **kernel.readable_paths} for kernel in kernels], flags_if)
        bounded_kernels = []
        for kernel, bounds in zip(kernels, all_bounds, strict=True):
            if bounds.floors:
                table = {**kernel.table, "targets": list(bounds.floors), **bounds.as_table()}
                bounded_kernels.append(kernel._replace(table=table, reasons=bounds.reasons))
        return bounded_kernels
