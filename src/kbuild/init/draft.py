"""Drafts the kernels of a `kbuild/1` manifest from compilations, and writes the text of a new manifest."""

from __future__ import annotations

import json
import os
import re
import shlex
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from kbuild.cuda import gencode
from kbuild.init import merge, settings
from kbuild.init.build import Build, GeneratedFiles, cmake_source_dir, generated_paths
from kbuild.init.compilation import Compilation
from kbuild.init.floors import BoundsCalculator
from kbuild.init.settings import Table
from kbuild.project.dependencies import known
from kbuild.project.dependencies.dependency import owner_of
from kbuild.project.dependencies.known import Resolver
from kbuild.project.manifest import build_folder, toml
from kbuild.project.sources.includes import Scanner
from kbuild.system import files

_MOST_KERNEL_TABLES = 4  # more kernels than this get one line each
_MOST_REASONS = 3  # for a bound at the top; `explain` lists them all


class DraftKernel(NamedTuple):
    """Holds a drafted kernel of a manifest."""

    table: Table  # all its settings, with those that the top level will hold for it
    readable_paths: Mapping[str, Any] = {}  # the keys to replace in order to read files that only the recording has
    marks: Sequence[str] = ()  # digests of the build's settings; see `merge`
    reasons: Sequence[str] = ()  # for its bounds


def comments_on_bounds(reasons: Iterable[str]) -> dict[str, list[str]]:
    """Returns the distinct reasons, under the key that each one explains."""
    comments: dict[str, list[str]] = {}
    for reason in dict.fromkeys(reasons):
        comments.setdefault("max_cuda" if ": max_cuda is " in reason else "min_cuda", []).append(reason)
    return comments


def without_empty(table: Mapping[str, Any]) -> Table:
    return {key: value for key, value in table.items() if value}


def _toml_text(top: Table, tables: Sequence[Table], kernels: Sequence[DraftKernel]) -> str:
    """Formats a manifest. Each reason stands once, above the first bound that it explains."""
    comments = []
    inherited_reasons = []
    given_reasons: set[str] = set()
    for table, kernel in zip(tables, kernels, strict=True):
        by_key = comments_on_bounds(reason for reason in kernel.reasons if reason not in given_reasons)
        comments.append(by_key)
        given_reasons.update(kernel.reasons)
        inherited_reasons += [reason for key in by_key if key not in table for reason in by_key[key]]
    top_comments = {key: reasons[:_MOST_REASONS] for key, reasons in comments_on_bounds(inherited_reasons).items()}
    top_comments[merge.KEY] = ["Digests of what the build said. `kbuild init --update` tells hand edits by them."]
    text = toml.table(top, top_comments)
    if len(tables) <= _MOST_KERNEL_TABLES:
        return text + "".join(f"\n[[kernels]]\n{toml.table(*kernel)}" for kernel in zip(tables, comments, strict=True))
    items = "".join(f"{toml.list_item(*kernel)},\n" for kernel in zip(tables, comments, strict=True))
    return f"{text}kernels = [\n{items}]\n"


def manifest_text(project_settings: Table, kernels: Sequence[DraftKernel], *, as_toml: bool) -> str:
    """Returns the text of a new manifest, in TOML or JSON. The settings that the kernels share go to the top level."""
    effective = [kernel.table for kernel in kernels]
    common = settings.defaults(effective) | settings.in_common(effective)
    top_marks, kernel_marks = merge.divide_marks(
        merge.marks(project_settings, keys=[key for key in settings.PROJECT_KEYS if key in project_settings]),
        [(merge.shared_key(kernel.table), kernel.marks) for kernel in kernels],
    )
    tables = [
        settings.own_table(common, {**table, merge.KEY: marks})
        for table, marks in zip(effective, kernel_marks, strict=True)
    ]
    top = without_empty({"schema": "kbuild/1", **common, **project_settings, **top_marks})
    if as_toml:
        return _toml_text(top, tables, kernels)
    return json.dumps({**top, "kernels": tables}, indent=2, ensure_ascii=False) + "\n"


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
        declared_build_folder: str | None = None,
    ) -> None:
        """`path` is that of the manifest. If that has a build folder already, the user's own is spelled like it."""
        self.floors = floors
        self._root = os.path.dirname(path)
        self._resolve = resolve
        self._declared_build_folder = declared_build_folder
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
        chosen_folder = build_folder.chosen(self._root)
        if (
            chosen_folder
            and self._declared_build_folder
            and files.is_within(path, files.joined(self._root, chosen_folder))
        ):
            return build_folder.renamed(files.portable(relative), chosen_folder, self._declared_build_folder)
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

    def _generating_command(self, path: str, command: Sequence[str]) -> str:
        """Returns the command that makes a generated path, without the recorded one's settings and absolute paths."""
        if source_dir := cmake_source_dir(path, self._generated):
            source = self.manifest_path(source_dir)
            return shlex.join(["cmake", *(["-S", source] if source != "." else []), "-B", self.manifest_path(path)])
        arguments = [word for word in command[1:] if "=" not in word and not os.path.isabs(word)]
        return shlex.join([os.path.basename(command[0]), *arguments]) if command else ""

    def project_settings(self, build: Build, command: Sequence[str]) -> Table:
        """Returns the settings of the project as a whole. `command` is the recorded build, if there is one."""
        paths = generated_paths(build.compilations, self._generated)
        return {
            "generated": list(map(self.manifest_path, paths)),
            "generated_by": self._generating_command(paths[0], command) if paths else "",
            "links": dict(build.links),
        }

    def with_bounds(self, kernels: Sequence[DraftKernel], flags_if: Sequence[Any] = ()) -> list[DraftKernel]:
        """Adds the bounds, and drops each target that builds nowhere and each kernel that is then left with none."""
        all_bounds = self.floors.compute([{**kernel.table, **kernel.readable_paths} for kernel in kernels], flags_if)
        bounded_kernels = []
        for kernel, bounds in zip(kernels, all_bounds, strict=True):
            if bounds.floors:
                table = {**kernel.table, "targets": list(bounds.floors), **bounds.as_table()}
                bounded_kernels.append(kernel._replace(table=table, reasons=bounds.reasons))
        return bounded_kernels
