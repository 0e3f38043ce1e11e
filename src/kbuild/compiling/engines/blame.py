"""Settles whose fault a failed compile is: the source's, or this machine's."""

from __future__ import annotations

import os
import shutil
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from kbuild.compiling import logs
from kbuild.compiling.compilers import Compilers
from kbuild.compiling.job import Job, Outcome
from kbuild.cuda import flags, headers
from kbuild.cuda.commandline import Option
from kbuild.nvcc.toolkits.engines import Engine
from kbuild.project.sources.includes import Scanner
from kbuild.system import limits
from kbuild.system import scratch as scratches
from kbuild.system.processes import Processes

# These build anywhere, in C++17 or later. The others refuse some dialects, or need another library.
_KNOWN_GOOD = {*headers.STANDARD, *headers.MEASURED, "immintrin.h"} - {"coroutine", "execution", "stdatomic.h"}
_ANY_HOST = "--allow-unsupported-compiler"
_AMPLE_SPACE = 256 << 20


def _is_short_of_room() -> bool:
    """Could a compile that is larger than the control have run out of memory or of disk?"""
    return limits.has_size_limit() or shutil.disk_usage(tempfile.gettempdir()).free < _AMPLE_SPACE


def _standard_headers(job: Job, read: Sequence[str], system_dirs: Sequence[str]) -> list[str]:
    """The known-good headers that the compiler read because the project, or a dependency, names them."""
    scanner, paths = Scanner(), [os.path.normpath(os.path.join(job.root, path)) for path in read]
    of_the_system = {path for path in paths if path.startswith(tuple(system_dirs))}
    named = {name for path in set(paths) - of_the_system for name, _ in scanner.includes_of(path)}
    return sorted(name for name in named & _KNOWN_GOOD if any(path.endswith(f"/{name}") for path in of_the_system))


class Blame:
    def __init__(self, compilers: Compilers, processes: Processes) -> None:
        self._compilers = compilers
        self._processes = processes

    def _control_command(self, job: Job) -> list[str]:
        """None of the source's own flags is in it, but for those that choose and admit the host compiler."""
        compilers = self._compilers
        if job.engine is Engine.HOST:
            return [compilers.host("g++").program, "-std=c++17", "-x", "c++"]
        newer = Option("--std", "c++20", ("-std=c++20",))
        is_newer = job.line.dialect == newer.value and compilers.toolkit.release not in flags.rejection(newer).rejected
        words = [str(compilers.toolkit.nvcc), "-std=c++20" if is_newer else "-std=c++17"]
        if compilers.chosen_host(job.flags):
            words += ["-ccbin", os.path.abspath(compilers.host("g++", job.flags).program)]
        return [*words, *[_ANY_HOST] * job.line.has(_ANY_HOST)]

    def _control(self, job: Job, read: Sequence[str]) -> str:
        """Compiles a source that is known to be good, now and with the same tools. Returns its error, if any."""
        host = self._compilers.host_of(job)
        included = _standard_headers(job, read, host.include_dirs if host else ())
        text = "".join(f"#include <{name}>\n" for name in included)
        text += "__global__ void control() {}\n" if job.engine is Engine.NVCC else ""
        with scratches.folder() as scratch:
            Path(scratch, "control.cu").write_text(text)
            command = [*self._control_command(job), "-c", "control.cu", "-o", "control.o"]
            done = self._processes.run(command, scratch, {**self._compilers.environment, "TMPDIR": scratch})
        return (logs.failure(done.log).line or f"it ended with status {done.status}") if done.status else ""

    def settled(self, job: Job, run: Callable[[], Outcome]) -> Outcome:
        """Runs the job. A failure that is not marked transient is the source's."""
        outcome = run()
        if outcome.output is not None or outcome.transient:
            return outcome
        if job.engine is not Engine.PTXAS and (error := self._control(job, outcome.read or ())):
            return outcome._replace(transient=True, control_error=error)
        failure = logs.failure(outcome.log)
        if failure.is_diagnostic:
            return outcome
        # A tool gave up. That is how it rejects a flag or a missing symbol, and also how it runs out of room.
        if not failure.is_fatal or _is_short_of_room():
            return outcome._replace(transient=True)
        again = run()
        is_the_same = logs.failure(again.log).message == failure.message
        return again if again.output is not None or is_the_same else again._replace(transient=True)
