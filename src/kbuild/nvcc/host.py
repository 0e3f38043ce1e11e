"""Runs and caches the steps of the host pass: cudafe++, and the host compiler on the source that cudafe++ wrote."""

from __future__ import annotations

import os
from pathlib import Path

from kbuild.cuda import module_id
from kbuild.nvcc import host_reads, stub
from kbuild.nvcc.dryrun import NotUnderstood, Step
from kbuild.nvcc.host_reads import Reads
from kbuild.nvcc.preprocessed import PreprocessedText
from kbuild.nvcc.rungs import Rung
from kbuild.nvcc.step_context import StepContext, StepResult
from kbuild.nvcc.step_options import records_lines
from kbuild.system import files
from kbuild.system.processes import Finished


def _run_with_repeatable_id(context: StepContext, step: Step, id_file: str) -> Finished:
    """Runs cudafe++. If it draws a random module id, runs it again with an id that is the same each time.

    A random id would make every later step a cache miss.
    """
    finished = context.run(step)
    if finished.status:
        return finished
    generated_id = context.read(id_file)
    if not module_id.is_random(generated_id):
        return finished
    Path(id_file).write_bytes(module_id.from_seed(generated_id, context.id_seed(step).encode()))
    return context.run(step.without(module_id.GENERATE))


def run_cudafe(context: StepContext, step: Step) -> StepResult:
    """Runs cudafe++, which splits the host code from the device code, or restores its outputs from the cache."""
    id_file = step.value(module_id.FILE)
    reason = context.why_not_stored(step)
    if reason or not id_file:
        return StepResult(context.run(step), unstored_reason=reason)
    outputs = [step.output, id_file]
    key = context.key(step, files.digest(context.read(step.input(".ii"))), context.source_location(step))
    # The plain key is for a unit whose module id comes from its own code, and the seeded key for a random id.
    restored = context.restore([key], step, outputs)
    if not restored:
        restored = context.restore([context.seeded_key(key, step)], step, outputs)
    if restored:
        return StepResult(restored, Rung.TOKENS)
    finished = _run_with_repeatable_id(context, step, id_file)
    if finished.status == 0:
        if module_id.is_random(context.read(id_file)):
            key = context.seeded_key(key, step)
        context.store(key, step, finished, outputs)
    return StepResult(finished)


def _preprocess_generated(context: StepContext, step: Step) -> tuple[PreprocessedText | None, Reads]:
    """Returns the generated source's preprocessed text, or None if it cannot serve as a key, and the files read.

    The source includes the fatbin and some headers, so only its preprocessed text shows all that is compiled.
    """
    path = os.path.join(context.scratch, "host.ii")
    finished, reads = host_reads.preprocess(context.run, host_reads.as_preprocessing(step, path))
    if finished.status:
        return None, Reads(None)
    text = PreprocessedText(context.read(path).replace(os.fsencode(context.scratch), b""), with_names=False)
    os.unlink(path)
    if not context.has_gnu_assembler(step) and host_reads.may_embed_a_file(text.content):
        return None, reads._replace(gap=host_reads.UNLISTED_READ_REASON)
    if not finished.is_silent:
        return None, reads
    return text, reads


def _host_compiler_key(context: StepContext, step: Step, text: PreprocessedText) -> str:
    if text.can_move and not records_lines(step):
        return context.key(step, text.tokens, os.path.basename(step.input(".cpp")))
    return context.key(step, files.digest(text.content), context.source_location(step))


def compile_generated(context: StepContext, step: Step) -> StepResult:
    """Runs the host compiler on the source that cudafe++ generated, or restores the object from the cache."""
    text, reads = _preprocess_generated(context, step)
    reason = context.why_not_stored(step)
    key = _host_compiler_key(context, step, text) if text and not reason else None
    if key and (restored := context.restore([key], step, [step.output])):
        return StepResult(restored, Rung.TOKENS, reads=reads)
    if context.has_gnu_assembler(step):
        finished, embedded = host_reads.assemble(context.run, step, context.cwd)
    else:
        finished = context.run(step)
        embedded = Reads(())
    if stub.UNPLACED_FILE_NAME in finished.stdout + finished.stderr:
        raise NotUnderstood("the host compiler has something to say of a launch stub")
    # Diagnostics quote the source files with their comments, which the key does not cover.
    is_clean = finished.status == 0 and finished.is_silent
    if key and is_clean and not embedded.paths:
        context.store(key, step, finished, [step.output])
    return StepResult(finished, unstored_reason=reason, reads=host_reads.joined(reads, embedded))
