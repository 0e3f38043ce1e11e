"""Runs the process of a step: resumed after its headers where that pays, and otherwise plainly."""

from __future__ import annotations

import threading
from collections import Counter

from kbuild.cache import stats
from kbuild.nvcc.dryrun import Step
from kbuild.nvcc.preprocessed import PreprocessedText
from kbuild.nvcc.resume import shelf
from kbuild.nvcc.resume.paused import PausableStep, Setting
from kbuild.nvcc.resume.precompiled import PrecompilableStep
from kbuild.nvcc.resume.shelf import Surprise
from kbuild.system import debug
from kbuild.system.processes import Finished

_RESUMED = ""


class Executor:
    """Runs the processes of one command, and keeps count of their time."""

    def __init__(self, setting: Setting) -> None:
        self._setting = setting
        self._may_resume = shelf.idle_seconds(setting.environment) > 0
        self._lock = threading.Lock()
        self._outcomes: Counter[str] = Counter()  # of the steps that tried to resume: _RESUMED, or why they did not
        self.seconds_spent = 0.0  # by every process, including those that only serve the cache

    def _spend(self, seconds: float) -> None:
        with self._lock:
            self.seconds_spent += seconds

    def _count(self, step: Step, error: Exception | None = None) -> None:
        reason = str(error) if isinstance(error, Surprise) else "a file could not be handled"
        with self._lock:
            self._outcomes[reason if error else _RESUMED] += 1
        debug.log(f"{step.kind.value}: " + (f"not resumed: {error}" if error else "resumed after the headers"))

    def run(self, step: Step, cwd: str) -> Finished:
        finished = self._setting.processes.run(step.words, cwd, self._setting.environment)
        self._spend(finished.seconds)
        return finished

    def resume(self, step: Step, tool: str, text: PreprocessedText, cwd: str) -> Finished:
        """Runs a front end on its `text`. `tool` is the identity of its program."""
        try:
            if self._may_resume and (
                resumed := PausableStep(self._setting, step, tool, text, cwd).run(lambda pid: None)
            ):
                self._spend(resumed.finished.seconds - resumed.seconds_spared)
                self._count(step)
                return resumed.finished
        except (Surprise, OSError) as error:
            self._count(step, error)
        return self.run(step, cwd)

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

    def save_counts(self) -> None:
        if self._outcomes:
            resumed = self._outcomes.pop(_RESUMED, 0)
            stats.add(self._setting.cache, stats.Counts(resumed=resumed, not_resumed=self._outcomes))
