"""Runs a launcher's command through the step cache. The output is all that nvcc would have written and printed.

Its parts are stdout, stderr, the output file, and the intermediate files that --keep asks for. Its facts are the exit
status, the names of those files, the depfile's prerequisites, and whether a failure removes an earlier output.
"""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Mapping
from pathlib import Path

from kbuild.cache.evidence import CWD_PLACE
from kbuild.cache.item import MultipartOutput
from kbuild.compiling.job import Binding, Job, NvccCall, Outcome
from kbuild.compiling.keys.tools import NVCC_PLACE
from kbuild.cuda import module_id
from kbuild.nvcc import step_options
from kbuild.nvcc.dryrun import NotUnderstood, StepKind
from kbuild.nvcc.remote_steps import Sender
from kbuild.nvcc.runner import CachingNvcc, CommandResult
from kbuild.nvcc.step_context import Command, StepContext
from kbuild.system import files, scratch
from kbuild.system.cores import Lanes

DOES_NOT_COMPILE = "it does not compile"
# With more than one thread, nvcc ends with this, and not with the status of the step that failed.
_FAILURE_WITH_THREADS = 255
_ENTERED_FILE = re.compile(rb'\n# 1 "([^<\n][^\n]*)" 1( 3)?')
# The files in the scratch folder that are kbuild's, and not nvcc's.
_OWN_FILE = re.compile(r"\.owner|kbuild-.*|.*\.(?:deps|assembled)")
# Whether this is still in the output file after a failure shows what nvcc would have done to an earlier output.
_EARLIER_OUTPUT = b"an earlier output"


def is_a_stream(path: str) -> bool:
    """Tells whether the path is a pipe, a device or this process's input, none of which a step would get to read."""
    with contextlib.suppress(OSError):
        status = os.stat(path)
        return not os.path.isfile(path) or os.path.samestat(status, os.fstat(0))
    return False


def _prerequisites(job: Job, call: NvccCall, result: CommandResult, context: StepContext) -> list[str]:
    """Lists what nvcc puts in its depfile: the files that the line markers enter. Folders that move get their names."""
    script = context.script
    steps = script.steps[: script.depfile_inputs]
    if not steps and (call.depfile_mode or not call.suffix):
        raise NotUnderstood("nvcc makes the depfile in a way that is not known")
    if not steps or result.succeeded_steps < len(steps):
        return []
    paths = {call.source: None}
    for step in steps:
        for path, is_system in _ENTERED_FILE.findall(context.text(step.output).content):
            if not (is_system and call.omits_system_headers):
                paths[os.fsdecode(path)] = None
    if any("\\" in path for path in paths):
        raise NotUnderstood("a file's name has a character that nvcc's depfile respells")
    places = {}
    nvcc_home = script.variables.get("_HERE_", "") + "/.."
    if os.path.isabs(nvcc_home) and not any(nvcc_home in word for word in job.flags):
        places[nvcc_home] = NVCC_PLACE
    if call.is_spelled_from_cwd:
        places[job.root] = CWD_PLACE

    def portable(path: str) -> str:
        folder = next((folder for folder in places if path.startswith(f"{folder}/")), None)
        return places[folder] + path.removeprefix(folder) if folder else path

    return list(map(portable, paths))


def _kept_files(call: NvccCall, folder: str) -> dict[str, bytes]:
    """Returns the intermediate files as they would be in the folder that --keep asks for."""
    kept: dict[str, bytes] = {}
    if call.keep_prefix is None:
        return kept
    scratch_prefix = os.fsencode(os.path.join(folder, ""))
    for path in sorted(Path(folder).iterdir()):
        if path.is_file() and not _OWN_FILE.fullmatch(path.name):
            content = path.read_bytes()
            if b"\0" in content and scratch_prefix[:-1] in content:
                raise NotUnderstood("a binary that --keep leaves records its folder")
            kept[path.name] = content.replace(scratch_prefix, os.fsencode(call.keep_prefix))
    return kept


def _binding(job: Job, call: NvccCall, context: StepContext, code: bytes) -> Binding:
    """Tells what the result depends on that a search for paths would miss. `code` has the output and the PTX."""
    script = context.script
    front_ends = script.of_kind(StepKind.SPLIT, StepKind.DEVICE)
    if any(step_options.is_opaque(step) or step_options.is_lto(step) for step in front_ends):
        return Binding.FOLDER
    if any(map(step_options.records_lines, script.of_kind(StepKind.HOST))):
        return Binding.FOLDER
    if call.is_spelled_from_cwd:
        # `__FILE__` can change the output without being in it.
        texts = [context.text(step.output) for step in script.of_kind(StepKind.PREPROCESS)]
        if not texts or any(not text.can_move or os.fsencode(job.root) in text.code for text in texts):
            return Binding.FOLDER
    if not front_ends:
        return Binding.NONE
    used_id = module_id.read(front_ends[0].value(module_id.FILE) or "")
    is_relocatable = step_options.is_relocatable(front_ends[0])
    # Two objects with the same random id cannot be linked together if they export a name with it.
    exports_id = is_relocatable or re.search(rb"__device_stub_\w*%s" % re.escape(used_id), code)
    if module_id.is_random(used_id) and exports_id:
        return Binding.FOLDER
    return Binding.SOURCE if is_relocatable or module_id.is_in(code, used_id) else Binding.NONE


def _lanes(call: NvccCall, environment: Mapping[str, str]) -> Lanes:
    # nvcc takes its --threads without asking make, unless it is told to.
    ignores_make = call.threads and not call.uses_jobserver
    return Lanes({} if ignores_make else environment, threads=call.threads)


def _run_steps(command: Command, call: NvccCall, nvcc: CachingNvcc) -> CommandResult:
    result = nvcc.run_cached(command)
    if any(map(is_a_stream, result.reads.paths or ())):
        raise NotUnderstood("it reads a pipe or its standard input")
    if any(files.digest_of(name) != digest for name, digest in call.option_files):
        raise NotUnderstood("a file of options changed while it compiled")
    status = result.finished.status
    if status < 0 or 128 <= status < 255:
        raise NotUnderstood("a step was ended by a signal")
    # The folder then has the tool's temporary files too, and the outputs of steps that nvcc would not have reached.
    if status and call.keep_prefix is not None:
        raise NotUnderstood("it failed under --keep")
    if not scratch.has_room(command.scratch):
        raise NotUnderstood("the temporary folder is full")
    return result


def _run(
    job: Job, call: NvccCall, environment: Mapping[str, str], nvcc: CachingNvcc, sender: Sender | None, folder: str
) -> Outcome:
    """Runs the command in the scratch `folder`. Raises NotUnderstood if nvcc must be run directly instead."""
    output_path = Path(folder, f"kbuild-output{call.suffix}")
    output_path.write_bytes(_EARLIER_OUTPUT)
    words = [call.nvcc, *call.words, call.source, call.mode, "-o", str(output_path)]
    if call.depfile_mode:
        words += [call.depfile_mode, "-MF", os.path.join(folder, "kbuild-depfile")]
    command = Command(
        words,
        job.root,
        {**environment, "TMPDIR": folder},
        folder,
        source=call.source,
        lanes=_lanes(call, environment),
        sender=sender,
        destination=call.output,
        is_strict=True,
        runs_every_step=call.keep_prefix is not None,
    )
    result = _run_steps(command, call, nvcc)
    context = result.context
    assert context
    status, stdout, stderr, *_ = result.finished
    if status and (call.threads or 1) > 1:
        # With threads, nvcc goes on to the depfile after a preprocessor has failed, and ends with that step's error.
        depfile_steps = context.script.steps[: context.script.depfile_inputs]
        if not all(os.path.exists(step.output) for step in depfile_steps):
            raise NotUnderstood("the preprocessor failed under --threads")
        status = _FAILURE_WITH_THREADS
    if call.notices is not None:
        stderr = os.fsencode(call.notices) + stderr.removeprefix(context.script.notices)
    output = output_path.read_bytes() if output_path.exists() else None
    kept = _kept_files(call, folder)
    if call.keep_prefix is not None:
        if os.fsencode(folder) in (output or b""):
            raise NotUnderstood("a binary that --keep leaves records its folder")
        stderr = stderr.replace(os.fsencode(os.path.join(folder, "")), os.fsencode(call.keep_prefix))
    facts = {
        "status": status,
        "kept": list(kept),
        "prerequisites": _prerequisites(job, call, result, context),
        "removes_output": not output,
    }
    new_output = output if output and output != _EARLIER_OUTPUT else b""
    packed = MultipartOutput(facts, [stdout, stderr, new_output, *kept.values()]).packed()
    if status:
        return Outcome(packed, "", None, transient=True, gap=DOES_NOT_COMPILE, seconds_saved=result.seconds_saved)
    ptx = b"".join(path.read_bytes() for path in Path(folder).glob("*.ptx"))
    read = result.reads.paths
    if read and call.is_spelled_from_cwd:
        read = tuple(path.removeprefix(f"{job.root}/") for path in read)
    return Outcome(
        packed,
        "",
        read,
        rung=result.rung,
        seconds=result.finished.seconds,
        seconds_saved=result.seconds_saved,
        binding=_binding(job, call, context, b"".join([new_output, ptx, *kept.values()])),
        device_code=ptx,
        gap=result.reads.gap or result.unstored_reason,
        dated=result.dated_sources,
    )


def run(job: Job, call: NvccCall, environment: Mapping[str, str], nvcc: CachingNvcc, sender: Sender | None) -> Outcome:
    """Runs the command. If only a direct run of nvcc can give the result, the outcome has a gap and no output."""
    try:
        with scratch.folder() as folder:
            return _run(job, call, environment, nvcc, sender, folder)
    except NotUnderstood as reason:
        return Outcome(None, "", None, transient=True, gap=str(reason))
