"""The steps of the host pass: cudafe++, and the host compiler on what that wrote."""

from __future__ import annotations

import json
import os
import re
from pathlib import Path

from kbuild.ladder import module_id, options, stub
from kbuild.ladder.rungs import Rung
from kbuild.ladder.script import NotUnderstood, Step
from kbuild.ladder.text import Text
from kbuild.ladder.workbench import Done, Workbench
from kbuild.system import files
from kbuild.system.processes import Finished

# The assembler reads the files that these name, and nothing lists them.
_READS_A_FILE = re.compile(rb'\.inc(?:bin|lude)\s*\\?"')


def _split_with_a_steady_id(bench: Workbench, step: Step, id_file: str, seed: str) -> Finished:
    """A random id would make every later step a miss, so the same one is drawn each time."""
    finished = bench.run(step)
    if finished.status or (steady := module_id.drawn(bench.read(id_file), seed.encode())) == bench.read(id_file):
        return finished
    Path(id_file).write_bytes(steady)
    return bench.run(step.without(module_id.GENERATE))


def split(bench: Workbench, step: Step, seed: str) -> Done:
    """`seed` tells this command from others on the same source, whose objects may be linked with its own."""
    id_file = step.value(module_id.FILE)
    if (reason := options.unknown(step)) or not id_file:
        return Done(bench.run(step), unstored=reason)
    outputs = [step.output, id_file]
    key = bench.key(step, files.digest(bench.read(step.input(".ii"))), bench.place(step), seed)
    if restored := bench.restore([key], step, outputs):
        return Done(restored, Rung.TOKENS)
    finished = _split_with_a_steady_id(bench, step, id_file, json.dumps([seed, bench.place(step)]))
    if finished.status == 0:
        bench.store(key, step, finished, outputs)
    return Done(finished)


def _key(bench: Workbench, step: Step) -> str | None:
    """The generated source includes the fatbin and some headers, so it is preprocessed to find out what it is."""
    whole = os.path.join(bench.scratch, "host.ii")
    finished = bench.run(step.without("-c").replaced("-o", whole).adding("-E"))
    if finished.status or not finished.is_silent:
        return None
    text = Text(bench.read(whole).replace(os.fsencode(bench.scratch), b""), with_names=False)
    os.unlink(whole)
    if _READS_A_FILE.search(text.content):
        return None
    if text.can_move and not options.records_lines(step):
        return bench.key(step, text.tokens, os.path.basename(step.input(".cpp")))
    return bench.key(step, files.digest(text.content), bench.place(step))


def _compile(bench: Workbench, step: Step) -> Finished:
    finished = bench.run(step)
    if stub.UNPLACED in finished.stdout + finished.stderr:
        raise NotUnderstood("the host compiler has something to say of a launch stub")
    return finished


def compile_generated(bench: Workbench, step: Step) -> Done:
    if (reason := options.unknown(step)) or not (key := _key(bench, step)):
        return Done(_compile(bench, step), unstored=reason or "the host code reads more than its text")
    if restored := bench.restore([key], step, [step.output]):
        return Done(restored, Rung.TOKENS)
    finished = _compile(bench, step)
    # Its diagnostics quote the source files, comments and all.
    if finished.status == 0 and finished.is_silent:
        bench.store(key, step, finished, [step.output])
    return Done(finished)
