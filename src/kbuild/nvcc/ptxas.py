"""Runs ptxas, unless the last rung finds a cached result for the same PTX."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence

from kbuild.nvcc.dryrun import Step, StepKind
from kbuild.nvcc.rungs import Rung
from kbuild.nvcc.step_context import StepContext, StepResult
from kbuild.system import files

_SOURCE_FILE = re.compile(rb'\.file\s+\d+\s+"([^"\n]*)"')
_NANOSECONDS = 10**9


def _source_stamps(context: StepContext, ptx: bytes) -> list[tuple[int, int] | None]:
    """Returns the time and the size of each source that the PTX names, or None for a source that is missing.

    Some releases of ptxas put both in the cubin's line table.
    """
    states = (files.state(os.path.join(context.cwd, os.fsdecode(name))) for name in _SOURCE_FILE.findall(ptx))
    return [(state.modified // _NANOSECONDS, state.size) if state else None for state in states]


def _uleb128(number: int) -> bytes:
    """Encodes a number as DWARF does: seven bits to a byte, with the top bit set in every byte but the last."""
    groups = [(number >> shift) & 0x7F for shift in range(0, max(number.bit_length(), 1), 7)]
    return bytes([*(group | 0x80 for group in groups[:-1]), groups[-1]])


def _dated_sources(context: StepContext, ptx: bytes, outputs: Sequence[str]) -> tuple[str, ...]:
    """Returns the sources that the PTX names if the cubin may hold their times, and otherwise nothing."""
    stamps = _source_stamps(context, ptx)
    cubin = b"".join(map(context.read, outputs)) if stamps else b""
    is_dated = any(stamp is None or _uleb128(stamp[0]) in cubin for stamp in stamps)
    return tuple(map(os.fsdecode, _SOURCE_FILE.findall(ptx))) if is_dated else ()


def _ptx_path(context: StepContext, step: Step) -> str:
    """Returns the step's input, which is the output of a cicc step or else a `.ptx` file of the user's."""
    cicc_outputs = (cicc_step.output for cicc_step in context.script.of_kind(StepKind.DEVICE))
    generated = next((output for output in cicc_outputs if output in step.words), None)
    return generated or step.input(".ptx")


def assemble(context: StepContext, step: Step) -> StepResult:
    """Runs one ptxas step, or restores its output from the cache."""
    # For some targets, nvcc has ptxas check PTX that it does not assemble.
    outputs = [step.output] if step.output else []
    source = _ptx_path(context, step)
    ptx = context.read(source)
    producers = [cicc for cicc in context.script.of_kind(StepKind.DEVICE) if cicc.output == source]
    if all(map(context.can_replace_id, producers)):
        digest = files.digest(context.without_id_parts(ptx))
    else:
        digest = files.digest(b"".join([*context.id_parts, ptx]))
    stamps = _source_stamps(context, ptx)
    plain_key = context.key(step, digest)
    stamped_key = context.key(step, digest, stamps)
    reason = context.why_not_stored(step)
    is_cached = context.is_cached(step)
    if is_cached:
        keys = [stamped_key, plain_key] if stamps else [plain_key]
        if restored := context.restore(keys, step, outputs):
            return StepResult(restored.finished, Rung.PTX, dated_sources=_dated_sources(context, ptx, outputs))
    finished = context.run(step)
    if finished.status:
        return StepResult(finished, unstored_reason=reason)
    dated = _dated_sources(context, ptx, outputs)
    # The PTX may be a source of the user's, who may have edited it while ptxas ran.
    if is_cached and _source_stamps(context, ptx) == stamps and context.read(source) == ptx:
        context.store(stamped_key if dated else plain_key, step, finished, outputs)
    return StepResult(finished, unstored_reason=reason, dated_sources=dated)
