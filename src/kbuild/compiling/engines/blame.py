"""Decides whether a failed compile is the fault of the source or of this machine.

The test is a *control compile*: the same tools compile a source that is known to be good.
"""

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

# These headers build anywhere, in C++17 or later. The excluded ones reject some dialects, or need another library.
_KNOWN_GOOD_HEADERS = {*headers.STANDARD, *headers.MEASURED, "immintrin.h"} - {"coroutine", "execution", "stdatomic.h"}
_ALLOW_ANY_HOST = "--allow-unsupported-compiler"
_AMPLE_SPACE = 256 << 20


def _is_short_of_room() -> bool:
    """Tells whether a compile that is larger than the control could have run out of memory or disk space."""
    return limits.has_size_limit() or shutil.disk_usage(tempfile.gettempdir()).free < _AMPLE_SPACE


def _standard_headers(job: Job, read: Sequence[str], system_dirs: Sequence[str]) -> list[str]:
    """Lists the known-good headers that the compiler read because the project, or a dependency, includes them."""
    scanner = Scanner()
    paths = {os.path.normpath(os.path.join(job.root, path)) for path in read}
    system_prefixes = tuple(os.path.join(folder, "") for folder in system_dirs)
    system_paths = {path for path in paths if path.startswith(system_prefixes)}
    included = {name for path in paths - system_paths for name, _ in scanner.includes_of(path)}

    def was_read(name: str) -> bool:
        return any(path.endswith(f"/{name}") for path in system_paths)

    return sorted(filter(was_read, included & _KNOWN_GOOD_HEADERS))


class FailureClassifier:
    """Runs jobs, and marks the failures that the machine may have caused as transient."""

    def __init__(self, compilers: Compilers, processes: Processes) -> None:
        self._compilers = compilers
        self._processes = processes

    def _control_command(self, job: Job) -> list[str]:
        """Returns the control compile's command. It keeps only the job's C++20 dialect and host compiler options."""
        compilers = self._compilers
        if job.engine is Engine.HOST:
            return [compilers.host("g++").program, "-std=c++17", "-x", "c++"]
        cpp20 = Option("--std", "c++20", ("-std=c++20",))
        uses_cpp20 = (
            job.line.dialect == cpp20.value and compilers.toolkit.release not in flags.rejection(cpp20).rejected
        )
        words = [str(compilers.toolkit.nvcc), "-std=c++20" if uses_cpp20 else "-std=c++17"]
        if compilers.chosen_host(job.flags):
            words += ["-ccbin", os.path.abspath(compilers.host("g++", job.flags).program)]
        if job.line.has(_ALLOW_ANY_HOST):
            words.append(_ALLOW_ANY_HOST)
        return words

    def _control_error(self, job: Job, read: Sequence[str]) -> str:
        """Compiles a source that is known to be good, now and with the same tools. Returns its error, if any."""
        host = self._compilers.host_of(job)
        included = _standard_headers(job, read, host.include_dirs if host else ())
        text = "".join(f"#include <{name}>\n" for name in included)
        if job.engine is Engine.NVCC:
            text += "__global__ void control() {}\n"
        with scratches.folder() as scratch:
            Path(scratch, "control.cu").write_text(text)
            command = [*self._control_command(job), "-c", "control.cu", "-o", "control.o"]
            finished = self._processes.run(command, scratch, {**self._compilers.environment, "TMPDIR": scratch})
        if not finished.status:
            return ""
        return logs.failure(finished.log).line or f"it ended with status {finished.status}"

    def run_and_classify(self, job: Job, run: Callable[[], Outcome]) -> Outcome:
        """Runs the job by calling `run`. A failure that comes back not marked transient is the source's fault."""
        outcome = run()
        if outcome.output is not None or outcome.transient:
            return outcome
        if job.engine is not Engine.PTXAS and (error := self._control_error(job, outcome.read or ())):
            return outcome._replace(transient=True, control_error=error)
        failure = logs.failure(outcome.log)
        if failure.is_diagnostic:
            return outcome
        # A tool gave up. That is how it rejects a flag or a missing symbol, and also how it runs out of room.
        if not failure.is_fatal or _is_short_of_room():
            return outcome._replace(transient=True)
        retry = run()
        if retry.output is not None or logs.failure(retry.log).message == failure.message:
            return retry
        return retry._replace(transient=True)
