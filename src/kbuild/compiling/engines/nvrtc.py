"""Runs NVRTC in reusable worker processes.

A process can load only one NVRTC, and a crash in NVRTC must not take kbuild down with it.
"""

from __future__ import annotations

import contextlib
import os
import pickle
import queue
import subprocess
import sys
from collections.abc import Callable

from kbuild.compiling.compilers import Compilers
from kbuild.compiling.job import Job, Outcome
from kbuild.cuda import instances, signatures
from kbuild.cuda.releases import Release
from kbuild.nvcc.resume import shelf
from kbuild.nvcc.toolkits import identity
from kbuild.system import memory
from kbuild.system.processes import Finished, Processes

_WORKER = os.path.join(os.path.dirname(__file__), "nvrtc_worker.py")
_EXPECTED_BYTES = 300 << 20  # until it is seen to take more
_FIRST_WITH_OWN_CACHE = Release(12, 9)


class Workers:
    """Keeps a pool of NVRTC processes, which grows on demand."""

    def __init__(self, compilers: Compilers, processes: Processes) -> None:
        self._compilers = compilers
        self._processes = processes
        self._idle: queue.SimpleQueue[subprocess.Popen[bytes]] = queue.SimpleQueue()

    def _worker(self) -> subprocess.Popen[bytes]:
        """Takes an idle worker from the pool, or starts a new one."""
        with contextlib.suppress(queue.Empty):
            return self._idle.get_nowait()
        command = [sys.executable, _WORKER, *map(str, identity.nvrtc_libraries(self._compilers.toolkit))]
        environment = {**self._compilers.environment, "CUDA_CACHE_DISABLE": "1"}
        return self._processes.start(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment)

    def run(self, job: Job) -> Outcome:
        folders = (*self._compilers.added_include_dirs(job), *self._compilers.library_dirs(job))
        options = [*job.flags, *(f"-I{folder}" for folder in folders)]
        if self._compilers.toolkit.release >= _FIRST_WITH_OWN_CACHE:
            options.append("--no-cache")
        outcomes = []

        def attempt(watch: Callable[[int], None]) -> Finished:
            worker = self._worker()
            watch(worker.pid)
            outcome, finished = self._compile(worker, job, options)
            outcomes.append(outcome)
            return finished

        memory.run_within_budget(attempt, _EXPECTED_BYTES, lambda: self._processes.cancelled, reclaim=shelf.give_way)
        return outcomes[-1]

    def _compile(self, worker: subprocess.Popen[bytes], job: Job, options: list[str]) -> tuple[Outcome, Finished]:
        """Returns the job's outcome, and how the worker ended, if it did."""
        assert worker.stdin and worker.stdout
        with self._processes.deadline(worker) as timed_out:
            try:
                appended_source = instances.source(job.instances) if job.instances else ""
                pickle.dump((job.root, job.source, appended_source, options, job.emit.value), worker.stdin)
                worker.stdin.flush()
                output, log, read, transient, ptx = pickle.load(worker.stdout)
            except (OSError, EOFError, pickle.UnpicklingError):
                self._processes.finish(worker)
                if timed_out.is_set():
                    problem = self._processes.timeout_message()
                else:
                    problem = f"error: NVRTC crashed (status {worker.returncode})"
                finished = Finished(worker.returncode, hit_timeout=timed_out.is_set())
                return Outcome(None, problem, None, transient=True), finished
        self._idle.put(worker)
        return Outcome(output, log, read, transient, signatures.from_ptx(ptx)), Finished(0)

    def close(self) -> None:
        while not self._idle.empty():
            self._processes.finish(self._idle.get())
