"""Runs the process of a step: on a cluster or here, when its memory fits, and after its headers where that pays."""

from __future__ import annotations

import threading
import time
from collections import Counter
from collections.abc import Callable

from kbuild.cache import stats, timeline
from kbuild.cache.timeline import StepRecord
from kbuild.nvcc import remote_steps
from kbuild.nvcc.costs import Costs, target_of
from kbuild.nvcc.dryrun import Step, StepKind
from kbuild.nvcc.preprocessed import PreprocessedText
from kbuild.nvcc.remote_steps import Sender
from kbuild.nvcc.resume import shelf
from kbuild.nvcc.resume.paused import PausableStep, Setting
from kbuild.nvcc.resume.precompiled import PrecompilableStep
from kbuild.nvcc.resume.shelf import Surprise
from kbuild.system import debug, memory
from kbuild.system.processes import Finished

_RESUMED = ""
# It hears the id of each process that works for a step.
_Watch = Callable[[int], None]


class Executor:
    """Runs the processes of one command, and keeps account of them."""

    def __init__(self, setting: Setting, source: str, sender: Sender | None = None) -> None:
        self._setting = setting
        self._source = source
        self._sender = sender
        self._may_resume = shelf.idle_seconds(setting.environment) > 0
        # An older command's steps go first, so that few commands are half done at any time.
        self._ticket = time.time_ns()
        self._lock = threading.Lock()
        self._outcomes: Counter[str] = Counter()  # of the steps that tried to resume: _RESUMED, or why they did not
        self._records: list[StepRecord] = []
        self.costs = Costs(setting.cache, source)

    @property
    def seconds_spent(self) -> float:
        """Returns the CPU time of every process, including those that only serve the cache."""
        return sum(record.cpu_seconds for record in self._records)

    def _count(self, step: Step, error: Exception | None = None) -> None:
        reason = str(error) if isinstance(error, Surprise) else "a file could not be handled"
        with self._lock:
            self._outcomes[reason if error else _RESUMED] += 1
        debug.log(f"{step.kind.value}: " + (f"not resumed: {error}" if error else "resumed after the headers"))

    def _record(
        self, step: Step, finished: Finished, started_at: float, waited: float, is_remote: bool = False
    ) -> None:
        self.costs.note(step, finished)
        times = (started_at, time.time() - started_at, finished.seconds - finished.seconds_spared)
        record = StepRecord(
            self._source, step.kind.value, target_of(step), *times, finished.peak_bytes, waited, is_remote
        )
        self._records.append(record)

    def _run_here(self, step: Step, attempt: Callable[[_Watch], Finished]) -> Finished:
        queued_at = started_at = time.time()

        def timed_attempt(watch: _Watch) -> Finished:
            nonlocal started_at
            started_at = time.time()
            return attempt(watch)

        processes = self._setting.processes
        if step.kind is StepKind.PACK:
            finished = attempt(lambda _: None)
        else:
            expected_bytes = self.costs.expected(step).peak_bytes
            finished = memory.run_within_budget(
                timed_attempt, expected_bytes, lambda: processes.cancelled, ticket=self._ticket, reclaim=shelf.give_way
            )
        self._record(step, finished, started_at, started_at - queued_at)
        return finished

    def _run_on_cluster(self, step: Step) -> Finished | None:
        """Returns None if the step has to run here. A step that failed there runs here too, for its own messages."""
        expected = self.costs.expected(step)
        if not self._sender or not remote_steps.is_worth_sending(step, expected):
            return None
        order = remote_steps.order_for(step, self._setting.scratch, self._setting.environment, expected)
        reply = self._sender(order) if order else None
        if not order or not reply or not remote_steps.unpack(reply, order):
            return None
        sent = sum(map(len, order.inputs.values()))
        debug.log(
            f"{step.kind.value}: sent {sent} bytes to the cluster, and got {sum(map(len, reply.outputs.values()))}"
        )
        self._record(step, reply.finished, time.time() - reply.wall_seconds, 0.0, is_remote=True)
        return reply.finished

    def _plain_attempt(self, step: Step, cwd: str, watch: _Watch) -> Finished:
        return self._setting.processes.run(step.words, cwd, self._setting.environment, watch)

    def run(self, step: Step, cwd: str, *, may_send: bool = False) -> Finished:
        if may_send and (finished := self._run_on_cluster(step)):
            return finished
        return self._run_here(step, lambda watch: self._plain_attempt(step, cwd, watch))

    def resume(self, step: Step, tool: str, text: PreprocessedText, cwd: str, *, may_send: bool) -> Finished:
        """Runs a front end on its `text`. `tool` is the identity of its program."""
        if may_send and (finished := self._run_on_cluster(step)):
            return finished
        may_resume = self._may_resume

        def attempt(watch: _Watch) -> Finished:
            nonlocal may_resume
            try:
                if may_resume and (resumed := PausableStep(self._setting, step, tool, text, cwd).run(watch)):
                    # A fork that was killed may have lacked memory, and a plain run takes less.
                    may_resume = False
                    self._count(step, Surprise("the fork was killed") if memory.was_killed(resumed) else None)
                    return resumed
            except (Surprise, OSError) as error:
                self._count(step, error)
            return self._plain_attempt(step, cwd, watch)

        return self._run_here(step, attempt)

    def compile_host(self, step: Step, extended: Step, key: str, source: bytes, cwd: str) -> Finished:
        """Runs g++ on the `source` that cudafe++ wrote. `extended` is the step with more options at its end."""
        if not self._may_resume:
            return self.run(extended, cwd)
        precompilable = PrecompilableStep(self._setting, step, key, source)
        try:
            if shortened := precompilable.prepare(lambda header_step: self.run(header_step, cwd)):
                finished = self.run(shortened.adding(*extended.words[len(step.words) :]), cwd)
                if finished.hit_timeout or (finished.status == 0 and finished.is_silent):
                    self._count(step)
                    return finished._replace(seconds=finished.seconds + precompilable.seconds_spared)
                if finished.status == 0:
                    precompilable.note_messages()
                raise Surprise("the host compiler has messages")
        except (Surprise, OSError) as error:
            self._count(step, error)
        return self.run(extended, cwd)

    def save_accounts(self) -> None:
        self.costs.save()
        timeline.append(self._setting.cache, self._records)
        if self._outcomes:
            resumed = self._outcomes.pop(_RESUMED, 0)
            stats.add(self._setting.cache, stats.Counts(resumed=resumed, not_resumed=self._outcomes))
