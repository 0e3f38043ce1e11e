"""Packs a step of cicc or ptxas so that another machine with the same toolkit can run it, and runs it there."""

from __future__ import annotations

import os
import time
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

from kbuild.cuda import module_id
from kbuild.nvcc import step_options, validation
from kbuild.nvcc.costs import Cost, input_size
from kbuild.nvcc.dryrun import Step, StepKind
from kbuild.nvcc.preprocessed import PreprocessedText
from kbuild.nvcc.toolkits import variables
from kbuild.nvcc.toolkits.toolkit import Toolkit
from kbuild.system import memory, scratch
from kbuild.system.processes import Finished, Processes

# A lighter step is not worth the connection.
_LEAST_SECONDS = 1.5
_LEAST_PTX_BYTES = 100 << 10
_UNUSED_OUTPUTS = (".cudafe1.c", ".cudafe1.gpu")


class StepOrder(NamedTuple):
    """Holds a step and its input files. Its words name the client's scratch folder."""

    is_cicc: bool
    words: tuple[str, ...]
    scratch: str
    environment: dict[str, str]
    inputs: dict[str, bytes]  # compressed
    expected: Cost


class StepReply(NamedTuple):
    finished: Finished
    outputs: dict[str, bytes]  # compressed
    wall_seconds: float


# It has a worker run the step, and returns None if none did.
Sender = Callable[[StepOrder], StepReply | None]


def is_worth_sending(step: Step, expected: Cost) -> bool:
    """Tells whether the step is heavy, and needs nothing of this machine but its input."""
    if step.kind not in (StepKind.DEVICE, StepKind.ASSEMBLE):
        return False
    if step_options.is_opaque(step) or step_options.is_lto(step) or step_options.unknown_option_reason(step):
        return False
    if expected.seconds is not None:
        return expected.seconds >= _LEAST_SECONDS
    return step.kind is StepKind.DEVICE or input_size(step) >= _LEAST_PTX_BYTES


def order_for(step: Step, folder: str, environment: Mapping[str, str], expected: Cost) -> StepOrder | None:
    """Packs the step. Returns None if its result would depend on the machine that runs it."""
    paths = [word for word in step.words[1:] if word.startswith(folder + os.sep)]
    if step.kind is StepKind.DEVICE:
        inputs = [step.input(".ii")]
        if module_id.GENERATE not in step.words:
            inputs.append(step.value(module_id.FILE) or "")
    else:
        inputs = [word for word in step.words if word.endswith(".ptx")]
    if not inputs or not set(inputs) <= set(paths):
        return None
    contents = {os.path.relpath(path, folder): Path(path).read_bytes() for path in inputs}
    main_input = next(iter(contents.values()))
    # A line table has the working directory before a relative path, and ptxas may add each source's time.
    if step.kind is StepKind.ASSEMBLE and b"\t.file\t" in main_input:
        return None
    if step.kind is StepKind.DEVICE and step_options.records_lines(step) and _has_a_relative_path(main_input):
        return None
    settings = variables.values_of((*variables.SHAPING, *variables.FOR_MESSAGES), environment)
    compressed = {name: zlib.compress(content, 1) for name, content in contents.items()}
    return StepOrder(step.kind is StepKind.DEVICE, step.words[1:], folder, settings, compressed, expected)


def _has_a_relative_path(text: bytes) -> bool:
    return not all(path.startswith((b"/", b"<")) for path in PreprocessedText(text).paths)


def unpack(reply: StepReply, order: StepOrder) -> bool:
    """Writes a worker's outputs, and tells whether they are usable. Only files that the step names are written."""
    outputs = {os.path.join(order.scratch, name): zlib.decompress(content) for name, content in reply.outputs.items()}
    if reply.finished.status or not outputs.keys() <= set(order.words):
        return False
    if not all(validation.is_complete(path, content) for path, content in outputs.items()):
        return False
    for path, content in outputs.items():
        Path(path).write_bytes(content)
    return True


def carry_out(order: StepOrder, toolkit: Toolkit, processes: Processes) -> StepReply:
    """Runs an order on this machine, within its memory budget."""
    program = toolkit.root / "nvvm/bin/cicc" if order.is_cicc else toolkit.ptxas
    started_at = time.monotonic()
    with scratch.folder() as folder:
        words = [word.replace(order.scratch, folder) for word in order.words]
        paths = [Path(word) for word in words if word.startswith(folder + os.sep)]
        for path in paths:
            path.parent.mkdir(exist_ok=True)
            if (name := os.path.relpath(path, folder)) in order.inputs:
                path.write_bytes(zlib.decompress(order.inputs[name]))
        libdevice = str(toolkit.root / "nvvm/libdevice")
        environment = {**order.environment, "NVVMIR_LIBRARY_DIR": libdevice, "TMPDIR": folder}
        finished = memory.run_within_budget(
            lambda watch: processes.run([str(program), *words], folder, environment, watch),
            order.expected.peak_bytes,
            lambda: processes.cancelled,
        )

        def for_the_client(content: bytes) -> bytes:
            return content.replace(os.fsencode(folder), os.fsencode(order.scratch))

        outputs = {}
        for path in paths:
            name = os.path.relpath(path, folder)
            if path.exists() and name not in order.inputs and not name.endswith(_UNUSED_OUTPUTS):
                content = path.read_bytes()
                outputs[name] = zlib.compress(for_the_client(content) if name.endswith(".c") else content, 1)
        status = finished.status if scratch.has_room(folder) else -1
        finished = finished._replace(
            status=status, stdout=for_the_client(finished.stdout), stderr=for_the_client(finished.stderr)
        )
    return StepReply(finished, outputs, time.monotonic() - started_at)
