"""The last rung: ptxas is spared if its PTX is the same."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence

from kbuild.nvcc.dryrun import Kind, Step
from kbuild.nvcc.rungs import Rung
from kbuild.nvcc.step_context import Done, Workbench
from kbuild.system import files

_SOURCE = re.compile(rb'\.file\s+\d+\s+"([^"\n]*)"')
_NANOSECONDS = 10**9


def _stamps(bench: Workbench, ptx: bytes) -> list[tuple[int, int] | None]:
    """Some releases put each source's time and size in the table of lines."""
    states = (files.state(os.path.join(bench.cwd, os.fsdecode(name))) for name in _SOURCE.findall(ptx))
    return [state and (state.modified // _NANOSECONDS, state.size) for state in states]


def _as_in_dwarf(number: int) -> bytes:
    shifts = range(0, max(number.bit_length(), 1), 7)
    return bytes(number >> shift & 0x7F | 0x80 * (shift != shifts[-1]) for shift in shifts)


def _dated(bench: Workbench, ptx: bytes, outputs: Sequence[str]) -> tuple[str, ...]:
    """Lists the sources if the cubin holds their times."""
    stamps = _stamps(bench, ptx)
    cubin = b"".join(map(bench.read, outputs)) if stamps else b""
    is_dated = any(stamp is None or _as_in_dwarf(stamp[0]) in cubin for stamp in stamps)
    return tuple(map(os.fsdecode, _SOURCE.findall(ptx))) if is_dated else ()


def assemble(bench: Workbench, step: Step) -> Done:
    # For some targets, nvcc has ptxas check PTX that it does not assemble.
    outputs = [step.output] if step.output else []
    made = (one.output for one in bench.script.of_kind(Kind.DEVICE) if one.output in step.words)
    ptx = bench.read(source := next(made, None) or step.input(".ptx"))
    digest, stamps = files.digest(ptx), _stamps(bench, ptx)
    plain, stamped = bench.key(step, digest), bench.key(step, digest, stamps)
    reason = bench.why_not_stored(step)
    if not reason and (restored := bench.restore([stamped, plain] if stamps else [plain], step, outputs)):
        return Done(restored, Rung.PTX, dated=_dated(bench, ptx, outputs))
    finished = bench.run(step)
    if finished.status:
        return Done(finished, unstored=reason)
    dated = _dated(bench, ptx, outputs)
    # The PTX may be a source of the user's, and so be edited meanwhile.
    if not reason and _stamps(bench, ptx) == stamps and bench.read(source) == ptx:
        bench.store(stamped if dated else plain, step, finished, outputs)
    return Done(finished, unstored=reason, dated=dated)
