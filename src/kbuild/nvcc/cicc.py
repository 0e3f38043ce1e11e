"""Runs cicc for one target, unless the `tokens` or the `device-code` rung finds its result in the cache.

The `device-code` rung needs a probe, which is an extra run of cicc's front end (see `cicc_ir`).
"""

from __future__ import annotations

import functools
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from kbuild.cache.item import MultipartOutput
from kbuild.cuda import module_id
from kbuild.nvcc import cicc_ir, step_options, stub
from kbuild.nvcc.cicc_ir import Probe
from kbuild.nvcc.dryrun import Step, StepKind
from kbuild.nvcc.front_end_cache import FrontEndCache
from kbuild.nvcc.preprocessed import PreprocessedText
from kbuild.nvcc.rungs import Rung
from kbuild.nvcc.step_context import StepContext, StepResult
from kbuild.system import files
from kbuild.system.processes import Finished


class ProbePolicy(NamedTuple):
    """Decides when a probe is worth its time."""

    # A unit that has not been timed is worth a probe if its compile took this many times as long as its preprocessing.
    min_compile_ratio: float = 14
    # A unit that has been timed is probed if the probe took at most this share of the compile's time.
    # In ggml's history, about this share of the probes spare the compile.
    max_probe_share: float = 0.4


class _History(NamedTuple):
    """Records a unit's last real compile. The field names are stored in the cache."""

    compile_seconds: float  # of cicc and ptxas together
    holds_id: bool  # the outputs contain the module id
    probe_seconds: float | None = None  # None until the unit has been probed


class _Unprobed(NamedTuple):
    """Describes a compile whose text is kept, so that it is probed only if the unit is ever edited."""

    key: str  # under which its result is stored
    scope: Sequence[object]  # see `CiccStep._code_scope`
    printed_lines: int


def _printed_lines(finished: Finished) -> int:
    return (finished.stdout + finished.stderr).count(b"\n")


class CiccStep:
    """Runs one cicc step, or restores its outputs from the cache."""

    def __init__(self, context: StepContext, step: Step, policy: ProbePolicy) -> None:
        self._context = context
        self._step = step
        self._policy = policy
        self._text = context.text(step.input(".ii"))
        self._id_file = step.value(module_id.FILE) or ""
        self._generates_id = module_id.GENERATE in step.words
        self._is_lto = step_options.is_lto(step)
        self._stub_file = step.value(stub.OPTION) if context.script.of_kind(StepKind.HOST) else None
        outputs = [step.output, step.value("-olto"), self._stub_file]
        if self._generates_id and len(context.script.of_kind(StepKind.SPLIT, StepKind.DEVICE)) > 1:
            outputs.append(self._id_file)  # the other front ends read it
        self._outputs = [path for path in outputs if path]
        self._cache = FrontEndCache(context, step, self._outputs, records_lines=step_options.records_lines(step))
        self._compile_result: Finished | None = None
        self._stored_key = ""
        self._probe_result: Probe | None = None

    @functools.cached_property
    def _given_id(self) -> bytes | None:
        """Returns the module id that an earlier step wrote, or None if this step generates the id."""
        return None if self._generates_id else self._context.read(self._id_file)

    def _key(self, *inputs: object) -> str:
        return self._context.key(self._step, len(self._outputs), *inputs)

    def _outputs_hold_id(self) -> bool:
        """Tells whether the outputs may contain the module id. LTO's output cannot be searched, so it counts."""
        used_id = module_id.read(self._id_file)
        return self._is_lto or any(module_id.is_in(self._context.read(path), used_id) for path in self._outputs)

    def _can_move(self, text: PreprocessedText) -> bool:
        return text.can_move and not step_options.records_lines(self._step)

    def _probe_text(self, text: PreprocessedText) -> Probe:
        """Probes a text with a placeholder for the module id and, where it can, with no lines or paths."""
        if self._can_move(text):
            return cicc_ir.probe_anywhere(self._context, self._step, cicc_ir.with_every_branch(text.on_line_one()))
        return cicc_ir.probe(self._context, self._step, cicc_ir.with_every_branch(text.content), module_id.PLACEHOLDER)

    def _probe(self) -> Probe:
        if self._probe_result is None:
            self._probe_result = self._probe_text(self._text)
        return self._probe_result

    def _code_scope(self, held_id: bytes | None) -> list[object]:
        """Returns what a result depends on besides its IR. `held_id` is the module id in the outputs, if any."""
        context = self._context
        scope: list[object] = [None if self._can_move(self._text) else context.source_location(self._step)]
        if held_id is None:
            return scope
        scope.append(context.seed_for(self._step, held_id))
        if self._generates_id:
            # An id that cicc draws at random is as good as any other that it could have drawn.
            held_id = module_id.fixed_part(held_id)
        if context.can_replace_id(self._step):
            held_id = context.without_id_parts(held_id)
        return [*scope, os.fsdecode(held_id)]

    def _code_key(self, probe: Probe, scope: object) -> str:
        """Returns the key of the `device-code` rung."""
        stub_digest = self._stub_file and files.digest(stub.without_lines(probe.stub))
        return self._key("device code", probe.ir_digest, stub_digest, scope)

    @functools.cached_property
    def _history(self) -> _History | None:
        stored = self._context.cache.get(self._key("history"))
        return _History(**stored.facts) if stored else None

    def _record(self, history: _History) -> None:
        self._context.cache.put(self._key("history"), MultipartOutput(history._asdict()))

    def _probe_last_compile(self) -> None:
        """Probes the text of the unit's first compile, and stores that compile's result under its `device-code` key."""
        cache = self._context.cache
        stored = cache.get(self._key("unprobed"))
        if stored is None:
            return
        unprobed = _Unprobed(**stored.facts)
        result = cache.get(unprobed.key)
        # A probe that keeps the lines also keeps the folder, so it must run where that compile ran.
        if result is None or unprobed.scope[0] != self._code_scope(None)[0]:
            return
        probe = self._probe_text(PreprocessedText(stored.parts[0]))
        if probe.ir_digest and _printed_lines(probe.finished) == unprobed.printed_lines:
            cache.put(self._code_key(probe, unprobed.scope), result._replace(facts={**result.facts, "paths": []}))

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

    def _restore_by_device_code(self, history: _History) -> Finished | None:
        """Restores the outputs of a compile that had the same unoptimised IR. Returns None on a miss."""
        context = self._context
        probe = self._probe()
        if not probe.ir_digest:
            return None
        if history.probe_seconds is None:
            history = history._replace(probe_seconds=probe.finished.seconds)
            self._record(history)
            if self._is_probe_worthwhile(history):
                self._probe_last_compile()
        restored = context.restore([self._code_key(probe, self._code_scope(None))], self._step, self._outputs)
        used_id = module_id.PLACEHOLDER
        if not restored and (history.holds_id or not self._generates_id):
            used_id = self._given_id or self._probe_on_real_lines.module_id
            if used_id:
                restored = context.restore(
                    [self._code_key(probe, self._code_scope(used_id))], self._step, self._outputs
                )
        if not restored:
            return None
        # Diagnostics must name the real lines, so a unit that has some is probed again.
        diagnostics_probe = probe if probe.finished.is_silent else self._probe_on_real_lines
        if not diagnostics_probe.ir_digest:
            return None
        if not os.path.exists(self._id_file):
            files.write_atomically(self._id_file, used_id, sync=False)
        messages = diagnostics_probe.finished
        return restored.finished._replace(stdout=messages.stdout, stderr=messages.stderr)

    def run_cached(self) -> StepResult:
        """Tries the `tokens` rung and then the `device-code` rung, and runs cicc if both miss."""
        context = self._context
        step = self._step
        if not context.is_cached(step) or not self._id_file:
            return StepResult(context.run(step), unstored_reason=context.why_not_stored(step))

        restored = self._cache.restore()
        if restored and (not self._cache.ignored_lines(restored) or self._update_stub_lines()):
            return StepResult(restored.finished, Rung.TOKENS)

        history = None if self._is_lto else self._history
        if history and self._is_probe_worthwhile(history):
            finished = self._restore_by_device_code(history)
            if finished and self._update_stub_lines():
                self._cache.store(finished, holds_id=self._outputs_hold_id())
                return StepResult(finished, Rung.DEVICE_CODE)

        finished = context.run_front_end(step)
        if finished.status == 0:
            self._compile_result = finished
            self._stored_key = self._cache.store(finished, holds_id=self._outputs_hold_id())
        return StepResult(finished)

    def _is_probe_worthwhile(self, history: _History) -> bool:
        if history.probe_seconds is None:
            return True
        return history.probe_seconds <= self._policy.max_probe_share * history.compile_seconds

    def store_by_device_code(self, preprocessor_seconds: float, cudafe_seconds: float, ptxas_seconds: float) -> None:
        """Prepares the result of a real compile for the `device-code` rung, if that is likely to save time later.

        `cudafe_seconds` is 0 if the command has no host pass.
        """
        if self._compile_result is None or self._is_lto:
            return
        context = self._context
        history = _History(self._compile_result.seconds + ptxas_seconds, self._outputs_hold_id())
        scope = self._code_scope(module_id.read(self._id_file) if history.holds_id else None)
        printed_lines = _printed_lines(self._compile_result)
        if probe := self._probe_result:
            self._record(history._replace(probe_seconds=probe.finished.seconds if probe.ir_digest else math.inf))
            # A probe can reproduce the front end's diagnostics, but not the further ones that the optimiser prints.
            if probe.ir_digest and _printed_lines(probe.finished) == printed_lines:
                context.store(self._code_key(probe, scope), self._step, self._compile_result, self._outputs)
            return
        if self._history:
            is_worthwhile = self._is_probe_worthwhile(history._replace(probe_seconds=self._history.probe_seconds))
        else:
            is_heavy = history.compile_seconds >= self._policy.min_compile_ratio * preprocessor_seconds
            # cudafe++ is a front end too, so a probe would take about as long as it did.
            is_worthwhile = is_heavy and self._is_probe_worthwhile(history._replace(probe_seconds=cudafe_seconds))
        if is_worthwhile:
            unprobed = _Unprobed(self._stored_key, scope, printed_lines)
            context.cache.put(self._key("unprobed"), MultipartOutput(unprobed._asdict(), [self._text.content]))
            self._record(history)
