"""Finds what `init` writes a manifest for: by running a build, from a list of its commands, or from sources."""

from __future__ import annotations

import contextlib
import os
import shlex
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from kbuild.errors import KbuildError, SelectionError
from kbuild.init import build, compile_commands, loose
from kbuild.init.build import Build, GeneratedFiles
from kbuild.init.compilation import Compilation
from kbuild.project.manifest.search import is_excluded
from kbuild.project.sources.includes import Scanner
from kbuild.project.sources.tree import sources_under
from kbuild.system import files, privacy

if TYPE_CHECKING:
    from kbuild.init.recording.run import Recording

_DEFAULT_COMMAND_LISTS = ("compile_commands.json", "build/compile_commands.json")
_TORCH_WITHOUT_CUDA = "CUDA_HOME environment variable is not set"
_NAMES_SHOWN = 3


class Request(NamedTuple):
    """Holds the arguments of `kbuild init` that say what to gather."""

    command: Sequence[str]  # the build to record, if any
    paths: Sequence[str]  # sources, folders and compile_commands.json files
    arches: tuple[str, ...]
    extra_settings: Compilation  # from the command line, for every source
    real: bool = False
    unconfined: bool = False


class GatherResult(NamedTuple):
    """Holds the compilations that were found, and the way to the files that the build generated."""

    build: Build
    generated: GeneratedFiles
    is_built: bool  # the settings come from a build, and not from the user alone


def _nothing_compiled_error(request: Request, recording: Recording) -> KbuildError:
    hint = ""
    if _TORCH_WITHOUT_CUDA in recording.output:
        hint = "\nA torch without CUDA cannot describe a CUDA extension; install one that has it. No GPU is needed."
    elif request.real:
        hint = "--real hears only what is compiled, so clean the build first."
    elif recording.mirror_dir == recording.apparent_root:
        hint = "\nIt ran in a copy of the project, which has no configured CMake or Ninja folder. Configure in COMMAND."
    return KbuildError(
        f"`{shlex.join(request.command)}` compiled nothing with nvcc, and ended with status {recording.status}:\n"
        f"{recording.output}{hint}"
    )


def _uses_nvcc(project_build: Build) -> bool:
    return any(not compilation.by_host for compilation in project_build.compilations)


class Gatherer:
    """Collects the compilations that a request asks for."""

    def __init__(self, request: Request, project: str, exclude: Sequence[str], warn: Callable[[str], object]) -> None:
        self._request = request
        self._project = project
        self._exclude = exclude
        self._warn = warn

    def _input_paths(self) -> Sequence[str]:
        """Returns the paths to read. Given no path and no command, takes a compile_commands.json, or this folder."""
        if self._request.paths or self._request.command:
            return self._request.paths
        return [next(filter(os.path.isfile, _DEFAULT_COMMAND_LISTS), ".")]

    def _from_recording(self, recording: Recording, generated: GeneratedFiles) -> Build:
        recorded_build = build.from_calls(
            recording.calls, generated, recording.apparent_root, self._exclude, self._warn
        )
        if not _uses_nvcc(recorded_build):
            raise _nothing_compiled_error(self._request, recording)
        if recording.status:
            output = f" It said:\n{recording.output}" if recording.output else ""
            self._warn(f"the build ended with status {recording.status}, so it may have more sources.{output}")
        for name in recording.empty_programs_run:
            self._warn(f"the build ran {name}, which a stand-in had made; if that generates sources, use --real")
        compilations = [
            compilation._replace(targets=compilation.targets or self._request.arches)
            for compilation in recorded_build.compilations
        ]
        is_partial = bool(recording.status) or self._request.real
        return recorded_build._replace(compilations=compilations, is_partial=is_partial)

    def _from_command_lists(self, paths: Sequence[str]) -> Build:
        """Reads compile_commands.json files. The targets on the command line replace those in the files."""
        calls = [call for path in paths for call in compile_commands.read(os.path.abspath(path), os.environ)]
        listed_build = build.from_calls(calls, GeneratedFiles(self._project), self._project, self._exclude, self._warn)
        if paths and not _uses_nvcc(listed_build):
            raise SelectionError(
                f"no nvcc command is in {', '.join(paths)}. CMake lists none for find_package(CUDA); "
                "record the build instead: kbuild init -- cmake --build BUILD_FOLDER"
            )
        if not self._request.arches:
            return listed_build
        compilations = [
            compilation._replace(targets=self._request.arches, gencode=()) for compilation in listed_build.compilations
        ]
        return listed_build._replace(compilations=compilations)

    def _warn_of_unbuilt_sources(self, compilations: Sequence[Compilation]) -> None:
        """Names the `.cu` files that the build neither compiles nor includes."""
        scanner = Scanner()
        used_paths: set[str] = set()
        for compilation in compilations:
            used_paths.update(scanner.closure([compilation.source], compilation.searched_dirs).files)
        used_paths = set(map(os.path.realpath, used_paths))
        sources = (path for path in sources_under(os.getcwd(), (".cu",)) if not is_excluded(path, self._exclude))
        unbuilt = [files.display_path(path) for path in sources if os.path.realpath(path) not in used_paths]
        if unbuilt:
            more = f" and {len(unbuilt) - _NAMES_SHOWN:,} more" if len(unbuilt) > _NAMES_SHOWN else ""
            self._warn(f"left out {', '.join(unbuilt[:_NAMES_SHOWN])}{more}, which the build does not compile")

    def _with_extra_settings(self, compilation: Compilation) -> Compilation:
        """Adds the settings from the command line. Of its flags, host code gets only the macros."""
        extra = self._request.extra_settings
        flags = extra.flags
        if compilation.by_host:
            flags = tuple(flag for flag in flags if flag.startswith(("-D", "-U")))
        return compilation._replace(
            flags=compilation.flags + flags,
            include_dirs=compilation.include_dirs + extra.include_dirs,
            depends=tuple(dict.fromkeys(compilation.depends + extra.depends)),
        )

    def _complete(self, compilations: Sequence[Compilation], default_targets: tuple[str, ...]) -> list[Compilation]:
        """Gives targets to the compilations that have none, and adds the settings from the command line."""
        device_targets: list[str] = []
        for compilation in compilations:
            if compilation.by_host:
                continue
            if not compilation.targets and not default_targets:
                source = files.display_path(compilation.source)
                raise SelectionError(f"nothing says which targets {source} is for; pass --arch, as in --arch sm_90a")
            device_targets += compilation.targets or default_targets
        host_targets = build.host_targets(device_targets)
        completed = []
        for compilation in compilations:
            targets = host_targets if compilation.by_host else (compilation.targets or default_targets)
            completed.append(self._with_extra_settings(compilation)._replace(targets=targets))
        return completed

    @contextlib.contextmanager
    def gather(self, default_targets: tuple[str, ...]) -> Iterator[GatherResult]:
        """Gathers the compilations. The files that the build generated can be read until the block ends.

        `default_targets` are for the sources that have no others.
        """
        request = self._request
        generated = GeneratedFiles(self._project)
        paths = self._input_paths()
        command_lists = [path for path in paths if path.lower().endswith(".json")]
        with contextlib.ExitStack() as stack:
            project_build = self._from_command_lists(command_lists)
            if request.command:
                from kbuild.init.recording import run  # it needs Linux, and the other ways work on any system

                recording = stack.enter_context(
                    run.record(
                        request.command, self._project, request.arches, real=request.real, unconfined=request.unconfined
                    )
                )
                generated = generated._replace(mirror_dir=recording.mirror_dir)
                stack.enter_context(privacy.trusting(recording.mirror_dir))
                recorded_build = self._from_recording(recording, generated)
                project_build = recorded_build._replace(
                    compilations=recorded_build.compilations + project_build.compilations
                )
            sources = loose.sources_in([path for path in paths if path not in command_lists])
            loose_compilations = [
                Compilation(path, request.arches) for path in sources if not is_excluded(path, self._exclude)
            ]
            compilations = self._complete([*project_build.compilations, *loose_compilations], default_targets)
            is_built = bool(request.command or command_lists)
            if is_built:
                self._warn_of_unbuilt_sources(compilations)
            yield GatherResult(project_build._replace(compilations=compilations), generated, is_built)
