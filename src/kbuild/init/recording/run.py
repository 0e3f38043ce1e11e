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
_PR_SET_PDEATHSIG = 1


class Recording(NamedTuple):
    """Holds what was seen of one run of a build."""

    calls: list[Call]
    status: int
    empty_programs_run: list[str]  # a stand-in made them, so whatever they should have generated is missing
    apparent_root: str = ""  # the path at which the build saw the project
    mirror_dir: str | None = None  # it has the project's layout, and holds the files that the build generated
    output: str = ""  # the last lines that the build printed


class _CannotConfine(Exception):
    """Says that this machine does not allow one way of confining a build, and why."""


def _send_result(work: Callable[[], Recording], to_parent: Connection) -> None:
    """Does the work in the child, and sends the parent its result or its error. The child dies with the parent."""
    linux.syscall("prctl", _PR_SET_PDEATHSIG, signal.SIGKILL)
    try:
        to_parent.send(work())
    except (KbuildError, OSError, _CannotConfine, KeyboardInterrupt) as error:
        to_parent.send(error)


def _run_in_child(work: Callable[[], Recording]) -> Recording:
    """Does the work in a child process, since confinement cannot be undone and kbuild has a manifest to write."""
    context = multiprocessing.get_context("fork")
    from_child, to_parent = context.Pipe(duplex=False)
    child = context.Process(target=_send_result, args=(work, to_parent))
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
def _confining(mechanism: str) -> Iterator[None]:
    """Turns an OSError in the block into _CannotConfine."""
    try:
        yield
    except OSError as error:
        raise _CannotConfine(f"{mechanism} ({error.strerror})") from None


class _StandInBuild:
    """Runs a build with stand-ins for its compilers. Each of the `_run` methods is for a child process."""

    def __init__(self, command: Sequence[str], project: str, variables: Mapping[str, str], scratch: str) -> None:
        self._command = command
        self._project = project
        self._scratch = scratch
        self._relative_cwd = os.path.relpath(os.path.realpath(os.getcwd()), project)
        self._tracked = git.tracked(project)
        self._layers_dir = os.path.join(scratch, "layers")
        self._writable_dir = os.path.join(scratch, "open")
        self._temp_dir = os.path.join(self._writable_dir, "tmp")
        self._cache_dir = os.path.join(self._writable_dir, "cache")
        self._placeholder_nvcc = os.path.join(self._writable_dir, "cuda/bin/nvcc")
        self.log = os.path.join(self._writable_dir, "log")
        os.makedirs(self._layers_dir)
        os.makedirs(self._temp_dir)
        # With -k, make goes on to its other sources after an error.
        make_flags = f"{os.environ.get('MAKEFLAGS', '')} -k".strip()
        self._variables = {**variables, **environment.toolkit_variables(self._placeholder_nvcc)}
        self._variables |= {"TMPDIR": self._temp_dir, "MAKEFLAGS": make_flags}

    def _moved_to(self, root: str, word: str) -> str:
        """Moves a word of the command under `root`, if it is a path in the project."""
        return root + word[len(self._project) :] if files.is_within(word, self._project) else word

    def _run(self, root: str, outputs_dir: str, guard: Guard | None, **extra_variables: str) -> Recording:
        """Traces the build, with the project at `root`. Stand-ins write only under `outputs_dir`."""

        def close_the_network() -> None:
            if guard:
                guard.is_network_open = False

        cwd = os.path.normpath(os.path.join(root, self._relative_cwd))
        os.makedirs(cwd, exist_ok=True)
        os.chdir(cwd)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(os.open(self.log, os.O_WRONLY | os.O_CREAT | os.O_APPEND), 1)
        os.dup2(1, 2)
        words = [self._moved_to(root, word) for word in self._command]
        stand_in = StandIn(self._temp_dir, self._placeholder_nvcc, outputs_dir, close_the_network)
        variables = {**self._variables, **extra_variables, "PWD": cwd}
        status = tracing.follow(words, variables, stand_in.decide, guard, kill_leftovers=True)
        if guard:
            guard.remove_shared_files()
        return Recording(stand_in.calls, status, stand_in.empty_programs_run, apparent_root=root, mirror_dir=root)

    def _run_in_overlay(self) -> Recording:
        with _confining("namespaces"):
            overlay.enter(self._project, self._layers_dir, self._writable_dir)
            workspace.force_rebuild(self._project, self._tracked)
            guard = Guard(self._writable_dir, guards_files=False)
        return self._run(self._project, os.sep, guard)._replace(mirror_dir=overlay.changes_in(self._layers_dir))

    def _copy_project(self) -> str:
        copy = workspace.copy_project(self._project, tempfile.mkdtemp(dir=self._writable_dir), self._scratch)
        workspace.force_rebuild(copy, self._tracked)
        return copy

    def _run_under_landlock(self) -> Recording:
        with _confining("Landlock"):
            landlock.require()
        copy = self._copy_project()
        with _confining("Landlock"):
            landlock.enter(self._writable_dir)
            guard = Guard(self._writable_dir, guards_files=True)
        return self._run(copy, self._writable_dir, guard, XDG_CACHE_HOME=self._cache_dir)

    def _run_unconfined(self) -> Recording:
        return self._run(self._copy_project(), self._writable_dir, None, XDG_CACHE_HOME=self._cache_dir)

    def record(self, *, allow_unconfined: bool) -> Recording:
        """Runs the build under the first kind of confinement that this machine allows."""
        refusals = []
        for run_confined in (self._run_in_overlay, self._run_under_landlock):
            try:
                return _run_in_child(run_confined)
            except _CannotConfine as refusal:
                refusals.append(str(refusal))
        if allow_unconfined:
            return _run_in_child(self._run_unconfined)
        raise KbuildError(
            f"the build was not run: this machine can confine it with neither {' nor '.join(refusals)}, "
            "so it could install a stand-in's empty output over your files. Instead:\n"
            "  kbuild init --real -- COMMAND        runs your own build with the real compilers, and only listens\n"
            "  kbuild init compile_commands.json    reads the list that CMake, Meson or bear writes\n"
            "  kbuild init --unconfined -- COMMAND  takes that risk, on a machine that you can throw away"
        )


def _run_for_real(command: Sequence[str], project: str, variables: Mapping[str, str]) -> Recording:
    """Traces the build in place, with the real compilers."""
    os.dup2(2, 1)  # stdout is for kbuild's own results
    listener = Listener(os.path.realpath(tempfile.gettempdir()))
    status = tracing.follow(command, variables, listener.decide, kill_leftovers=False)
    return Recording(listener.calls, status, [], project)


@contextlib.contextmanager
def record(
    command: Sequence[str], project: str, arches: Sequence[str], *, real: bool, unconfined: bool
) -> Iterator[Recording]:
    """Runs the build, and yields its recording. The files that it generated can be read until the block ends."""
    if not linux.is_supported():
        raise KbuildError("recording a build needs Linux on x86-64 or Arm; pass a compile_commands.json instead")
    variables = {**os.environ, **environment.arch_variables(arches)}
    if real:
        yield _run_in_child(lambda: _run_for_real(command, project, variables))
        return
    with scratches.folder() as folder:
        scratch = os.path.realpath(folder)
        build = _StandInBuild(command, project, variables, scratch)
        recording = build.record(allow_unconfined=unconfined)
        log = os.fsdecode(files.read_file(build.log, limit=None)) if os.path.isfile(build.log) else ""
        lines = log.replace(recording.apparent_root, project).splitlines()
        yield recording._replace(output="\n".join(lines[-_LOG_LINES:]))
