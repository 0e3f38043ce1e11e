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
from kbuild.nvcc.toolkits.engines import Engine
from kbuild.system.limits import usable_cores, usable_memory
from kbuild.system.processes import Processes

# cicc peaks at a few hundred MiB on generated kernels, and at more than this on CUTLASS.
MEMORY_PER_JOB = 1 << 30


def default_jobs(root: str = "/") -> int:
    """Returns how many compiles this machine can run at once, given its cores and its memory."""
    return max(min(usable_cores(root), usable_memory(root) // MEMORY_PER_JOB), 1)


class Engines:
    """Hands each job to its engine, and runs at most `slots` jobs at once."""

    def __init__(self, compilers: Compilers, slots: int, processes: Processes) -> None:
        self.processes = processes
        self._compilers = compilers
        self._commands = Commands(compilers, self.processes)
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
                    return launched.run(job, job.call, self._compilers.environment, steps, self.processes)
                return self._classifier.run_and_classify(job, lambda: self._commands.run(job, steps))
            except OSError as error:
                return Outcome(None, f"error: {error}", None, transient=True)

    def close(self) -> None:
        self._nvrtc.close()
        self._commands.close()
