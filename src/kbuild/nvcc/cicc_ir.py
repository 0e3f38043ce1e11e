"""Runs cicc's front end alone, to get its unoptimised IR. Such a run is called a *probe*."""

from __future__ import annotations

import os
import re
import tempfile
from pathlib import Path
from typing import NamedTuple

from kbuild.cuda import module_id
from kbuild.nvcc import stub
from kbuild.nvcc.dryrun import Step
from kbuild.nvcc.preprocessed import PreprocessedText
from kbuild.nvcc.step_context import StepContext
from kbuild.system import files, scratch
from kbuild.system.processes import Finished

# LTO's IR will not do: it has been tidied, and code that is lost there can still change what the optimiser makes.
# Spelled so, the option reaches libnvvm alone, and the front end takes all of CUDA and not just what OptiX does.
_STOP_AT_THE_IR = ("-O0", "--Xlibnvvm=--emit-optix-ir")
# Even at -O0 it inlines, and loses `__restrict__` that way. Each of its two optimisers is stopped by another option.
_NO_PASS_BEFORE_100 = ("--Xopt=-opt-bisect-limit=0",)
_NO_PASS_FROM_100 = ("-disable-allopts",)
_SKIPPED_PASS_MESSAGE = re.compile(rb"^BISECT: .*\n", re.M)
_OUTPUT_OPTIONS = ("-o", stub.OPTION, "--gen_c_file_name", "--gen_device_file_name", module_id.FILE)
# From sm_100 on, these builtins are evaluated even with no passes. That drops the branch that the optimiser would take.
_OPTIMISER_BUILTIN = re.compile(rb"__builtin_(?:(constant_p)|(?:dynamic_)?object_size)\b")
# A value that passes through this wrapper is unchanged, but only the optimiser can tell.
_OPAQUE_WRAPPER = b"""template <class T> struct __kbuild_veil { T value; \
__attribute__((host, device)) constexpr __kbuild_veil(T given) : value(given) {} \
__attribute__((host, device)) constexpr operator T() const { return value; } };"""


class Probe(NamedTuple):
    """Holds what one run of the front end produced."""

    finished: Finished
    ir_digest: str = ""  # empty if the front end failed
    stub: bytes = b""
    module_id: bytes = b""


def _wrap_builtin(call: re.Match[bytes]) -> bytes:
    result_type = b"int" if call[1] else b"unsigned long"
    return b"(%s)(__kbuild_veil<%s>)%s" % (result_type, result_type, call[0])


def with_every_branch(text: bytes) -> bytes:
    """Wraps the builtins that depend on the optimiser, so that the IR keeps every branch that tests them.

    The text means the same, but only the optimiser can see through the added calls.
    """
    wrapped, count = _OPTIMISER_BUILTIN.subn(_wrap_builtin, text)
    marker, _, rest = wrapped.partition(b"\n")
    return b"\n".join([marker, _OPAQUE_WRAPPER, marker, rest]) if count else text


def _in_folder(step: Step, folder: str) -> tuple[Step, str]:
    """Moves the step's input and its outputs into the folder. Returns the new step and the path of its input."""
    source = step.input(".ii")
    for option in _OUTPUT_OPTIONS:
        step = step.replaced(option, os.path.join(folder, os.path.basename(step.value(option) or "")))
    new_source = os.path.join(folder, os.path.basename(source))
    words = tuple(new_source if word == source else word for word in step.words)
    return step._replace(words=words), new_source


def probe(context: StepContext, step: Step, text: bytes, given_id: bytes | None, cwd: str = "") -> Probe:
    """Runs the front end on the text, and writes none of the step's own files.

    If `given_id` is None, the front end generates a module id.
    """
    with tempfile.TemporaryDirectory(dir=context.scratch) as folder:
        step, source = _in_folder(step, folder)
        id_file = step.value(module_id.FILE) or ""
        stub_file = step.value(stub.OPTION) or ""
        Path(source).write_bytes(text)
        if given_id is not None:
            Path(id_file).write_bytes(given_id)
            step = step.without(module_id.GENERATE)
        no_pass = _NO_PASS_FROM_100 if re.search(r"\d{3}", step.value("-arch") or "") else _NO_PASS_BEFORE_100
        finished = context.run_front_end(step.adding(*_STOP_AT_THE_IR, *no_pass), PreprocessedText(text), cwd)
        finished = finished._replace(stderr=_SKIPPED_PASS_MESSAGE.sub(b"", finished.stderr))
        ir_digest = files.digest_of(step.output) if finished.status == 0 else None
        if not ir_digest or not scratch.has_room(folder):
            return Probe(finished)
        stub_text = b""
        if stub_file:
            stub_text = context.read(stub_file).replace(os.fsencode(folder), os.fsencode(context.scratch))
        return Probe(finished, ir_digest, stub_text, module_id.read(id_file))


def probe_anywhere(context: StepContext, step: Step, text: bytes) -> Probe:
    """Probes with nothing that tells one checkout from another. It runs in `/`, as the IR holds the working folder."""
    for option in ("--orig_src_file_name", "--orig_src_path_name"):
        step = step.replaced(option, os.path.basename(step.value(option) or ""))
    return probe(context, step, text, module_id.PLACEHOLDER, os.sep)
