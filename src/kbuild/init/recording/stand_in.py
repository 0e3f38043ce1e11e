"""What happens when the build starts a compiler: it is noted, and it either runs or leaves an empty output."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Callable

from kbuild.init import call
from kbuild.init.call import Call, Tool
from kbuild.init.recording.tracing import Fate, Program
from kbuild.system import files

# Where CMake, Autoconf and Meson try the compilers out.
_PROBE = re.compile(r"/(?:CompilerId\w+|CMakeScratch|CMakeTmp|_CMakeLTOTest-\w+|meson-private)/|/conftest[.\w]*$")
_EMPTY_PROGRAM = "#!/bin/sh\n"


def _is_probe(one: Call, temporary: str) -> bool:
    """Is it a question to the compiler, rather than a part of the build?"""
    if one.is_question or "-" in one.inputs or os.devnull in (*one.inputs, *one.outputs):
        return True
    paths = list(map(one.locate, (*one.inputs, *one.outputs)))
    is_throwaway = any(temporary in (os.path.dirname(path), os.path.dirname(os.path.dirname(path))) for path in paths)
    return any(map(_PROBE.search, paths)) or (is_throwaway and one.tool is Tool.HOST and len(one.inputs) == 1)


class Listener:
    """Lets every compiler run."""

    def __init__(self, temporary: str) -> None:
        self.calls: list[Call] = []
        self.empty_programs_run: list[str] = []
        self._temporary = temporary

    def _heard(self, program: Program, words: list[str]) -> Call | None:
        """Notes the call, if it is a part of the build."""
        one = call.of(program.folder, words, program.environment)
        if one is None or _is_probe(one, self._temporary):
            return None
        self.calls.append(one)
        return one

    def decide(self, program: Program) -> Fate:
        if not call.tool_of(program.words):
            return Fate.FOLLOW
        self._heard(program, program.words)
        return Fate.RELEASE


class StandIn(Listener):
    """Answers for each compile and link. Questions and probes go to the real tool."""

    def __init__(self, temporary: str, placeholder: str, writable: str, before_making: Callable[[], object]) -> None:
        """`placeholder` is the script that serves as nvcc where there is none."""
        super().__init__(temporary)
        self._placeholder = placeholder
        self._writable = writable
        self._before_making = before_making
        self._made: set[str] = set()

    def _leave(self, path: str, text: str) -> None:
        path = os.path.join(os.path.realpath(os.path.dirname(path)), os.path.basename(path))
        if files.is_within(path, self._writable):
            # If it is refused, the build may still get on to its other sources.
            with contextlib.suppress(OSError):
                if os.path.lexists(path):
                    os.unlink(path)
                with open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o755), "wb") as stream:
                    stream.write(os.fsencode(text))
                self._made.add(path)

    def decide(self, program: Program) -> Fate:
        words = program.words
        if words[:1] == ["/bin/sh"] and words[1:]:
            script = os.path.realpath(os.path.join(program.folder, words[1]))
            if script == self._placeholder:
                words = words[1:]
            elif script in self._made:
                self.empty_programs_run.append(os.path.basename(script))
        if not call.tool_of(words):
            return Fate.FOLLOW
        one = self._heard(program, words)
        if one is None or one.tool is Tool.ARCHIVER:
            # A launcher may start a server, which has to end with the recording.
            return Fate.FOLLOW if call.is_launcher(words[0]) else Fate.RELEASE
        self._before_making()
        for output in one.outputs:
            self._leave(one.locate(output), _EMPTY_PROGRAM)
            if depfile := one.depfile_of(output):
                self._leave(one.locate(depfile), output.replace(" ", "\\ ") + ":\n")
        return Fate.SUCCEED
