"""Summarises a project's build for a manifest: its CUDA sources, how they are linked, and the files it generates."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import PurePath
from typing import NamedTuple

from kbuild.cuda import catalog, headers, releases, targets
from kbuild.init import git
from kbuild.init.call import Call
from kbuild.init.compilation import Compilation, Translator
from kbuild.init.links import LinkTracker
from kbuild.project.dependencies import known
from kbuild.project.manifest.search import is_excluded
from kbuild.project.sources.includes import Scanner
from kbuild.system import files


class GeneratedFiles(NamedTuple):
    """Finds the files that a recorded build generated, and that the project itself does not have."""

    project: str
    mirror_dir: str | None = None  # it has the project's layout, and holds the generated files

    def mirror_of(self, path: str) -> str | None:
        """Returns the mirror's counterpart of a path in the project, or None if it has none."""
        if not self.mirror_dir or not files.is_within(path, self.project):
            return None
        copy = self.mirror_dir + path[len(self.project) :]
        return copy if os.path.isdir(copy) or os.path.isfile(copy) else None

    def readable_path(self, path: str) -> str:
        if os.path.exists(path):
            return path
        return self.mirror_of(path) or path

    def with_readable_paths(self, compilation: Compilation) -> Compilation:
        """Returns the compilation with paths at which all its files, the generated ones too, can be read."""
        if not self.mirror_dir:
            return compilation
        source = self.readable_path(compilation.source)
        include_dirs: list[str | None] = []
        for folder in compilation.searched_dirs:
            include_dirs += (folder, self.mirror_of(folder))
        # The headers beside a source may lie in the project while it lies in the mirror, or the other way round.
        source_dir = os.path.dirname(compilation.source)
        include_dirs.append(self.mirror_of(source_dir) if source == compilation.source else source_dir)
        return compilation._replace(
            source=source,
            include_dirs=tuple(filter(None, include_dirs)),
            path_flags=tuple((flag, self.readable_path(path)) for flag, path in compilation.path_flags),
        )


class Build(NamedTuple):
    """Holds what a build compiles and links."""

    compilations: list[Compilation]
    links: Mapping[str, list[str]] = {}  # for each program or shared library, the other files that it links
    is_partial: bool = False  # the build may have more sources than were seen


def _uses_cuda(compilation: Compilation, scanner: Scanner) -> bool:
    """Tells whether the source includes a CUDA header, itself or through a known dependency."""
    forced_includes = [path for flag, path in compilation.path_flags if flag == "-include"]
    closure = scanner.closure([compilation.source, *forced_includes], compilation.searched_dirs)
    headers_bringing_cuda = {header for dependency in known.DESCRIPTIONS for header, _ in dependency.brings}
    for name in (*closure.outside, *forced_includes):
        if name in headers_bringing_cuda:
            return True
        if not headers.is_system(name) and catalog.shipped(name):
            return True
    return False


def from_calls(
    calls: Iterable[Call],
    generated: GeneratedFiles,
    apparent_root: str,
    exclude: Sequence[str],
    warn: Callable[[str], object],
) -> Build:
    """Returns the build that the calls make up. `apparent_root` is the path at which the build saw the project."""
    translator = Translator(generated.project, apparent_root, warn)
    scanner = Scanner()
    link_tracker = LinkTracker(translator, generated.project)
    sources_without_cuda = set()
    # None holds the place of one that is left out, since the link tracker refers to them by index.
    compilations: list[Compilation | None] = []
    for call in calls:
        indexed_sources = []
        for name, compilation in translator.compilations(call):
            indexed_sources.append((name, len(compilations)))
            is_host_code = compilation.by_host or call.line.is_host_code(name)
            if is_host_code and not _uses_cuda(generated.with_readable_paths(compilation), scanner):
                sources_without_cuda.add(compilation.source)
                compilations.append(None)
            elif is_excluded(compilation.source, exclude):
                compilations.append(None)
            else:
                compilations.append(compilation)
        link_tracker.add(call, indexed_sources)
    if sources_without_cuda and any(compilations):
        warn(f"left out the host sources that include no header of CUDA's: {len(sources_without_cuda):,}")
    linked_compilations, links = link_tracker.resolve(compilations)
    return Build(sorted(linked_compilations), links)


def host_targets(arches: Iterable[str]) -> tuple[str, ...]:
    """Returns the fewest of the targets that span the releases of them all. Host code is the same for every target."""
    candidates = sorted(set(arches))
    chosen = []
    covered = releases.NONE
    while candidates:
        gains = [len(targets.available(arch) - covered) for arch in candidates]
        if max(gains) == 0:
            break
        best = candidates[gains.index(max(gains))]
        chosen.append(best)
        covered |= targets.available(best)
    return tuple(chosen)


def _path_prefixes(path: str, project: str) -> Iterator[str]:
    """Yields each folder on the way down to the path, and then the path, as git spells them.

    A folder ends in a slash. A last name with no extension is taken for a folder.
    """
    *folders, last = files.portable(files.relative(path, project)).split("/")
    prefix = ""
    for name in folders:
        prefix += f"{name}/"
        yield prefix
    has_extension = bool(os.path.splitext(last)[1])
    yield f"{prefix}{last}" if has_extension else f"{prefix}{last}/"


def _is_tracked(name: str, tracked: set[str]) -> bool:
    """Tells whether git tracks the file, or any file in the folder."""
    if name in tracked:
        return True
    return name.endswith("/") and any(path.startswith(name) for path in tracked)


def cmake_source_dir(folder: str, generated: GeneratedFiles) -> str | None:
    """Returns the source folder that CMake configured this folder for, or None if it is no build folder of CMake's."""
    try:
        cache = files.read_file(generated.readable_path(os.path.join(folder, "CMakeCache.txt")))
    except OSError:
        return None
    match = re.search(r"^CMAKE_HOME_DIRECTORY:\w+=(.*\S)", os.fsdecode(cache), re.M)
    return match[1] if match and files.is_within(match[1], generated.project) else generated.project


def _cmake_build_dirs(paths: Iterable[str], generated: GeneratedFiles) -> list[str]:
    """Returns the outermost build folders of CMake's that hold any of the paths, unless they hold the project too."""
    folders = {str(folder) for path in paths for folder in (path, *PurePath(path).parents)}
    build_dirs: list[str] = []
    for folder in sorted(folders):
        is_covered = any(files.is_within(folder, earlier) for earlier in build_dirs)
        if not is_covered and not files.is_within(generated.project, folder) and cmake_source_dir(folder, generated):
            build_dirs.append(folder)
    return build_dirs


def generated_paths(compilations: Iterable[Compilation], generated: GeneratedFiles) -> list[str]:
    """Returns the outermost files and folders that hold the build's inputs, and that a fresh clone would lack.

    The build folder comes first.
    """
    project = generated.project
    inputs: set[str] = set()
    for compilation in compilations:
        inputs.add(compilation.source)
        inputs.update(compilation.include_dirs)
        inputs.update(path for _, path in compilation.path_flags)
    project_inputs = [path for path in inputs if path != project and files.is_within(path, project)]
    prefix_lists = [list(_path_prefixes(path, project)) for path in project_inputs]
    all_prefixes = {prefix for prefixes in prefix_lists for prefix in prefixes}
    ignored = git.ignored(project, all_prefixes)
    tracked = git.tracked(project)
    build_dirs = _cmake_build_dirs(inputs, generated)

    def is_generated(prefix: str) -> bool:
        if _is_tracked(prefix, tracked):
            return False
        path = os.path.normpath(os.path.join(project, prefix))
        is_only_in_mirror = not os.path.lexists(path) and generated.mirror_of(path) is not None
        return prefix in ignored or path in build_dirs or is_only_in_mirror

    generated_prefixes = set(filter(is_generated, all_prefixes))
    outermost = set()
    for prefixes in prefix_lists:
        for prefix in prefixes:
            if prefix in generated_prefixes:
                outermost.add(prefix)
                break
    folders_first = sorted(outermost, key=lambda prefix: (not prefix.endswith("/"), prefix))
    paths = (os.path.normpath(os.path.join(project, prefix)) for prefix in folders_first)
    return list(dict.fromkeys([*build_dirs, *paths]))
