"""What a project's build amounts to for a manifest: its CUDA sources, how they are linked, and what it generates."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from kbuild.cuda import catalog, headers, releases, targets
from kbuild.init import git
from kbuild.init.call import Call
from kbuild.init.compilation import Compilation, Translator
from kbuild.init.links import Links
from kbuild.project.dependencies import known
from kbuild.project.manifest.search import excluded
from kbuild.project.sources.includes import Scanner
from kbuild.system import files


class Generated(NamedTuple):
    """Finds the files that a recorded build made, and that the project does not have."""

    project: str
    made_in: str | None = None

    def mirrored(self, path: str) -> str | None:
        if not self.made_in or not files.is_within(path, self.project):
            return None
        copy = self.made_in + path[len(self.project) :]
        return copy if os.path.isdir(copy) or os.path.isfile(copy) else None

    def readable(self, one: Compilation) -> Compilation:
        """The compilation with paths at which all its files can be read now."""
        if not self.made_in:
            return one

        def found(path: str) -> str:
            return path if os.path.exists(path) else self.mirrored(path) or path

        source, beside = found(one.source), os.path.dirname(one.source)
        folders = [folder for real in one.searched_dirs for folder in (real, self.mirrored(real)) if folder]
        return one._replace(
            source=source,
            include_dirs=(*folders, *filter(None, [self.mirrored(beside) if source == one.source else beside])),
            path_flags=tuple((flag, found(path)) for flag, path in one.path_flags),
        )


class Build(NamedTuple):
    compilations: list[Compilation]
    links: Mapping[str, list[str]] = {}
    is_partial: bool = False  # it may have more sources than were seen


def _uses_cuda(one: Compilation, scanner: Scanner) -> bool:
    forced = [path for flag, path in one.path_flags if flag == "-include"]
    names = [*scanner.closure([one.source, *forced], one.searched_dirs).outside, *forced]
    bringing = {header for dependency in known.PLAIN for header, _ in dependency.brings}
    return any(name in bringing or (not headers.is_system(name) and catalog.shipped(name)) for name in names)


def of_calls(
    calls: Iterable[Call], generated: Generated, seen_at: str, exclude: Sequence[str], warn: Callable[[str], object]
) -> Build:
    """`seen_at` is where the build saw the project."""
    translator, scanner = Translator(generated.project, seen_at, warn), Scanner()
    links, without_cuda = Links(translator, generated.project), set()
    found: list[Compilation | None] = []
    for call in calls:
        compiled = []
        for name, one in translator.compilations(call):
            is_host_code = one.by_host or call.line.is_host_code(name)
            is_plain = is_host_code and not _uses_cuda(generated.readable(one), scanner)
            without_cuda |= {one.source} if is_plain else set()
            compiled.append((name, len(found)))
            found.append(None if is_plain or excluded(one.source, exclude) else one)
        links.add(call, compiled)
    if without_cuda and any(found):
        warn(f"left out the host sources that include no header of CUDA's: {len(without_cuda):,}")
    compilations, linked = links.applied(found)
    return Build(sorted(compilations), linked)


def host_targets(arches: Iterable[str]) -> tuple[str, ...]:
    """Host code is the same for every target, so it gets the fewest that span the releases of them all."""
    chosen, covered, left = [], releases.NONE, sorted(set(arches))
    while left and targets.available(best := max(left, key=lambda a: len(targets.available(a) - covered))) - covered:
        chosen.append(best)
        covered |= targets.available(best)
    return tuple(chosen)


def _from_the_top(path: str, project: str) -> Iterator[str]:
    """Each folder on the way down to the path, and the path, as git names them."""
    *folders, last = files.portable(files.relative(path, project)).split("/")
    yield from ("".join(f"{name}/" for name in folders[:depth]) for depth in range(1, len(folders) + 1))
    yield "/".join([*folders, last]) + ("" if os.path.splitext(last)[1] else "/")


def generated_paths(compilations: Iterable[Compilation], generated: Generated) -> list[str]:
    """The outermost files and folders that hold the build's inputs, and that a fresh clone would lack."""
    project = generated.project
    inputs = {p for one in compilations for p in (one.source, *one.include_dirs, *(p for _, p in one.path_flags))}
    ways = [list(_from_the_top(path, project)) for path in inputs if path != project and files.is_within(path, project)]
    steps = {step for way in ways for step in way}
    ignored, tracked = git.ignored(project, steps), git.tracked(project)

    def is_made(step: str) -> bool:
        path = os.path.normpath(os.path.join(project, step))
        is_configured = os.path.isfile(os.path.join(path, "CMakeCache.txt"))
        is_new = not os.path.lexists(path) and generated.mirrored(path) is not None
        is_in_git = step in tracked or any(name.startswith(step) for name in tracked if step.endswith("/"))
        return (step in ignored or is_configured or is_new) and not is_in_git

    made = set(filter(is_made, steps))
    outermost = {next((step for step in way if step in made), "") for way in ways} - {""}
    return sorted(os.path.normpath(os.path.join(project, step)) for step in outermost)
