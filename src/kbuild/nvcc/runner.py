"""Runs an nvcc command step by step through the cache, or leaves the command to nvcc."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import re
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from pathlib import Path
from typing import NamedTuple

from kbuild.cache.steps import StepCache
from kbuild.cuda import module_id
from kbuild.nvcc import depfile, dryrun, host, host_reads, ptxas, step_options, stub
from kbuild.nvcc.cicc import CiccStep, ProbePolicy
from kbuild.nvcc.cudafe import CudafeStep
from kbuild.nvcc.dryrun import NotUnderstood, Step, StepKind
from kbuild.nvcc.host_reads import Reads
from kbuild.nvcc.rungs import Rung, costliest
from kbuild.nvcc.step_context import Command, StepContext, StepResult
from kbuild.nvcc.toolkits import programs, variables
from kbuild.system import debug, memory
from kbuild.system.cores import Lanes
from kbuild.system.processes import Finished, Processes

_GUESSED_SECONDS = {StepKind.SPLIT: 1.0, StepKind.DEVICE: 2.0, StepKind.ASSEMBLE: 1.0}
_SECONDS_BETWEEN_LOOKS = 0.2  # for a core that has fallen idle
_BYTES_FOR_A_WHOLE_COMMAND = 400 << 20
_FATBIN_OUTPUT_OPTIONS = ("--create=", "--embedded-fatbin=")
_ENTERED_FILE = re.compile(rb'\n# 1 "([^<\n][^\n]*)" 1\b')


class CommandResult(NamedTuple):
    """Describes how an nvcc command ended, what it read, and how much of it came from the cache."""

    finished: Finished
    reads: Reads  # the files that any step read, outside the scratch folder
    rung: Rung | None = None  # the costliest rung that any target needed; None if a target was compiled
    seconds_saved: float = 0.0  # what the skipped steps once took, less what any extra steps took
    unstored_reason: str = ""  # why a step could not be stored, or nvcc had to run the command
    dated_sources: tuple[str, ...] = ()  # the sources whose time the output records
    succeeded_steps: int = 0
    context: StepContext | None = None  # None if nvcc ran the command itself


def _without_scratch_files(reads: Reads, scratch: str) -> Reads:
    if reads.paths is None:
        return reads
    return reads._replace(paths=tuple(path for path in reads.paths if not path.startswith(scratch + os.sep)))


def _in_running_order(steps: Sequence[Step]) -> list[Step]:
    """Puts the preprocessors first where a module id may be drawn from the text of every pass."""
    if not any(map(step_options.is_relocatable, steps)):
        return list(steps)
    return sorted(steps, key=lambda step: step.kind is not StepKind.PREPROCESS)


def _reads_output_of(step: Step, producer: Step) -> bool:
    outputs = [producer.output, producer.value("-olto"), producer.value("--tile_bc_file_name")]
    if module_id.GENERATE in producer.words:
        outputs.append(producer.value(module_id.FILE))
    suffixes = tuple(path for path in outputs if path)
    return any(word.endswith(suffixes) for word in step.words)


def _prerequisites(step: Step, earlier_steps: Sequence[Step]) -> list[Step]:
    """Returns the earlier steps that must finish first, which are those that write a file that this step names."""
    if step.kind is StepKind.HOST:
        return list(earlier_steps)  # its source includes what the other steps wrote
    # The module id of relocatable code may be drawn from the text of every pass.
    needs_every_pass = step.kind in (StepKind.SPLIT, StepKind.DEVICE) and step_options.is_relocatable(step)

    def is_needed(earlier_step: Step) -> bool:
        if needs_every_pass and earlier_step.kind is StepKind.PREPROCESS:
            return True
        return _reads_output_of(step, earlier_step)

    return list(filter(is_needed, earlier_steps))


class _StepRunner:
    """Runs the steps of one command in a thread pool, and combines their results."""

    def __init__(self, command: Command, context: StepContext, policy: ProbePolicy) -> None:
        self._command = command
        self._context = context
        self._policy = policy
        self._cicc_steps: dict[Step, CiccStep] = {}
        self._cudafe_step: CudafeStep | None = None
        steps = _in_running_order(context.script.steps)
        self._prerequisites = {step: _prerequisites(step, steps[:index]) for index, step in enumerate(steps)}
        self.results: dict[Step, StepResult] = {}

    def _run_step(self, step: Step) -> StepResult:
        context = self._context
        if step.kind is StepKind.PREPROCESS:
            finished, reads = host_reads.preprocess(context.run, step)
            return StepResult(finished, reads=reads)
        if step.kind is StepKind.SPLIT:
            self._cudafe_step = CudafeStep(context, step)
            return self._cudafe_step.run_cached()
        if step.kind is StepKind.DEVICE:
            self._cicc_steps[step] = CiccStep(context, step, self._policy)
            return self._cicc_steps[step].run_cached()
        if step.kind is StepKind.ASSEMBLE:
            return ptxas.assemble(context, step)
        if step.kind in (StepKind.ASSEMBLE_TILE, StepKind.PACK):
            return StepResult(context.run(step))
        if cudafe := self._cudafe_step:
            follows_lines = not self.results[context.script.of_kind(StepKind.SPLIT)[0]].finished.is_silent
            host_step = host.HostStep(context, step, follows_lines=follows_lines)
            result = host_step.run_cached(may_have_old_lines=cudafe.may_have_old_lines)
            cudafe.store(needs_lines=bool(result.finished.status) or host.needs_lines(context, step, result))
            return result
        is_gnu = context.has_gnu_assembler(step)
        finished, reads = host_reads.compile_source(context.run, step, context.cwd, has_gnu_assembler=is_gnu)
        return StepResult(finished, reads=reads)

    def _follows_a_failure(self, step: Step) -> bool:
        """Tells whether nvcc, which goes in order, would have stopped before the step."""
        steps = self._context.script.steps
        earlier_steps = steps[: steps.index(step)]
        return any(self.results[earlier].finished.status for earlier in earlier_steps if earlier in self.results)

    def _run_and_log(self, step: Step) -> None:
        result = self._run_step(step)
        self.results[step] = result
        if result.rung:
            debug.log(f"{step.kind.value}: spared by {result.rung}")
        elif result.unstored_reason:
            debug.log(f"{step.kind.value}: ran, and was not stored: {result.unstored_reason}")
        else:
            debug.log(f"{step.kind.value}: ran")

    def _longest_first(self, steps: Sequence[Step]) -> list[Step]:
        """Orders steps by the time that they and the steps which wait for them took before."""
        seconds: dict[Step, float] = {}
        for step in reversed(steps):
            followers = [later for later in seconds if step in self._prerequisites[later]]
            own_seconds = self._context.executor.costs.expected(step).seconds or _GUESSED_SECONDS.get(step.kind, 0.1)
            seconds[step] = own_seconds + max(map(seconds.__getitem__, followers), default=0.0)
        return sorted(steps, key=lambda step: -seconds[step])

    def _dispatch(self, pool: ThreadPoolExecutor, lanes: Lanes) -> None:
        """Starts each step once those that it reads from are done, and a lane is free."""
        in_order = list(self._prerequisites)
        longest_first = self._longest_first(in_order)
        # Until the first front end has succeeded, a typo is likely, and nvcc's own order finds it soonest.
        first_front_end = self._context.script.of_kind(StepKind.SPLIT, StepKind.DEVICE)[:1]
        unstarted = set(in_order)
        running: set[Future[None]] = set()
        while True:
            is_past_typos = all(step in self.results for step in first_front_end)
            for step in longest_first if is_past_typos and lanes.most > 1 else in_order:
                is_ready = step in unstarted and all(map(self.results.__contains__, self._prerequisites[step]))
                if is_ready and not self._follows_a_failure(step):
                    if not lanes.try_to_add(len(running)):
                        break
                    unstarted.remove(step)
                    running.add(pool.submit(self._run_and_log, step))
            if not running:
                return
            done, running = wait(running, _SECONDS_BETWEEN_LOOKS if lanes.most > 1 else None, FIRST_COMPLETED)
            lanes.give_back(len(running))
            for future in done:
                future.result()

    def run(self) -> None:
        lanes = self._command.lanes or Lanes({}, threads=1)
        with contextlib.closing(lanes), ThreadPoolExecutor(lanes.most) as pool:
            try:
                self._dispatch(pool, lanes)
            except KeyboardInterrupt:
                self._context.processes.cancel()
                raise
        if not any(result.finished.status for result in self.results.values()):
            self._refuse_truncated_outputs()
            for step in self._cicc_steps:
                self._store_by_device_code(step)

    def _refuse_truncated_outputs(self) -> None:
        """Raises NotUnderstood if any step's output is cut short.

        Storing a step checks its outputs, but the outputs of the steps that were not stored go into the result too.
        """
        has_host_pass = bool(self._context.script.of_kind(StepKind.SPLIT))
        for step in self._context.script.of_kind(
            StepKind.SPLIT, StepKind.DEVICE, StepKind.ASSEMBLE, StepKind.PACK, StepKind.HOST
        ):
            fatbins = [word.partition("=")[2] for word in step.words if word.startswith(_FATBIN_OUTPUT_OPTIONS)]
            launch_stub = step.value(stub.OPTION) if step.kind is StepKind.DEVICE and has_host_pass else None
            self._context.refuse_if_truncated(step, [path for path in (step.output, launch_stub, *fatbins) if path])

    def _results_naming(self, kind: StepKind, path: str) -> list[StepResult]:
        """Returns the results of the steps of this kind that have the path in their command."""
        return [self.results[step] for step in self._context.script.of_kind(kind) if path in step.words]

    def _store_by_device_code(self, step: Step) -> None:
        def seconds(kind: StepKind, path: str) -> float:
            return sum(result.finished.seconds for result in self._results_naming(kind, path))

        cudafe_steps = self._context.script.of_kind(StepKind.SPLIT)
        self._cicc_steps[step].store_by_device_code(
            preprocessor_seconds=seconds(StepKind.PREPROCESS, step.input(".ii")),
            cudafe_seconds=sum(self.results[cudafe_step].finished.seconds for cudafe_step in cudafe_steps),
            ptxas_seconds=seconds(StepKind.ASSEMBLE, step.output),
        )

    def _target_rung(self, cicc_step: Step) -> Rung | None:
        """Returns the rung that one target needed, or None if it was compiled."""
        ptxas_rungs = [result.rung for result in self._results_naming(StepKind.ASSEMBLE, cicc_step.output)]
        if None in ptxas_rungs:
            return None
        if cicc_rung := self.results[cicc_step].rung:
            return cicc_rung
        return ptxas_rungs[0] if ptxas_rungs else None

    def result(self) -> CommandResult:
        """Combines the results of the steps that nvcc itself would have reached."""
        script = self._context.script
        reached_steps = [step for step in script.steps if step in self.results and not self._follows_a_failure(step)]
        results = [self.results[step] for step in reached_steps]
        finished = Finished(
            status=next((result.finished.status for result in results if result.finished.status), 0),
            stdout=b"".join(result.finished.stdout for result in results),
            stderr=script.notices + b"".join(result.finished.stderr for result in results),
            seconds=sum(result.finished.seconds for result in results),
            hit_timeout=any(result.finished.hit_timeout for result in results),
        )
        reads = functools.reduce(host_reads.joined, (result.reads for result in results), Reads(()))
        dated_sources = itertools.chain.from_iterable(result.dated_sources for result in results)
        return CommandResult(
            finished=finished,
            reads=_without_scratch_files(reads, self._context.scratch),
            rung=None if finished.status else costliest(map(self._target_rung, self._cicc_steps)),
            seconds_saved=finished.seconds - self._context.executor.seconds_spent,
            unstored_reason=next((result.unstored_reason for result in results if result.unstored_reason), ""),
            dated_sources=tuple(dict.fromkeys(dated_sources)),
            succeeded_steps=sum(not result.finished.status for result in results),
            context=self._context,
        )


def _entered_files(scratch: str) -> list[str]:
    """Returns the files that the line markers of every pass name. nvcc's own depfile covers only one pass."""
    names = []
    for path in sorted(Path(scratch).glob("*.ii")):
        names += _ENTERED_FILE.findall(path.read_bytes())
    return [re.sub(r"\\(.)", r"\1", os.fsdecode(name)).removeprefix("./") for name in dict.fromkeys(names)]


class CachingNvcc:
    """Runs nvcc commands, and skips each step for which a rung finds a cached result."""

    def __init__(self, cache: StepCache, processes: Processes, policy: ProbePolicy | None = None) -> None:
        self._cache = cache
        self._processes = processes
        self._policy = policy or ProbePolicy()

    def _run_nvcc(self, command: Command, *extra_options: str, watch: Callable[[int], None] | None = None) -> Finished:
        words = [*command.words, "--keep", "--keep-dir", command.scratch, *extra_options]
        return self._processes.run(words, command.cwd, command.environment, watch)

    def run_cached(self, command: Command) -> CommandResult:
        """Runs the command step by step. Raises NotUnderstood if only nvcc's own run can give the result."""
        if reason := variables.unaccountable_reason(command.environment):
            raise NotUnderstood(reason)
        if programs.identify(command.words[0], command.cwd, command.environment).is_wrapper:
            raise NotUnderstood("nvcc is a wrapper")
        dry_run = self._run_nvcc(command, "--dryrun")
        if dry_run.status or dry_run.stdout:
            raise NotUnderstood("nvcc lists no steps for it")
        script = dryrun.parse(dry_run.stderr)
        if command.is_strict:
            for step in script.steps:
                if reason := step_options.unknown_option_reason(step):
                    raise NotUnderstood(reason)
        context = StepContext(script, command, self._cache, self._processes)
        runner = _StepRunner(command, context, self._policy)
        try:
            runner.run()
        except OSError as error:
            raise NotUnderstood(f"a step's file could not be handled: {error.strerror}") from None
        finally:
            context.executor.save_accounts()
        result = runner.result()
        has_failed = result.finished.status != 0 and not result.finished.hit_timeout
        if has_failed and any(step_result.rung for step_result in runner.results.values()):
            raise NotUnderstood("it failed after a step was spared")
        return result

    def run(self, command: Command) -> CommandResult:
        """Runs the command step by step if it can, and otherwise lets nvcc run all of it."""
        try:
            return self.run_cached(command)
        except NotUnderstood as reason:
            depfile_path = os.path.join(command.scratch, "nvcc.deps")
            finished = memory.run_within_budget(
                lambda watch: self._run_nvcc(command, "-MD", "-MF", depfile_path, watch=watch),
                _BYTES_FOR_A_WHOLE_COMMAND,
                lambda: self._processes.cancelled,
            )
            paths = depfile.read(depfile_path)
            if paths:
                paths = tuple(dict.fromkeys([*paths, *_entered_files(command.scratch)]))
            reads = Reads(paths)
            if "-c" in command.words or "-dc" in command.words:
                reads = reads._replace(gap=f"{reason}, and nvcc does not list what the host compiler reads")
            return CommandResult(finished, _without_scratch_files(reads, command.scratch), unstored_reason=str(reason))
