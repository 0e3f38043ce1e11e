"""Notes each compiler that the build starts, and either lets it run or stands in for it.

A *stand-in* ends the compiler at once with status 0, and leaves empty files in the place of its outputs.
"""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Callable

from kbuild.init.call import Call, Tool, is_launcher, parse_call, tool_of
from kbuild.init.recording.tracing import Action, Program
from kbuild.system import files

# CMake, Autoconf and Meson try the compilers out on paths like these.
_PROBE = re.compile(r"/(?:CompilerId\w+|CMakeScratch|CMakeTmp|_CMakeLTOTest-\w+|meson-private)/|/conftest[.\w]*$")
_EMPTY_PROGRAM = "#!/bin/sh\n"


def _is_temporary(path: str, temp_dir: str) -> bool:
    """Tells whether the file lies in the temporary folder, or one level below it."""
    folder = os.path.dirname(path)
    return temp_dir in (folder, os.path.dirname(folder))


def _is_probe(call: Call, temp_dir: str) -> bool:
    """Tells whether the call only queries or tests the compiler, and is no part of the build."""
    names = (*call.inputs, *call.outputs)
    if call.is_query or "-" in call.inputs or os.devnull in names:
        return True
    paths = list(map(call.locate, names))
    if any(map(_PROBE.search, paths)):
        return True
    is_single_host_compile = call.tool is Tool.HOST and len(call.inputs) == 1
    return is_single_host_compile and any(_is_temporary(path, temp_dir) for path in paths)


class Listener:
    """Notes the build's calls, and lets every compiler run."""

    def __init__(self, temp_dir: str) -> None:
        self.calls: list[Call] = []
        self.empty_programs_run: list[str] = []
        self._temp_dir = temp_dir

    def _note_call(self, program: Program, words: list[str]) -> Call | None:
        """Notes and returns the call, if it is a part of the build."""
        call = parse_call(program.folder, words, program.environment)
        if call is None or _is_probe(call, self._temp_dir):
            return None
        self.calls.append(call)
        return call

    def decide(self, program: Program) -> Action:
        """Tells the tracer what to do with a program that is about to start."""
        if not tool_of(program.words):
            return Action.FOLLOW
        self._note_call(program, program.words)
        return Action.RELEASE


class StandIn(Listener):
    """Stands in for each compile and link. Queries and probes go to the real tool."""

    def __init__(
        self, temp_dir: str, placeholder: str, writable_dir: str, before_writing: Callable[[], object]
    ) -> None:
        """`placeholder` is the script that serves as nvcc where there is none."""
        super().__init__(temp_dir)
        self._placeholder = placeholder
        self._writable_dir = writable_dir
        self._before_writing = before_writing
        self._written_paths: set[str] = set()

    def _write_output(self, path: str, text: str) -> None:
        """Writes an executable file in the place of a compiler's output, if it lies in the writable folder."""
        path = os.path.join(os.path.realpath(os.path.dirname(path)), os.path.basename(path))
        if files.is_within(path, self._writable_dir):
            # If the write is refused, the build may still get on to its other sources.
            with contextlib.suppress(OSError):
                if os.path.lexists(path):
                    os.unlink(path)
                with open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o755), "wb") as stream:
                    stream.write(os.fsencode(text))
                self._written_paths.add(path)

    def decide(self, program: Program) -> Action:
        words = program.words
        if len(words) > 1 and words[0] == "/bin/sh":
            script = os.path.realpath(os.path.join(program.folder, words[1]))
            if script == self._placeholder:
                words = words[1:]
            elif script in self._written_paths:
                self.empty_programs_run.append(os.path.basename(script))
        if not tool_of(words):
            return Action.FOLLOW
        call = self._note_call(program, words)
        if call is None or call.tool is Tool.ARCHIVER:
            # A launcher may start a server, which has to end with the recording.
            return Action.FOLLOW if is_launcher(words[0]) else Action.RELEASE
        self._before_writing()
        for output in call.outputs:
            self._write_output(call.locate(output), _EMPTY_PROGRAM)
            if depfile := call.depfile_of(output):
                self._write_output(call.locate(depfile), output.replace(" ", "\\ ") + ":\n")
        return Action.SUCCEED
