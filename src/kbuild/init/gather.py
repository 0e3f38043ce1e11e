"""Finds what `init` writes a manifest for: by running a build, from a list of its commands, or from sources."""

from __future__ import annotations

import contextlib
import os
import shlex
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from kbuild.errors import KbuildError, SelectionError
from kbuild.init import build, compile_commands, loose
from kbuild.init.build import Build, Generated
from kbuild.init.compilation import Compilation
from kbuild.project.manifest.search import excluded
from kbuild.project.sources.includes import Scanner
from kbuild.project.sources.tree import sources_under
from kbuild.system import files, privacy

if TYPE_CHECKING:
    from kbuild.init.recording.run import Recording

_USUAL_PLACES = ("compile_commands.json", "build/compile_commands.json")
_TORCH_WITHOUT_CUDA = "CUDA_HOME environment variable is not set"
_NAMES_SHOWN = 3


class Request(NamedTuple):
    command: Sequence[str]
    paths: Sequence[str]  # sources, folders and lists of commands
    arches: tuple[str, ...]
    added: Compilation  # the settings from the command line, for every source
    real: bool = False
    unconfined: bool = False


class Gathered(NamedTuple):
    build: Build
    generated: Generated
    is_built: bool  # the settings are a build's, and not the user's alone


def _with_nothing_compiled(request: Request, recording: Recording) -> KbuildError:
    hint = ""
    if _TORCH_WITHOUT_CUDA in recording.said:
        hint = "\nA torch without CUDA cannot describe a CUDA extension; install one that has it. No GPU is needed."
    elif request.real:
        hint = "--real hears only what is compiled, so clean the build first."
    elif recording.made_in == recording.seen_at:
        hint = "\nIt ran in a copy of the project, which has no configured CMake or Ninja folder. Configure in COMMAND."
    command, said = shlex.join(request.command), recording.said + hint
    return KbuildError(f"`{command}` compiled nothing with nvcc, and ended with status {recording.status}:\n{said}")


class Gatherer:
    def __init__(self, request: Request, project: str, exclude: Sequence[str], warn: Callable[[str], object]) -> None:
        self._request = request
        self._project = project
        self._exclude = exclude
        self._warn = warn

    def _of_recording(self, recording: Recording, generated: Generated) -> Build:
        found = build.of_calls(recording.calls, generated, recording.seen_at, self._exclude, self._warn)
        if all(one.by_host for one in found.compilations):
            raise _with_nothing_compiled(self._request, recording)
        if recording.status:
            said = f" It said:\n{recording.said}" if recording.said else ""
            self._warn(f"the build ended with status {recording.status}, so it may have more sources.{said}")
        for name in recording.empty_programs_run:
            self._warn(f"the build ran {name}, which a stand-in had made; if that generates sources, use --real")
        compilations = [one._replace(targets=one.targets or self._request.arches) for one in found.compilations]
        return found._replace(compilations=compilations, is_partial=bool(recording.status) or self._request.real)

    def _of_lists(self, paths: Sequence[str]) -> Build:
        calls = [one for path in paths for one in compile_commands.read(os.path.abspath(path), os.environ)]
        found = build.of_calls(calls, Generated(self._project), self._project, self._exclude, self._warn)
        if paths and all(one.by_host for one in found.compilations):
            raise SelectionError(
                f"no nvcc command is in {', '.join(paths)}. CMake lists none for find_package(CUDA); "
                "record the build instead: kbuild init -- cmake --build BUILD_FOLDER"
            )
        if arches := self._request.arches:
            return found._replace(compilations=[one._replace(targets=arches, gencode=()) for one in found.compilations])
        return found

    def _name_the_unbuilt(self, found: Sequence[Compilation]) -> None:
        scanner = Scanner()
        used = {path for one in found for path in scanner.closure([one.source], one.searched_dirs).files}
        used = set(map(os.path.realpath, used))
        others = (path for path in sources_under(os.getcwd(), (".cu",)) if not excluded(path, self._exclude))
        if unbuilt := [files.shown(path) for path in others if os.path.realpath(path) not in used]:
            more = f" and {len(unbuilt) - _NAMES_SHOWN:,} more" if len(unbuilt) > _NAMES_SHOWN else ""
            self._warn(f"left out {', '.join(unbuilt[:_NAMES_SHOWN])}{more}, which the build does not compile")

    def _completed(self, found: Sequence[Compilation], usual: tuple[str, ...]) -> list[Compilation]:
        """With targets for those that have none, and with the settings from the command line."""
        added = self._request.added
        if lacking := next((one for one in found if not (one.targets or usual or one.by_host)), None):
            raise SelectionError(
                f"nothing says which targets {files.shown(lacking.source)} is for; pass --arch, as in --arch sm_90a"
            )
        of_host = build.host_targets(arch for one in found if not one.by_host for arch in one.targets or usual)
        return [
            one._replace(
                targets=of_host if one.by_host else one.targets or usual,
                flags=one.flags + tuple(f for f in added.flags if not one.by_host or f.startswith(("-D", "-U"))),
                include_dirs=one.include_dirs + added.include_dirs,
                depends=tuple(dict.fromkeys(one.depends + added.depends)),
            )
            for one in found
        ]

    @contextlib.contextmanager
    def gathered(self, usual: tuple[str, ...]) -> Iterator[Gathered]:
        """`usual` are the targets for sources that have no others. Generated files can be read within the block."""
        request, generated = self._request, Generated(self._project)
        paths = request.paths or (() if request.command else tuple(filter(os.path.isfile, _USUAL_PLACES))[:1] or ".")
        lists = [path for path in paths if path.lower().endswith(".json")]
        with contextlib.ExitStack() as stack:
            found = self._of_lists(lists)
            if request.command:
                from kbuild.init.recording import run  # the other ways work on any system

                options = {"real": request.real, "unconfined": request.unconfined}
                recording = stack.enter_context(run.record(request.command, self._project, request.arches, **options))
                generated = generated._replace(made_in=recording.made_in)
                stack.enter_context(privacy.trusting(recording.made_in))
                recorded = self._of_recording(recording, generated)
                found = recorded._replace(compilations=recorded.compilations + found.compilations)
            sources = loose.sources_in([path for path in paths if path not in lists])
            named = [Compilation(path, request.arches) for path in sources if not excluded(path, self._exclude)]
            compilations = self._completed([*found.compilations, *named], usual)
            if is_built := bool(request.command or lists):
                self._name_the_unbuilt(compilations)
            yield Gathered(found._replace(compilations=compilations), generated, is_built)
