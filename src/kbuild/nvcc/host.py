"""The steps of the host pass: cudafe++, and the host compiler on what that wrote."""

from __future__ import annotations

import os
from pathlib import Path

from kbuild.cuda import module_id
from kbuild.nvcc import host_reads, stub
from kbuild.nvcc.dryrun import NotUnderstood, Step
from kbuild.nvcc.host_reads import Reads
from kbuild.nvcc.preprocessed import Text
from kbuild.nvcc.rungs import Rung
from kbuild.nvcc.step_context import Done, Workbench
from kbuild.nvcc.step_options import records_lines
from kbuild.system import files
from kbuild.system.processes import Finished


def _split_with_a_steady_id(bench: Workbench, step: Step, id_file: str) -> Finished:
    """A random id would make every later step a miss, so the same one is drawn each time."""
    finished = bench.run(step)
    if finished.status or not module_id.is_random(drawn := bench.read(id_file)):
        return finished
    Path(id_file).write_bytes(module_id.drawn(drawn, bench.id_seed(step).encode()))
    return bench.run(step.without(module_id.GENERATE))


def split(bench: Workbench, step: Step) -> Done:
    id_file = step.value(module_id.FILE)
    if (reason := bench.why_not_stored(step)) or not id_file:
        return Done(bench.run(step), unstored=reason)
    outputs = [step.output, id_file]
    key = bench.key(step, files.digest(bench.read(step.input(".ii"))), bench.place(step))
    # The first key is for a unit whose id comes from its own code.
    if restored := bench.restore([key], step, outputs) or bench.restore([bench.seeded(key, step)], step, outputs):
        return Done(restored, Rung.TOKENS)
    finished = _split_with_a_steady_id(bench, step, id_file)
    if finished.status == 0:
        bench.store(
            bench.seeded(key, step) if module_id.is_random(bench.read(id_file)) else key, step, finished, outputs
        )
    return Done(finished)


def _preprocessed(bench: Workbench, step: Step) -> tuple[Text | None, Reads]:
    """The generated source includes the fatbin and some headers, so it is preprocessed to find out what it is."""
    path = os.path.join(bench.scratch, "host.ii")
    finished, reads = host_reads.preprocess(bench.run, host_reads.as_preprocessing(step, path))
    if finished.status:
        return None, Reads(None)
    text = Text(bench.read(path).replace(os.fsencode(bench.scratch), b""), with_names=False)
    os.unlink(path)
    if not bench.has_gnu_assembler(step) and host_reads.may_embed_a_file(text.content):
        return None, reads._replace(gap=host_reads.UNLISTED)
    return text if finished.is_silent else None, reads


def _key(bench: Workbench, step: Step, text: Text) -> str:
    if text.can_move and not records_lines(step):
        return bench.key(step, text.tokens, os.path.basename(step.input(".cpp")))
    return bench.key(step, files.digest(text.content), bench.place(step))


def compile_generated(bench: Workbench, step: Step) -> Done:
    text, reads = _preprocessed(bench, step)
    reason = bench.why_not_stored(step)
    key = _key(bench, step, text) if text and not reason else None
    if key and (restored := bench.restore([key], step, [step.output])):
        return Done(restored, Rung.TOKENS, reads=reads)
    if bench.has_gnu_assembler(step):
        finished, embedded = host_reads.assemble(bench.run, step, bench.cwd)
    else:
        finished, embedded = bench.run(step), Reads(())
    if stub.UNPLACED in finished.stdout + finished.stderr:
        raise NotUnderstood("the host compiler has something to say of a launch stub")
    # Its diagnostics quote the source files, comments and all.
    if key and finished.status == 0 and finished.is_silent and not embedded.paths:
        bench.store(key, step, finished, [step.output])
    return Done(finished, unstored=reason, reads=host_reads.joined(reads, embedded))
