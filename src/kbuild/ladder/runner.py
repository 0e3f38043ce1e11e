"""Runs an nvcc command as its steps, or leaves it to nvcc."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from kbuild.cache.steps import StepCache
from kbuild.ladder import assembly, depfile, host, module_id, options, script
from kbuild.ladder.device import Cicc, Thrift
from kbuild.ladder.rungs import Rung, costliest
from kbuild.ladder.script import Kind, NotUnderstood, Step
from kbuild.ladder.workbench import Done, Workbench
from kbuild.system import debug, files
from kbuild.system.processes import Finished, Processes
from kbuild.toolchain.toolkit import is_binary

_ENTERED = re.compile(rb'\n# 1 "([^<\n][^\n]*)" 1\b')


class Command(NamedTuple):
    words: Sequence[str]  # nvcc and its arguments, with one source and an output in the scratch folder
    cwd: str
    environment: Mapping[str, str]
    scratch: str  # an empty folder, in which the files of every step are left
    threads: int = 1
    salt: str = ""  # tells it from an equal command whose object may be linked with its own
    is_strict: bool = False  # an unknown option, which may write a file of its own, leaves it to nvcc


class Result(NamedTuple):
    finished: Finished
    read: tuple[str, ...] | None  # by the preprocessor, on every pass; None if it did not say
    rung: Rung | None = None  # the one that spared compiling the device code, for every target
    saved: float = 0.0  # the seconds that the spared steps once took
    unstored: str = ""  # why a step could not be stored, or nvcc had to run the command
    host: str = ""  # the identity of the host compiler that it ran
    other_messages: tuple[bytes, bytes] = (b"", b"")  # nvcc's own, and those of the steps after the preprocessor


def _needs(step: Step, earlier: Sequence[Step]) -> list[Step]:
    """The steps that write a file which this one names. The host compiler includes what the others wrote."""
    if step.kind is Kind.HOST:
        return list(earlier)

    def written(other: Step) -> list[str | None]:
        made_id = other.value(module_id.FILE) if module_id.GENERATE in other.words else None
        return [other.output, other.value("-olto"), made_id]

    return [one for one in earlier if any(path and word.endswith(path) for path in written(one) for word in step.words)]


class _Climb:
    def __init__(self, command: Command, bench: Workbench, thrift: Thrift) -> None:
        self._command = command
        self._bench = bench
        self._thrift = thrift
        self._ciccs: dict[Step, Cicc] = {}
        self._read: dict[Step, tuple[str, ...] | None] = {}
        self.done: dict[Step, Done] = {}

    def _reading_sources(self, step: Step) -> Done:
        listed = f"{step.output}.deps"
        finished = self._bench.run(step.adding("-MD", "-MF", listed))
        self._read[step] = depfile.read(listed)
        return Done(finished)

    def _do(self, step: Step) -> Done:
        bench, command = self._bench, self._command
        if step.kind is Kind.SPLIT:
            seed = " ".join([*command.words[1:], command.salt]).replace(command.scratch, "")
            return host.split(bench, step, files.digest(os.fsencode(seed)))
        if step.kind is Kind.DEVICE:
            self._ciccs[step] = Cicc(bench, step, self._thrift)
            return self._ciccs[step].climb()
        if step.kind is Kind.ASSEMBLE:
            return assembly.assemble(bench, step)
        if step.kind is Kind.PACK:
            return Done(bench.run(step))
        if step.kind is Kind.HOST and bench.script.of_kind(Kind.SPLIT):
            return host.compile_generated(bench, step)
        return self._reading_sources(step)

    def _after(self, step: Step, needed: Sequence[Future[None]]) -> None:
        for future in needed:
            future.result()
        if not any(done.finished.status for done in list(self.done.values())):
            self.done[step] = done = self._do(step)
            debug.log(f"{step.kind.value}: {f'spared by {done.rung}' if done.rung else done.unstored or 'ran'}")

    def run(self) -> None:
        """Each step comes after those that it needs, so a pool that takes them in order cannot stall."""
        steps = self._bench.script.steps
        futures: dict[Step, Future[None]] = {}
        with ThreadPoolExecutor(self._command.threads) as pool:
            try:
                for index, step in enumerate(steps):
                    needed = [futures[one] for one in _needs(step, steps[:index])]
                    futures[step] = pool.submit(self._after, step, needed)
                for future in futures.values():
                    future.result()
                if not any(done.finished.status for done in self.done.values()):
                    list(pool.map(self._prepare_for_next_time, self._ciccs))
            except KeyboardInterrupt:
                self._bench.processes.cancel()
                raise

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
        done = [self.done[step] for step in self._bench.script.steps if step in self.done]
        status = next((one.finished.status for one in done if one.finished.status), 0)
        stdout = b"".join(one.finished.stdout for one in done)
        stderr = b"".join([self._bench.script.notices, *(one.finished.stderr for one in done)])
        seconds = sum(one.finished.seconds for one in done)
        later = (one for one in self._bench.script.steps if one in self.done and one.kind is not Kind.PREPROCESS)
        lists = [self._read[step] for step in self._bench.script.steps if step in self._read]
        return Result(
            Finished(status, stdout, stderr, seconds, any(one.finished.is_late for one in done)),
            None if None in lists else tuple(dict.fromkeys(path for listed in lists for path in listed or ())),
            None if status else self._rung(),
            sum(one.finished.seconds for one in done if one.rung),
            next((one.unstored for one in done if one.unstored), ""),
            self._bench.host,
            (self._bench.script.notices, b"".join(self.done[one].finished.stderr for one in later)),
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
        if not is_binary(Path(os.path.realpath(command.words[0]))):
            raise NotUnderstood("nvcc is a script")
        if (dry_run := self._nvcc(command, "--dryrun")).status or dry_run.stdout:
            raise NotUnderstood("nvcc lists no steps for it")
        steps = script.parse(dry_run.stderr)
        if command.is_strict and (reason := next(filter(None, map(options.unknown, steps.steps)), "")):
            raise NotUnderstood(reason)
        bench = Workbench(steps, command.cwd, command.environment, command.scratch, self._cache, self._processes)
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
            read = depfile.read(listed)
            return Result(
                finished, read and tuple(dict.fromkeys([*read, *_entered(command.scratch)])), None, 0, str(reason)
            )
