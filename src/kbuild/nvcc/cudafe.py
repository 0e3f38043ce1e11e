"""Runs cudafe++, which splits the host code from the device code, unless its result is in the cache."""

from __future__ import annotations

from pathlib import Path

from kbuild.cuda import module_id
from kbuild.nvcc import step_options
from kbuild.nvcc.dryrun import Step, StepKind
from kbuild.nvcc.front_end_cache import FrontEndCache
from kbuild.nvcc.rungs import Rung
from kbuild.nvcc.step_context import StepContext, StepResult
from kbuild.system.processes import Finished


class CudafeStep:
    """Runs one cudafe++ step, or restores its outputs from the cache."""

    def __init__(self, context: StepContext, step: Step) -> None:
        self._context = context
        self._step = step
        self._id_file = step.value(module_id.FILE) or ""
        host_steps = context.script.of_kind(StepKind.HOST)
        has_placed_asserts = context.text(step.input(".ii")).has_placed_asserts
        # Whether the line numbers matter depends on whether the host compiler warns, and so on its options.
        self._cache = FrontEndCache(
            context,
            step,
            [step.output, self._id_file],
            records_lines=has_placed_asserts or any(map(step_options.records_lines, host_steps)),
            extra=list(map(context.key, host_steps)),
        )
        self._unstored_result: Finished | None = None
        self.may_have_old_lines = False

    def _run_with_repeatable_id(self) -> Finished:
        """Runs cudafe++. If it draws a random module id, runs it again with an id that is the same each time.

        A random id would make every later step a cache miss.
        """
        context = self._context
        finished = context.run_front_end(self._step)
        if finished.status:
            return finished
        generated_id = context.read(self._id_file)
        if module_id.GENERATE not in self._step.words or not module_id.is_random(generated_id):
            return finished
        repeatable_id = module_id.fixed_part(generated_id) + context.id_parts[1]
        Path(self._id_file).write_bytes(repeatable_id)
        output = context.read(self._step.output)
        if output.count(generated_id) == 1 and finished.is_silent and not step_options.is_relocatable(self._step):
            # The id stands only in the macro that names the anonymous namespace.
            Path(self._step.output).write_bytes(output.replace(generated_id, repeatable_id))
            return finished
        return context.run_front_end(self._step.without(module_id.GENERATE))

    def run_cached(self) -> StepResult:
        context = self._context
        if not context.is_cached(self._step) or not self._id_file:
            return StepResult(context.run(self._step), unstored_reason=context.why_not_stored(self._step))
        if restored := self._cache.restore():
            self.may_have_old_lines = self._cache.ignored_lines(restored)
            return StepResult(restored.finished, Rung.TOKENS)
        finished = self._run_with_repeatable_id()
        if finished.status == 0:
            self._unstored_result = finished
        return StepResult(finished)

    def store(self, *, needs_lines: bool) -> None:
        """Stores the result of a real run, once the host compiler has shown whether it `needs_lines`."""
        if self._unstored_result:
            self._cache.store(self._unstored_result, holds_id=True, needs_lines=needs_lines)
