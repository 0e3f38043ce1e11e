"""Runs cicc's front end alone, for its unoptimised IR."""

from __future__ import annotations

import os
import re
import tempfile
from pathlib import Path
from typing import NamedTuple

from kbuild.cuda import module_id
from kbuild.nvcc import stub
from kbuild.nvcc.dryrun import Step
from kbuild.nvcc.step_context import Workbench
from kbuild.system import files, scratch
from kbuild.system.processes import Finished

# LTO's IR will not do: it has been tidied, and code that is lost there can still change what the optimiser makes.
# Spelled so, the option reaches libnvvm alone, and the front end takes all of CUDA and not just what OptiX does.
_STOP_AT_THE_IR = ("-O0", "--Xlibnvvm=--emit-optix-ir")
# Even at -O0 it inlines, and loses `__restrict__` that way. Each of its two optimisers is stopped by another option.
_NO_PASS_BEFORE_100 = ("--Xopt=-opt-bisect-limit=0",)
_NO_PASS_FROM_100 = ("-disable-allopts",)
_SKIPPED_A_PASS = re.compile(rb"^BISECT: .*\n", re.M)
_WRITTEN = ("-o", stub.OPTION, "--gen_c_file_name", "--gen_device_file_name", module_id.FILE)
# From sm_100 on these are answered even so, and the branch that the optimiser would have taken is dropped.
_ASKS_THE_OPTIMISER = re.compile(rb"__builtin_(?:(constant_p)|(?:dynamic_)?object_size)\b")
_VEIL = b"""template <class T> struct __kbuild_veil { T value; \
__attribute__((host, device)) constexpr __kbuild_veil(T given) : value(given) {} \
__attribute__((host, device)) constexpr operator T() const { return value; } };"""


class Probe(NamedTuple):
    finished: Finished
    code: str = ""  # a digest of the IR; empty if the front end failed
    stub: bytes = b""
    module_id: bytes = b""


def _behind_the_veil(call: re.Match[bytes]) -> bytes:
    result = b"int" if call[1] else b"unsigned long"
    return b"(%s)(__kbuild_veil<%s>)%s" % (result, result, call[0])


def with_every_branch(text: bytes) -> bytes:
    """It means the same, but only the optimiser can see through the calls that it adds."""
    veiled, count = _ASKS_THE_OPTIMISER.subn(_behind_the_veil, text)
    marker, _, rest = veiled.partition(b"\n")
    return b"\n".join([marker, _VEIL, marker, rest]) if count else text


def probe(bench: Workbench, step: Step, text: bytes, given_id: bytes | None, cwd: str = "") -> Probe:
    """It writes none of the step's own files. With no id, the front end makes one."""
    with tempfile.TemporaryDirectory(dir=bench.scratch) as folder:
        source = step.input(".ii")
        for option in _WRITTEN:
            step = step.replaced(option, os.path.join(folder, os.path.basename(step.value(option) or "")))
        own = os.path.join(folder, os.path.basename(source))
        step = step._replace(words=tuple(own if word == source else word for word in step.words))
        id_file, stub_file = step.value(module_id.FILE) or "", step.value(stub.OPTION) or ""
        Path(own).write_bytes(text)
        if given_id is not None:
            Path(id_file).write_bytes(given_id)
            step = step.without(module_id.GENERATE)
        no_pass = _NO_PASS_FROM_100 if re.search(r"\d{3}", step.value("-arch") or "") else _NO_PASS_BEFORE_100
        finished = bench.run(step.adding(*_STOP_AT_THE_IR, *no_pass), cwd)
        finished = finished._replace(stderr=_SKIPPED_A_PASS.sub(b"", finished.stderr))
        code = finished.status == 0 and files.digest_of(step.output)
        if not code or not scratch.has_room(folder):
            return Probe(finished)
        written = bench.read(stub_file).replace(os.fsencode(folder), os.fsencode(bench.scratch)) if stub_file else b""
        return Probe(finished, code, written, module_id.read(id_file))


def probe_anywhere(bench: Workbench, step: Step, text: bytes) -> Probe:
    """Probes with nothing that tells one checkout from another. The IR holds the working directory too."""
    for option in ("--orig_src_file_name", "--orig_src_path_name"):
        step = step.replaced(option, os.path.basename(step.value(option) or ""))
    return probe(bench, step, text, module_id.PLACEHOLDER, os.sep)
