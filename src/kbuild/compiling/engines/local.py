"""Runs a job on this machine, with whichever engine it names."""

from __future__ import annotations

import threading
from collections.abc import Iterable

from kbuild.cache.steps import StepCache
from kbuild.compiling.compilers import Compilers
from kbuild.compiling.engines import launched, nvrtc
from kbuild.compiling.engines.blame import FailureClassifier
from kbuild.compiling.engines.commands import Commands
from kbuild.compiling.job import Job, Outcome
from kbuild.nvcc.remote_steps import Sender
from kbuild.nvcc.runner import CachingNvcc
from kbuild.nvcc.toolkits.engines import Engine
from kbuild.system.processes import Processes


class Engines:
    """Hands each job to its engine, and runs at most `slots` jobs at once."""

    def __init__(self, compilers: Compilers, slots: int, processes: Processes, sender: Sender | None = None) -> None:
        """Takes a `sender` for the heavy steps of the launcher's jobs."""
        self._sender = sender
        self.processes = processes
        self._compilers = compilers
        self._commands = Commands(compilers, self.processes, slots)
        self._classifier = FailureClassifier(compilers, self.processes)
        self._nvrtc = nvrtc.Workers(compilers, self.processes)
        self._slots = threading.Semaphore(slots)

    def expect(self, jobs: Iterable[Job]) -> None:
        """Announces the jobs that will run, so that they can share precompiled headers."""
        self._commands.expect(jobs)

    def run(self, job: Job, steps: StepCache) -> Outcome:
        with self._slots:
            try:
                if job.engine is Engine.NVRTC:
                    return self._nvrtc.run(job)
                if job.call:
                    nvcc = CachingNvcc(steps, self.processes)
                    return launched.run(job, job.call, self._compilers.environment, nvcc, self._sender)
                return self._classifier.run_and_classify(job, lambda: self._commands.run(job, steps))
            except OSError as error:
                return Outcome(None, f"error: {error}", None, transient=True)

    def close(self) -> None:
        self._nvrtc.close()
        self._commands.close()
