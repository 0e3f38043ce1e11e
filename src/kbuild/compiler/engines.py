"""Runs a job on this machine, with whichever engine it names."""

from __future__ import annotations

import threading
from collections.abc import Iterable

from kbuild import files
from kbuild.compiler import nvrtc
from kbuild.compiler.commands import Commands
from kbuild.compiler.job import Job, Outcome
from kbuild.compiler.kit import Kit
from kbuild.compiler.process import Processes

# cicc peaks at a few hundred MiB on generated kernels, and at more than this on CUTLASS.
MEMORY_PER_JOB = 1 << 30


def default_jobs(root: str = "/") -> int:
    return max(min(files.usable_cores(root), files.usable_memory(root) // MEMORY_PER_JOB), 1)


class Engines:
    def __init__(self, kit: Kit, slots: int, timeout: float) -> None:
        self.processes = Processes(timeout)
        self._commands = Commands(kit, self.processes)
        self._nvrtc = nvrtc.Workers(kit, self.processes)
        self._slots = threading.Semaphore(slots)

    def expect(self, jobs: Iterable[Job]) -> None:
        self._commands.expect(jobs)

    def run(self, job: Job) -> Outcome:
        with self._slots:
            try:
                return self._nvrtc.run(job) if job.engine == "nvrtc" else self._commands.run(job)
            except OSError as error:
                return Outcome(None, f"error: {error}", None, transient=True)

    def close(self) -> None:
        self._nvrtc.close()
        self._commands.close()
