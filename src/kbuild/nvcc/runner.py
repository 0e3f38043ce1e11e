"""Runs an nvcc command as its steps, or leaves it to nvcc."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from kbuild.cache.steps import StepCache
from kbuild.cuda import module_id
from kbuild.nvcc import depfile, dryrun, host, host_reads, ptxas, step_options, stub
from kbuild.nvcc.cicc import Cicc, Thrift
from kbuild.nvcc.dryrun import Kind, NotUnderstood, Step
from kbuild.nvcc.host_reads import Reads
from kbuild.nvcc.rungs import Rung, costliest
from kbuild.nvcc.step_context import Command, Done, Workbench
from kbuild.nvcc.toolkits import programs, variables
from kbuild.system import debug
from kbuild.system.processes import Finished, Processes

_PACKED = ("--create=", "--embedded-fatbin=")
_ENTERED = re.compile(rb'\n# 1 "([^<\n][^\n]*)" 1\b')


class Result(NamedTuple):
    finished: Finished
    reads: Reads  # of every step, outside the scratch folder
    rung: Rung | None = None  # the one that spared compiling the device code, for every target
    saved: float = 0.0  # the seconds that the spared steps once took
    unstored: str = ""  # why a step could not be stored, or nvcc had to run the command
    other_messages: tuple[bytes, bytes] = (b"", b"")  # nvcc's own, and those of the steps after the preprocessor
    dated: tuple[str, ...] = ()  # the sources whose time the output records
    holds_its_place: bool = False  # the output may hold a path or a module id in a form that no search would find


def _outside(reads: Reads, scratch: str) -> Reads:
    if reads.paths is None:
        return reads
    return reads._replace(paths=tuple(path for path in reads.paths if not path.startswith(scratch + os.sep)))


def _in_running_order(steps: Sequence[Step]) -> list[Step]:
    """Puts the preprocessors first where a module id may be drawn from the text of every pass."""
    if not any(map(step_options.is_relocatable, steps)):
        return list(steps)
    return sorted(steps, key=lambda step: step.kind is not Kind.PREPROCESS)


def _needs(step: Step, earlier: Sequence[Step]) -> list[Step]:
    """The steps that write a file which this one names. The host compiler includes what the others wrote."""
    if step.kind is Kind.HOST:
        return list(earlier)
    needs_every_pass = step.kind in (Kind.SPLIT, Kind.DEVICE) and step_options.is_relocatable(step)

    def written(other: Step) -> list[str | None]:
        made_id = other.value(module_id.FILE) if module_id.GENERATE in other.words else None
        return [other.output, other.value("-olto"), made_id]

    def is_needed(other: Step) -> bool:
        if needs_every_pass and other.kind is Kind.PREPROCESS:
            return True
        return any(path and word.endswith(path) for path in written(other) for word in step.words)

    return list(filter(is_needed, earlier))


class _Climb:
    def __init__(self, command: Command, bench: Workbench, thrift: Thrift) -> None:
        self._command = command
        self._bench = bench
        self._thrift = thrift
        self._ciccs: dict[Step, Cicc] = {}
        self.done: dict[Step, Done] = {}

    def _do(self, step: Step) -> Done:
        bench = self._bench
        if step.kind is Kind.PREPROCESS:
            finished, reads = host_reads.preprocess(bench.run, step)
            return Done(finished, reads=reads)
        if step.kind is Kind.SPLIT:
            return host.split(bench, step)
        if step.kind is Kind.DEVICE:
            self._ciccs[step] = Cicc(bench, step, self._thrift)
            return self._ciccs[step].climb()
        if step.kind is Kind.ASSEMBLE:
            return ptxas.assemble(bench, step)
        if step.kind is Kind.PACK:
            return Done(bench.run(step))
        if bench.script.of_kind(Kind.SPLIT):
            return host.compile_generated(bench, step)
        is_gnu = bench.has_gnu_assembler(step)
        finished, reads = host_reads.compile_source(bench.run, step, bench.cwd, has_gnu_assembler=is_gnu)
        return Done(finished, reads=reads)

    def _follows_a_failure(self, step: Step) -> bool:
        """Tells whether nvcc, which goes in order, would have stopped before the step."""
        steps = self._bench.script.steps
        return any(self.done[one].finished.status for one in steps[: steps.index(step)] if one in self.done)

    def _after(self, step: Step, needed: Sequence[Future[None]]) -> None:
        for future in needed:
            future.result()
        if not self._follows_a_failure(step):
            self.done[step] = done = self._do(step)
            debug.log(f"{step.kind.value}: {f'spared by {done.rung}' if done.rung else done.unstored or 'ran'}")

    def run(self) -> None:
        """Each step comes after those that it needs, so a pool that takes them in order cannot stall."""
        steps = _in_running_order(self._bench.script.steps)
        futures: dict[Step, Future[None]] = {}
        with ThreadPoolExecutor(self._command.threads) as pool:
            try:
                for index, step in enumerate(steps):
                    needed = [futures[one] for one in _needs(step, steps[:index])]
                    futures[step] = pool.submit(self._after, step, needed)
                for future in futures.values():
                    future.result()
                if not any(done.finished.status for done in self.done.values()):
                    self._refuse_if_any_is_cut()
                    list(pool.map(self._prepare_for_next_time, self._ciccs))
            except KeyboardInterrupt:
                self._bench.processes.cancel()
                raise

    def _refuse_if_any_is_cut(self) -> None:
        """A step that is stored was looked at then. The others' outputs go into the result too."""
        has_host_pass = bool(self._bench.script.of_kind(Kind.SPLIT))
        for step in self._bench.script.of_kind(Kind.SPLIT, Kind.DEVICE, Kind.ASSEMBLE, Kind.PACK, Kind.HOST):
            packed = [word.partition("=")[2] for word in step.words if word.startswith(_PACKED)]
            launch_stub = step.value(stub.OPTION) if step.kind is Kind.DEVICE and has_host_pass else None
            self._bench.refuse_if_cut(step, [path for path in (step.output, launch_stub, *packed) if path])

    def _prepare_for_next_time(self, step: Step) -> None:
        def seconds(kind: Kind, path: str) -> float:
            return sum(self.done[one].finished.seconds for one in self._bench.script.of_kind(kind) if path in one.words)

        self._ciccs[step].prepare_for_next_time(
            seconds(Kind.PREPROCESS, step.input(".ii")), seconds(Kind.ASSEMBLE, step.output)
        )

    def _rung(self) -> Rung | None:
        """The costliest that any target needed."""
        found: list[Rung | None] = []
        for step in self._ciccs:
            assembled = [
                self.done[one].rung for one in self._bench.script.of_kind(Kind.ASSEMBLE) if step.output in one.words
            ]
            found.append(None if None in assembled else self.done[step].rung or next(iter(assembled), None))
        return costliest(found)

    def result(self) -> Result:
        reached = [step for step in self._bench.script.steps if step in self.done and not self._follows_a_failure(step)]
        done = [self.done[step] for step in reached]
        status = next((one.finished.status for one in done if one.finished.status), 0)
        stdout = b"".join(one.finished.stdout for one in done)
        stderr = b"".join([self._bench.script.notices, *(one.finished.stderr for one in done)])
        seconds = sum(one.finished.seconds for one in done)
        later = (step for step in reached if step.kind is not Kind.PREPROCESS)
        reads = functools.reduce(host_reads.joined, (one.reads for one in done), Reads(()))
        return Result(
            Finished(status, stdout, stderr, seconds, any(one.finished.is_late for one in done)),
            _outside(reads, self._bench.scratch),
            None if status else self._rung(),
            sum(one.finished.seconds for one in done if one.rung),
            next((one.unstored for one in done if one.unstored), ""),
            (self._bench.script.notices, b"".join(self.done[one].finished.stderr for one in later)),
            tuple(dict.fromkeys(path for one in done for path in one.dated)),
            any(map(_holds_its_place, self._bench.script.steps)),
        )


def _holds_its_place(step: Step) -> bool:
    if step.kind is Kind.HOST:
        return step_options.records_lines(step)
    return step.kind is Kind.DEVICE and (
        step_options.records_lines(step) or step_options.is_debug(step) or step_options.is_relocatable(step)
    )


def _entered(scratch: str) -> list[str]:
    """The files that the line markers name. nvcc's own depfile has those of one pass alone."""
    texts = (path.read_bytes() for path in sorted(Path(scratch).glob("*.ii")))
    names = dict.fromkeys(name for text in texts for name in _ENTERED.findall(text))
    return [re.sub(r"\\(.)", r"\1", os.fsdecode(name)).removeprefix("./") for name in names]


class Ladder:
    def __init__(self, cache: StepCache, processes: Processes, thrift: Thrift | None = None) -> None:
        self._cache = cache
        self._processes = processes
        self._thrift = thrift or Thrift()

    def _nvcc(self, command: Command, *more: str) -> Finished:
        words = [*command.words, "--keep", "--keep-dir", command.scratch, *more]
        return self._processes.run(words, command.cwd, command.environment)

    def climb(self, command: Command) -> Result:
        """Raises NotUnderstood if only nvcc's own run can give the result."""
        if reason := variables.unaccountable(command.environment):
            raise NotUnderstood(reason)
        if programs.identify(command.words[0], command.cwd, command.environment).is_wrapper:
            raise NotUnderstood("nvcc is a wrapper")
        if (dry_run := self._nvcc(command, "--dryrun")).status or dry_run.stdout:
            raise NotUnderstood("nvcc lists no steps for it")
        steps = dryrun.parse(dry_run.stderr)
        if command.is_strict and (reason := next(filter(None, map(step_options.unknown, steps.steps)), "")):
            raise NotUnderstood(reason)
        bench = Workbench(steps, command, self._cache, self._processes)
        climb = _Climb(command, bench, self._thrift)
        try:
            climb.run()
        except OSError as error:
            raise NotUnderstood(f"a step's file could not be handled: {error.strerror}") from None
        result = climb.result()
        if result.finished.status and not result.finished.is_late and any(one.rung for one in climb.done.values()):
            raise NotUnderstood("it failed after a step was spared")
        return result

    def run(self, command: Command) -> Result:
        try:
            return self.climb(command)
        except NotUnderstood as reason:
            listed = os.path.join(command.scratch, "nvcc.deps")
            finished = self._nvcc(command, "-MD", "-MF", listed)
            paths = depfile.read(listed)
            reads = Reads(paths and tuple(dict.fromkeys([*paths, *_entered(command.scratch)])))
            if {"-c", "-dc"} & set(command.words):
                reads = reads._replace(gap=f"{reason}, and nvcc does not list what the host compiler reads")
            return Result(finished, _outside(reads, command.scratch), unstored=str(reason))
