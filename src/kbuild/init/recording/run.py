"""Runs a build in a process of its own: for real, or with stand-ins and as confined as the kernel allows."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import signal
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from multiprocessing.connection import Connection
from typing import NamedTuple

from kbuild.errors import KbuildError
from kbuild.init import git
from kbuild.init.call import Call
from kbuild.init.recording import environment, landlock, linux, overlay, tracing, workspace
from kbuild.init.recording.guard import Guard
from kbuild.init.recording.stand_in import Listener, StandIn
from kbuild.system import files
from kbuild.system import scratch as scratches

_LOG_LINES = 15
_SIGNAL_WHEN_PARENT_ENDS = 1


class Recording(NamedTuple):
    calls: list[Call]
    status: int
    empty_programs_run: list[str]  # a stand-in made them, so whatever they should have generated is missing
    seen_at: str = ""  # where the build saw the project
    made_in: str | None = None  # a folder that mirrors the project, and holds the files that the build generated
    said: str = ""  # the end of its output


class _CannotConfine(Exception):
    pass


def _report(work: Callable[[], Recording], to_parent: Connection) -> None:
    linux.call("prctl", _SIGNAL_WHEN_PARENT_ENDS, signal.SIGKILL)
    try:
        to_parent.send(work())
    except (KbuildError, OSError, _CannotConfine, KeyboardInterrupt) as error:
        to_parent.send(error)


def _in_a_child(work: Callable[[], Recording]) -> Recording:
    """Confinement cannot be undone, and kbuild has a manifest to write afterwards."""
    context = multiprocessing.get_context("fork")
    from_child, to_parent = context.Pipe(duplex=False)
    child = context.Process(target=_report, args=(work, to_parent))
    child.start()
    to_parent.close()
    try:
        result: Recording | BaseException = from_child.recv()
    except EOFError:
        raise KbuildError("the process that watched the build was killed; run it again") from None
    finally:
        child.kill()
        child.join()
    if isinstance(result, BaseException):
        raise result
    return result


@contextlib.contextmanager
def _confining(means: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise _CannotConfine(f"{means} ({error.strerror})") from None


class _Rehearsal:
    """A build with stand-ins. Each of its ways to run is for a child process."""

    def __init__(self, command: Sequence[str], project: str, variables: Mapping[str, str], scratch: str) -> None:
        self._command = command
        self._project = project
        self._scratch = scratch
        self._here = os.path.relpath(os.path.realpath(os.getcwd()), project)
        self._tracked = git.tracked(project)
        self._layers, self._open = (os.path.join(scratch, name) for name in ("layers", "open"))
        self._temporary, self._nvcc = (os.path.join(self._open, name) for name in ("tmp", "cuda/bin/nvcc"))
        self.log = os.path.join(self._open, "log")
        os.makedirs(self._layers)
        os.makedirs(self._temporary)
        keep_going = f"{os.environ.get('MAKEFLAGS', '')} -k".strip()
        self._variables = {**variables, **environment.of_toolkit(self._nvcc)}
        self._variables |= {"TMPDIR": self._temporary, "MAKEFLAGS": keep_going}

    def _run(self, root: str, writable: str, guard: Guard | None, **variables: str) -> Recording:
        def close_the_network() -> None:
            if guard:
                guard.is_network_open = False

        os.makedirs(here := os.path.normpath(os.path.join(root, self._here)), exist_ok=True)
        os.chdir(here)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(os.open(self.log, os.O_WRONLY | os.O_CREAT | os.O_APPEND), 1)
        os.dup2(1, 2)
        project = self._project
        words = [root + word[len(project) :] if files.is_within(word, project) else word for word in self._command]
        stand_in = StandIn(self._temporary, self._nvcc, writable, close_the_network)
        variables = {**self._variables, **variables, "PWD": here}
        status = tracing.follow(words, variables, stand_in.decide, guard, leave_nothing=True)
        if guard:
            guard.remove_shared_files()
        return Recording(stand_in.calls, status, stand_in.empty_programs_run, root, root)

    def in_an_overlay(self) -> Recording:
        with _confining("namespaces"):
            overlay.enter(self._project, self._layers, self._open)
            workspace.unbuild(self._project, self._tracked)
            guard = Guard(self._open, guards_files=False)
        return self._run(self._project, os.sep, guard)._replace(made_in=overlay.changes_in(self._layers))

    def _copied(self) -> str:
        copy = workspace.copy(self._project, tempfile.mkdtemp(dir=self._open), self._scratch)
        workspace.unbuild(copy, self._tracked)
        return copy

    def under_landlock(self) -> Recording:
        with _confining("Landlock"):
            landlock.require()
        copy = self._copied()
        with _confining("Landlock"):
            landlock.enter(self._open)
            guard = Guard(self._open, guards_files=True)
        return self._run(copy, self._open, guard, XDG_CACHE_HOME=os.path.join(self._open, "cache"))

    def unconfined(self) -> Recording:
        return self._run(self._copied(), self._open, None, XDG_CACHE_HOME=os.path.join(self._open, "cache"))

    def confined(self, *, or_else_unconfined: bool) -> Recording:
        refusals = []
        for way in (self.in_an_overlay, self.under_landlock):
            try:
                return _in_a_child(way)
            except _CannotConfine as refusal:
                refusals.append(str(refusal))
        if or_else_unconfined:
            return _in_a_child(self.unconfined)
        raise KbuildError(
            f"the build was not run: this machine can confine it with neither {' nor '.join(refusals)}, "
            "so it could install a stand-in's empty output over your files. Instead:\n"
            "  kbuild init --real -- COMMAND        runs your own build with the real compilers, and only listens\n"
            "  kbuild init compile_commands.json    reads the list that CMake, Meson or bear writes\n"
            "  kbuild init --unconfined -- COMMAND  takes that risk, on a machine that you can throw away"
        )


def _for_real(command: Sequence[str], project: str, variables: Mapping[str, str]) -> Recording:
    os.dup2(2, 1)  # stdout is for kbuild's own results
    listener = Listener(os.path.realpath(tempfile.gettempdir()))
    status = tracing.follow(command, variables, listener.decide, leave_nothing=False)
    return Recording(listener.calls, status, [], project)


@contextlib.contextmanager
def record(
    command: Sequence[str], project: str, arches: Sequence[str], *, real: bool, unconfined: bool
) -> Iterator[Recording]:
    """Runs the build. What it generated can be read until the block ends."""
    if not linux.is_supported():
        raise KbuildError("recording a build needs Linux on x86-64 or Arm; pass a compile_commands.json instead")
    variables = {**os.environ, **environment.of_arches(arches)}
    if real:
        yield _in_a_child(lambda: _for_real(command, project, variables))
        return
    with scratches.folder() as folder:
        scratch = os.path.realpath(folder)
        rehearsal = _Rehearsal(command, project, variables, scratch)
        recording = rehearsal.confined(or_else_unconfined=unconfined)
        said = os.fsdecode(files.read_file(rehearsal.log, limit=None)) if os.path.isfile(rehearsal.log) else ""
        yield recording._replace(said="\n".join(said.replace(recording.seen_at, project).splitlines()[-_LOG_LINES:]))
