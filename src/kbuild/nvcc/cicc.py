"""Runs cicc for one target, unless the `tokens` or the `device-code` rung finds its result in the cache.

The `device-code` rung needs a probe, which is an extra run of cicc's front end (see `cicc_ir`).
"""

from __future__ import annotations

import functools
import math
import os
from pathlib import Path
from typing import NamedTuple

from kbuild.cache.item import MultipartOutput
from kbuild.cuda import module_id
from kbuild.nvcc import cicc_ir, step_options, stub
from kbuild.nvcc.cicc_ir import Probe
from kbuild.nvcc.dryrun import Step, StepKind
from kbuild.nvcc.preprocessed import PreprocessedText
from kbuild.nvcc.rungs import Rung
from kbuild.nvcc.step_context import StepContext, StepResult
from kbuild.system import files
from kbuild.system.processes import Finished


class ProbePolicy(NamedTuple):
    """Decides when a probe is worth its time."""

    # A unit that has not been timed is probed if its compile took this many times as long as its preprocessing.
    min_compile_ratio: float = 14
    # A unit that has been timed is probed if the probe took at most this share of the compile's time.
    max_probe_share: float = 0.6


class _Timing(NamedTuple):
    """Records how long a unit's last compile took. The field names are stored in the cache."""

    front_end: float  # the probe's seconds
    whole: float  # the seconds of cicc and ptxas together
    holds_id: bool  # the outputs contain the module id


def _printed_lines(finished: Finished) -> int:
    return (finished.stdout + finished.stderr).count(b"\n")


class CiccStep:
    """Runs one cicc step, or restores its outputs from the cache."""

    def __init__(self, context: StepContext, step: Step, policy: ProbePolicy) -> None:
        self._context = context
        self._step = step
        self._policy = policy
        self._text = PreprocessedText(context.read(step.input(".ii")))
        self._can_move = self._text.can_move and not step_options.records_lines(step)
        self._id_file = step.value(module_id.FILE) or ""
        self._generates_id = module_id.GENERATE in step.words
        self._is_lto = step_options.is_lto(step)
        self._stub_file = step.value(stub.OPTION) if context.script.of_kind(StepKind.HOST) else None
        outputs = [step.output, step.value("-olto"), self._stub_file]
        if self._generates_id and len(context.script.of_kind(StepKind.DEVICE)) > 1:
            outputs.append(self._id_file)  # the other targets' steps read it
        self._outputs = [path for path in outputs if path]
        self._compile_result: Finished | None = None
        self._probe_result: Probe | None = None

    @functools.cached_property
    def _given_id(self) -> bytes | None:
        """Returns the module id that an earlier step wrote, or None if this step generates the id."""
        return None if self._generates_id else self._context.read(self._id_file)

    @functools.cached_property
    def _unit_seed(self) -> str:
        """Returns a part of the key that keeps units which may be linked together from sharing a random module id."""
        if self._generates_id and step_options.is_relocatable(self._step):
            return self._context.id_seed(self._step)
        return ""

    def _key(self, *inputs: object) -> str:
        return self._context.key(self._step, len(self._outputs), *inputs)

    def _outputs_hold_id(self) -> bool:
        """Tells whether the outputs may contain the module id. LTO's output cannot be searched, so it counts."""
        used_id = module_id.read(self._id_file)
        return self._is_lto or any(module_id.is_in(self._context.read(path), used_id) for path in self._outputs)

    @functools.cached_property
    def _text_keys(self) -> list[str]:
        """Returns the cache keys to try, from the most specific to the least.

        They stand for this exact text, for these tokens at this location, and for these tokens anywhere. Text that
        depends on its line numbers has only the first.
        """
        location = [self._context.source_location(self._step), os.fsdecode(self._given_id or b""), self._unit_seed]
        exact_key = self._key("text", files.digest(self._text.content), location)
        if not self._can_move:
            return [exact_key]
        return [exact_key, self._key("tokens", self._text.tokens, location), self._key("tokens", self._text.tokens)]

    def _widest_text_key(self, finished: Finished) -> str:
        """Returns the least specific of the text keys for which this result is valid."""
        # Diagnostics name lines, so a result that has some is valid only for the exact text.
        if not self._can_move or not finished.is_silent:
            return self._text_keys[0]
        _, key_at_this_location, key_anywhere = self._text_keys
        return key_at_this_location if self._outputs_hold_id() else key_anywhere

    def _store_by_text(self, finished: Finished) -> None:
        self._context.store(self._widest_text_key(finished), self._step, finished, self._outputs)

    def _probe(self) -> Probe:
        """Probes the unit once, with a placeholder for the module id and, where it can, with no lines or paths."""
        if self._probe_result is not None:
            return self._probe_result
        if self._can_move:
            text = cicc_ir.with_every_branch(self._text.on_line_one())
            self._probe_result = cicc_ir.probe_anywhere(self._context, self._step, text)
        else:
            text = cicc_ir.with_every_branch(self._text.content)
            self._probe_result = cicc_ir.probe(self._context, self._step, text, module_id.PLACEHOLDER)
        return self._probe_result

    def _code_key(self, held_id: bytes | None) -> str:
        """Returns the key of the `device-code` rung. `held_id` is the module id in the outputs, if they hold one."""
        probe = self._probe()
        if held_id is None:
            id_part = None
        elif self._generates_id:
            # An id that cicc draws at random is as good as any other that it could have drawn.
            id_part = os.fsdecode(module_id.fixed_part(held_id))
        else:
            id_part = os.fsdecode(held_id)
        seed = self._unit_seed if held_id and module_id.is_random(held_id) else ""
        location = None if self._can_move else self._context.source_location(self._step)
        stub_digest = self._stub_file and files.digest(stub.without_lines(probe.stub))
        return self._key("device code", probe.ir_digest, stub_digest, id_part, seed, location)

    @functools.cached_property
    def _timing(self) -> _Timing | None:
        stored = self._context.cache.get(self._key("timing"))
        return _Timing(**stored.facts) if stored else None

    @functools.cached_property
    def _probe_on_real_lines(self) -> Probe:
        """Probes the unchanged text, to get the real module id, the stub's lines and the diagnostics."""
        return cicc_ir.probe(self._context, self._step, self._text.content, self._given_id)

    def _host_records_stub_lines(self, stub_file: str) -> bool:
        """Tells whether the host compiler includes this stub and puts line numbers in the object."""
        script = self._context.script
        name = os.path.basename(stub_file)
        is_included = any(step.value(stub.OPTION) == name for step in script.of_kind(StepKind.SPLIT))
        return is_included and any(map(step_options.records_lines, script.of_kind(StepKind.HOST)))

    def _update_stub_lines(self) -> bool:
        """Replaces the outdated line markers in a restored stub, and tells whether the stub is usable.

        Only debug information needs the current lines. Getting them takes a probe, which may fail.
        """
        if not self._stub_file:
            return True
        restored = self._context.read(self._stub_file)
        if not stub.has_lines(restored):
            return True
        if self._host_records_stub_lines(self._stub_file):
            updated = self._probe_on_real_lines.stub
        else:
            updated = stub.without_lines(restored)
        Path(self._stub_file).write_bytes(updated)
        return bool(updated)

    def _restore_by_device_code(self, timing: _Timing) -> Finished | None:
        """Restores the outputs of a compile that had the same unoptimised IR. Returns None on a miss."""
        probe = self._probe()
        if not probe.ir_digest:
            return None
        restored = self._context.restore([self._code_key(None)], self._step, self._outputs)
        used_id = module_id.PLACEHOLDER
        if not restored and (timing.holds_id or not self._generates_id):
            used_id = self._given_id or self._probe_on_real_lines.module_id
            if used_id:
                restored = self._context.restore([self._code_key(used_id)], self._step, self._outputs)
        if not restored:
            return None
        # Diagnostics must name the real lines, so a unit that has some is probed again.
        diagnostics_probe = probe if probe.finished.is_silent else self._probe_on_real_lines
        if not diagnostics_probe.ir_digest:
            return None
        if not os.path.exists(self._id_file):
            files.write_atomically(self._id_file, used_id, sync=False)
        return restored._replace(stdout=diagnostics_probe.finished.stdout, stderr=diagnostics_probe.finished.stderr)

    def run_cached(self) -> StepResult:
        """Tries the `tokens` rung and then the `device-code` rung, and runs cicc if both miss."""
        context = self._context
        step = self._step
        reason = context.why_not_stored(step)
        if reason or not self._id_file or step_options.is_debug(step):
            return StepResult(context.run(step), unstored_reason=reason)

        restored = context.restore(self._text_keys, step, self._outputs)
        if restored and self._update_stub_lines():
            return StepResult(restored, Rung.TOKENS)

        timing = None if self._is_lto else self._timing
        if timing and self._is_probe_worthwhile(timing):
            restored = self._restore_by_device_code(timing)
            if restored and self._update_stub_lines():
                self._store_by_text(restored)
                return StepResult(restored, Rung.DEVICE_CODE)

        finished = context.run(step)
        if finished.status == 0:
            self._compile_result = finished
            self._store_by_text(finished)
        return StepResult(finished)

    def _is_probe_worthwhile(self, timing: _Timing) -> bool:
        return timing.front_end <= self._policy.max_probe_share * timing.whole

    def _should_store_by_device_code(self, compile_seconds: float, preprocessor_seconds: float) -> bool:
        if self._probe_result:
            return True  # the probe has run already, so storing costs little
        if self._timing:
            return self._is_probe_worthwhile(self._timing._replace(whole=compile_seconds))
        return compile_seconds >= self._policy.min_compile_ratio * preprocessor_seconds

    def store_by_device_code(self, preprocessor_seconds: float, ptxas_seconds: float) -> None:
        """Stores the result of a real compile for the `device-code` rung, if that is likely to save time later."""
        if self._compile_result is None or self._is_lto:
            return
        compile_seconds = self._compile_result.seconds + ptxas_seconds
        if not self._should_store_by_device_code(compile_seconds, preprocessor_seconds):
            return
        probe = self._probe()
        holds_id = self._outputs_hold_id()
        used_id = module_id.read(self._id_file)
        probe_seconds = probe.finished.seconds if probe.ir_digest else math.inf
        timing = _Timing(probe_seconds, compile_seconds, holds_id)
        self._context.cache.put(self._key("timing"), MultipartOutput(timing._asdict()))
        # A probe can reproduce the front end's diagnostics, but not the further ones that the optimiser prints.
        if probe.ir_digest and _printed_lines(probe.finished) == _printed_lines(self._compile_result):
            key = self._code_key(used_id if holds_id else None)
            self._context.store(key, self._step, self._compile_result, self._outputs)
