"""Runs the host compiler so that it, and its assembler, say what they read."""

from __future__ import annotations

import os
import re
import time
from collections.abc import Callable
from typing import NamedTuple

from kbuild.nvcc import depfile
from kbuild.nvcc.dryrun import Step
from kbuild.system import files
from kbuild.system.processes import Finished

Run = Callable[[Step], Finished]

_BETWEEN_LITERALS = re.compile(rb'"(?:\s|\n#[^\n]*)*"')
_READS_A_FILE = re.compile(rb'\.(?:incbin|include(?:\s|\\t)*\\?["\\])', re.I)
UNLISTED = "its assembly code reads a file that no tool lists"


class Reads(NamedTuple):
    paths: tuple[str, ...] | None  # None if the tool did not say
    gap: str = ""  # what else it used, which no list can hold


def joined(first: Reads, second: Reads) -> Reads:
    paths = None if first.paths is None or second.paths is None else tuple(dict.fromkeys(first.paths + second.paths))
    return Reads(paths, first.gap or second.gap)


def _shows_the_clock(text: bytes, started: float) -> bool:
    """Finds what `__DATE__` or `__TIME__` would have become, however the macro's name was put together."""
    moments = [time.localtime(moment) for moment in (started, time.time())]
    months = ["Jan", "Feb", "Mar", "Apr", "May", "Jun", "Jul", "Aug", "Sep", "Oct", "Nov", "Dec"]
    marks = {f'"{months[now.tm_mon - 1]} {now.tm_mday:2} {now.tm_year}"' for now in moments}
    marks |= {time.strftime('"%H:%M:', now) for now in moments}
    return any(mark.encode() in text for mark in marks)


def preprocess(run: Run, step: Step) -> tuple[Finished, Reads]:
    listed, started = f"{step.output}.deps", time.time()
    finished = run(step.adding("-MD", "-MF", listed))
    is_dated = finished.status == 0 and _shows_the_clock(files.read_file(step.output, limit=None), started)
    return finished, Reads(depfile.read(listed), "it uses the time of day" if is_dated else "")


def as_preprocessing(step: Step, output: str) -> Step:
    return step.without("-c").replaced("-o", output).adding("-E")


def may_embed_a_file(text: bytes) -> bool:
    """Looks for the assembler's directives that read a file, in text whose strings are not yet joined."""
    return bool(_READS_A_FILE.search(_BETWEEN_LITERALS.sub(b"", text)))


def assemble(run: Run, step: Step, cwd: str) -> tuple[Finished, Reads]:
    """Compiles with the GNU assembler, which lists what `.incbin` and `.include` made it read."""
    listed = f"{step.output}.assembled"
    finished = run(step.adding("-Xassembler", "--MD", "-Xassembler", listed))
    # The list also has gcc's temporary file, and the bare name in each `.file` directive.
    paths = (path for path in depfile.read(listed) or () if os.path.isfile(os.path.join(cwd, path)))
    return finished, Reads(tuple(path for path in paths if path != os.path.basename(step.source)))


def compile_source(run: Run, step: Step, cwd: str, *, has_gnu_assembler: bool) -> tuple[Finished, Reads]:
    """Compiles a source that nvcc's front end has not seen."""
    listed = f"{step.output}.deps"
    if has_gnu_assembler:
        finished, embedded = assemble(run, step.adding("-MD", "-MF", listed), cwd)
        return finished, joined(Reads(depfile.read(listed)), embedded)
    finished, text = run(step.adding("-MD", "-MF", listed)), f"{step.output}.ii"
    if finished.status:
        return finished, Reads(depfile.read(listed))
    is_unsure = run(as_preprocessing(step, text)).status or may_embed_a_file(files.read_file(text, limit=None))
    return finished, Reads(depfile.read(listed), UNLISTED if is_unsure else "")
