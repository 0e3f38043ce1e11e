"""Runs the host compiler so that it and its assembler list the files that they read."""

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
UNLISTED_READ_REASON = "its assembly code reads a file that no tool lists"


class Reads(NamedTuple):
    """Lists the files that a tool read."""

    paths: tuple[str, ...] | None  # None if the tool did not say
    gap: str = ""  # describes any further input that cannot be listed, such as the time of day


def joined(first: Reads, second: Reads) -> Reads:
    """Combines two lists of files. If either is unknown, so is the result."""
    gap = first.gap or second.gap
    if first.paths is None or second.paths is None:
        return Reads(None, gap)
    return Reads(tuple(dict.fromkeys(first.paths + second.paths)), gap)


def _holds_current_time(text: bytes, started: float) -> bool:
    """Tells whether the text holds the value of `__DATE__` or `__TIME__`.

    It looks for the values, because a macro's name can be put together by token pasting.
    """
    moments = [time.localtime(moment) for moment in (started, time.time())]
    months = ["Jan", "Feb", "Mar", "Apr", "May", "Jun", "Jul", "Aug", "Sep", "Oct", "Nov", "Dec"]
    marks = {f'"{months[now.tm_mon - 1]} {now.tm_mday:2} {now.tm_year}"' for now in moments}
    marks |= {time.strftime('"%H:%M:', now) for now in moments}
    return any(mark.encode() in text for mark in marks)


def preprocess(run: Run, step: Step) -> tuple[Finished, Reads]:
    """Runs a preprocessing step, and lists the files that it read."""
    depfile_path = f"{step.output}.deps"
    started = time.time()
    finished = run(step.adding("-MD", "-MF", depfile_path))
    is_dated = finished.status == 0 and _holds_current_time(files.read_file(step.output, limit=None), started)
    return finished, Reads(depfile.read(depfile_path), "it uses the time of day" if is_dated else "")


def as_preprocessing(step: Step, output: str) -> Step:
    """Turns a compile step into one that writes the preprocessed text to `output`."""
    return step.without("-c").replaced("-o", output).adding("-E")


def may_embed_a_file(text: bytes) -> bool:
    """Looks for the assembler's directives that read a file, in text whose strings are not yet joined."""
    return bool(_READS_A_FILE.search(_BETWEEN_LITERALS.sub(b"", text)))


def assemble(run: Run, step: Step, cwd: str) -> tuple[Finished, Reads]:
    """Compiles with the GNU assembler, which lists what `.incbin` and `.include` made it read."""
    depfile_path = f"{step.output}.assembled"
    finished = run(step.adding("-Xassembler", "--MD", "-Xassembler", depfile_path))
    # The list also has gcc's temporary file, and the bare name in each `.file` directive.
    listed_paths = depfile.read(depfile_path) or ()
    paths = (path for path in listed_paths if os.path.isfile(os.path.join(cwd, path)))
    return finished, Reads(tuple(path for path in paths if path != os.path.basename(step.source)))


def compile_source(run: Run, step: Step, cwd: str, *, has_gnu_assembler: bool) -> tuple[Finished, Reads]:
    """Compiles a source that nvcc's front end has not seen, and lists the files that were read."""
    depfile_path = f"{step.output}.deps"
    if has_gnu_assembler:
        finished, embedded = assemble(run, step.adding("-MD", "-MF", depfile_path), cwd)
        return finished, joined(Reads(depfile.read(depfile_path)), embedded)
    finished = run(step.adding("-MD", "-MF", depfile_path))
    if finished.status:
        return finished, Reads(depfile.read(depfile_path))
    # Other assemblers do not list what they read, so the text is searched for directives that read a file.
    text_path = f"{step.output}.ii"
    preprocessing = run(as_preprocessing(step, text_path))
    is_unsure = preprocessing.status != 0 or may_embed_a_file(files.read_file(text_path, limit=None))
    return finished, Reads(depfile.read(depfile_path), UNLISTED_READ_REASON if is_unsure else "")
