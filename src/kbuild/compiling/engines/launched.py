"""Runs a launcher's command through the step cache. The output is all that nvcc would have written and printed."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from kbuild.cache.item import MultipartOutput
from kbuild.cache.steps import StepCache
from kbuild.compiling.job import Job, NvccCall, Outcome
from kbuild.nvcc.dryrun import NotUnderstood
from kbuild.nvcc.runner import CachingNvcc
from kbuild.nvcc.step_context import Command
from kbuild.system import files, jobserver, scratch
from kbuild.system.processes import Processes

_NVCC_MESSAGES = re.compile(rb"\A(?:nvcc .*\n)*")
DOES_NOT_COMPILE = "it does not compile"


def is_a_stream(path: str) -> bool:
    """Tells whether the path is a pipe, a device or this process's input, none of which a step would get to read."""
    with contextlib.suppress(OSError):
        status = os.stat(path)
        return not os.path.isfile(path) or os.path.samestat(status, os.fstat(0))
    return False


def _refuse_streams(paths: Iterable[str]) -> None:
    if any(map(is_a_stream, paths)):
        raise NotUnderstood("it reads a pipe or its standard input")


def _depfile(command: Command, job: Job, call: NvccCall, processes: Processes) -> tuple[bytes, bytes]:
    """Returns the depfile, and the messages of the preprocessor passes that made it.

    nvcc itself writes the depfile, since the format and the choice of passes are its own.
    """
    path = os.path.join(command.scratch, "listed")
    words = [call.nvcc, *call.words, job.source, *call.listing, "-MF", path]
    finished = processes.run(words, job.root, command.environment)
    if finished.status:
        raise NotUnderstood(DOES_NOT_COMPILE)
    depfile = files.read_file(path, limit=None)
    if not depfile.endswith(b"\n") or not scratch.has_room(command.scratch):
        raise NotUnderstood("the temporary folder is full")
    return depfile, _NVCC_MESSAGES.sub(b"", finished.stderr)


def _run(
    job: Job, call: NvccCall, environment: Mapping[str, str], steps: StepCache, processes: Processes, folder: str
) -> Outcome:
    """Runs the command in the scratch `folder`. Raises NotUnderstood if nvcc must be run directly instead."""
    output = os.path.join(folder, f"output{call.suffix}")
    words = [call.nvcc, *call.words, job.source, call.mode, "-o", output]
    make_flags = environment.get("MAKEFLAGS", "") if call.uses_jobserver else ""
    with jobserver.slots(call.threads, make_flags) as threads:
        command = Command(
            words, job.root, {**environment, "TMPDIR": folder}, folder, threads, call.output, is_strict=True
        )
        result = CachingNvcc(steps, processes).run_cached(command)
    if result.finished.status:
        raise NotUnderstood(DOES_NOT_COMPILE)
    _refuse_streams(result.reads.paths or ())
    content = files.read_file(output, limit=None)
    if call.listing:
        # Asked for a depfile, nvcc preprocesses as it does for the listing: in another order, and for the host too.
        depfile, preprocessor_messages = _depfile(command, job, call, processes)
        notices, later_messages = result.other_messages
        parts = [result.finished.stdout, notices + preprocessor_messages + later_messages, content, depfile]
    else:
        parts = [result.finished.stdout, result.finished.stderr, content]
    if any(files.digest_of(name) != digest for name, digest in call.option_files):
        raise NotUnderstood("a file of options changed while it compiled")
    return Outcome(
        MultipartOutput({}, parts).packed(),
        "",
        result.reads.paths,
        rung=result.rung,
        seconds=result.finished.seconds,
        seconds_saved=result.seconds_saved,
        holds_paths=result.may_hide_a_location,
        device_code=b"".join(path.read_bytes() for path in Path(folder).glob("*.ptx")),
        gap=result.reads.gap or result.unstored_reason,
        dated=result.dated_sources,
    )


def run(job: Job, call: NvccCall, environment: Mapping[str, str], steps: StepCache, processes: Processes) -> Outcome:
    """Runs the command. If only a direct run of nvcc can give the result, the outcome has a gap and no output."""
    try:
        with scratch.folder() as folder:
            return _run(job, call, environment, steps, processes, folder)
    except NotUnderstood as reason:
        return Outcome(None, "", None, transient=True, gap=str(reason))
