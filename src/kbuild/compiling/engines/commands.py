"""Runs the engines that are separate programs: nvcc, ptxas and the host compiler."""

from __future__ import annotations

import contextlib
import os
import re
import threading
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from kbuild.cache.steps import StepCache
from kbuild.compiling.compilers import Compilers
from kbuild.compiling.job import Emit, Job, Outcome
from kbuild.compiling.proved import ProofOutput
from kbuild.cuda import instances, signatures, symbols
from kbuild.nvcc import depfile, dryrun, host_reads, validation
from kbuild.nvcc.host_reads import Reads
from kbuild.nvcc.resume import shelf
from kbuild.nvcc.runner import CachingNvcc
from kbuild.nvcc.step_context import Command
from kbuild.nvcc.toolkits import host_driver
from kbuild.nvcc.toolkits.engines import Engine
from kbuild.system import encoding, files, memory
from kbuild.system import scratch as scratches
from kbuild.system.cores import Lanes
from kbuild.system.processes import Finished, Processes

_NVCC_MODES = {Emit.CUBIN: "-cubin", Emit.PTX: "-ptx", Emit.OBJECT: "-c", Emit.PROOF: "-c"}
_WARN_ON_DATE_TIME = ("-Wdate-time", "-Wno-error=date-time")
_EXPECTED_BYTES = 300 << 20  # for ptxas or the host compiler, until it is seen to take more
_INLINE_PTX = re.compile(r"// begin inline asm.*?// end inline asm", re.S)


def _path_argument(path: str) -> str:
    """Spells a path so that no compiler mistakes it for an option."""
    return os.path.join(".", path) if path.startswith(("-", "@")) else path


def _read_intermediates(folder: str, suffix: str) -> bytes:
    """Returns the joined contents of the files with this suffix that nvcc's `--keep` left in the folder."""
    paths = (os.path.join(folder, name) for name, _ in files.listing(folder) if name.endswith(suffix))
    return b"\n".join(files.read_file(path, limit=None) for path in paths)


def _read_proof(job: Job, output: str, scratch: str) -> ProofOutput:
    """Extracts the facts that `verify` needs from a compiled object and its intermediate files."""
    ptx = encoding.to_text(_read_intermediates(scratch, ".ptx"))
    content = files.read_file(output, limit=None)
    is_relocatable = bool(ptx) and job.line.is_relocatable
    preprocessed = encoding.to_text(_read_intermediates(scratch, ".cpp4.ii"))
    object_symbols = symbols.read_object(content, preprocessed, ptx if is_relocatable else "")
    return ProofOutput(sorted(set(_INLINE_PTX.findall(ptx))), object_symbols, content if is_relocatable else b"")


def _read_result(job: Job, output: str, scratch: str) -> tuple[bytes, str]:
    """Returns the bytes to store for a successful job, and its kernels' signatures."""
    if job.emit is Emit.PROOF:
        return _read_proof(job, output, scratch).packed(), ""
    if job.emit is not Emit.CUBIN:
        ptx = b""
    elif job.engine is Engine.PTXAS or job.source.endswith(".ptx"):
        ptx = files.read_file(os.path.join(job.root, job.source))
    else:
        ptx = _read_intermediates(scratch, ".ptx")
    return files.read_file(output, limit=None), signatures.from_ptx(ptx)


def _output_path(job: Job, scratch: str) -> str:
    return os.path.join(scratch, "output.o" if job.emit.has_host_pass else f"output{job.emit.suffix}")


def _outcome(job: Job, finished: Finished, reads: Reads, scratch: str) -> Outcome:
    """Turns a finished compiler process into an outcome that does not mention the scratch folder."""
    read = tuple(path for path in reads.paths or () if not path.startswith(scratch + os.sep)) or None
    status = finished.status
    log = finished.log.replace(scratch + os.sep, "")
    output = _output_path(job, scratch)
    if status == 0 and os.path.exists(output) and os.path.getsize(output):
        if not scratches.has_room(scratch) or not validation.is_complete(output, files.read_file(output, limit=None)):
            problem = f"error: the output may be cut short; make room in {os.path.dirname(scratch)}, or set TMPDIR"
            return Outcome(None, problem, read, transient=True)
        content, kernel_signatures = _read_result(job, output, scratch)
        return Outcome(content, log, read, signatures=kernel_signatures, gap=reads.gap)
    if status == 0:
        log += "error: the compiler wrote no output"
    log = log.strip() or f"error: the compiler ended with status {status}"
    is_ordinary_failure = 0 < status < 128 or status == 255
    return Outcome(None, log, read, transient=not is_ordinary_failure, gap=reads.gap)


def _file_arguments(job: Job, scratch: str) -> list[str]:
    """Returns the input and output arguments that end the job's command.

    If the job has templates to instantiate, this writes a source for them, which is compiled after the job's own.
    """
    source = _path_argument(job.source)
    output = _output_path(job, scratch)
    if not job.instances:
        return [source, "-o", output]
    Path(scratch, "instances.cu").write_text(instances.source(job.instances))
    return ["-include", source, os.path.join(scratch, "instances.cu"), "-o", output]


def _is_per_job_flag(flag: str) -> bool:
    """Tells whether a flag is an include folder, or a macro other than those that configure the standard headers."""
    return flag.startswith(("-D", "-I")) and not flag.startswith(("-DNDEBUG", "-D_"))


class _Prelude(NamedTuple):
    """Holds what jobs must have in common to share a precompiled header."""

    headers: tuple[str, ...]
    flags: tuple[str, ...]  # without the job's own macros and folders

    @classmethod
    def for_job(cls, job: Job) -> _Prelude:
        return cls(job.prelude, tuple(flag for flag in job.flags if not _is_per_job_flag(flag)))


class _PrecompiledHeader(NamedTuple):
    """Holds the path of a header that was precompiled, and the files that were read for it."""

    header: str
    read: tuple[str, ...]


class Commands:
    """Runs jobs with nvcc, ptxas or the host compiler, each in its own scratch folder."""

    def __init__(self, compilers: Compilers, processes: Processes, jobs: int) -> None:
        self._jobs = jobs
        self._compilers = compilers
        self._processes = processes
        self._cleanup = contextlib.ExitStack()
        self._lock = threading.Lock()
        self._prelude_counts: Counter[_Prelude] = Counter()
        self._precompiled: dict[_Prelude, _PrecompiledHeader | None] = {}

    def close(self) -> None:
        self._cleanup.close()

    def expect(self, jobs: Iterable[Job]) -> None:
        """Counts the jobs that share each prelude, since a precompiled header pays off only if several use it."""
        self._prelude_counts.update(_Prelude.for_job(job) for job in jobs if job.prelude)

    def _environment(self, job: Job, scratch: str) -> dict[str, str]:
        """Returns the compiler's environment. Its temporary files go in the scratch folder, and are removed with it."""
        return {**self._compilers.environment, "TMPDIR": scratch, "PWD": job.root}

    def _run(self, command: Sequence[str], job: Job, scratch: str) -> Finished:
        return self._run_within_budget(
            [*command, *_file_arguments(job, scratch)], job.root, self._environment(job, scratch)
        )

    def _run_within_budget(self, command: Sequence[str], cwd: str, environment: Mapping[str, str]) -> Finished:
        return memory.run_within_budget(
            lambda watch: self._processes.run(command, cwd, environment, watch),
            _EXPECTED_BYTES,
            lambda: self._processes.cancelled,
            reclaim=shelf.give_way,
        )

    def _includes(self, job: Job) -> list[str]:
        # The libraries' headers go last, so that a toolkit which has its own uses those.
        libraries = (word for folder in self._compilers.library_dirs(job) for word in ("-isystem", folder))
        return [*(f"-I{folder}" for folder in self._compilers.added_include_dirs(job)), *libraries]

    def _run_nvcc(self, job: Job, scratch: str, steps: StepCache) -> Outcome:
        words = [str(self._compilers.toolkit.nvcc), _NVCC_MODES[job.emit], *job.flags, *self._includes(job)]
        words += [
            *self._compilers.host_option(job),
            f"-Xcompiler={','.join(_WARN_ON_DATE_TIME)}",
            *_file_arguments(job, scratch),
        ]
        result = CachingNvcc(steps, self._processes).run(
            Command(
                words,
                job.root,
                self._environment(job, scratch),
                scratch,
                job.source,
                Lanes(self._compilers.environment, jobs=self._jobs),
            )
        )
        reads = result.reads._replace(paths=(job.source,)) if job.source.endswith(".ptx") else result.reads
        return _outcome(job, result.finished, reads, scratch)._replace(
            rung=result.rung,
            seconds=result.finished.seconds,
            seconds_saved=result.seconds_saved,
            dated=result.dated_sources,
        )

    def _precompile(self, prelude: _Prelude, job: Job) -> _PrecompiledHeader | None:
        """Precompiles the prelude's headers. Returns None if that fails."""
        folder = self._cleanup.enter_context(scratches.folder())
        header = os.path.join(folder, "prelude.h")
        Path(header).write_text("".join(f"#include <{name}>\n" for name in prelude.headers), encoding="utf-8")
        command = [self._compilers.host("g++").program, *prelude.flags, *self._includes(job)]
        command += ["-x", "c++-header", header, "-MD", "-MF", f"{header}.d"]
        if self._run_within_budget(command, folder, self._compilers.environment).status:
            return None
        return _PrecompiledHeader(header, tuple(path for path in depfile.read(f"{header}.d") or () if path != header))

    def _precompiled_header(self, job: Job) -> _PrecompiledHeader | None:
        """Returns the job's precompiled header, which is built on first use, or None if it should not use one."""
        prelude = _Prelude.for_job(job)
        # A precompiled header is made in a folder of its own, where a file that a flag names would not be found.
        if self._prelude_counts[prelude] < 2 or any(flag.startswith(("@", "-i")) for flag in prelude.flags):
            return None
        with self._lock:
            if prelude not in self._precompiled:
                self._precompiled[prelude] = self._precompile(prelude, job)
            return self._precompiled[prelude]

    def _run_host(self, job: Job, scratch: str) -> Outcome:
        precompiled = self._precompiled_header(job)
        forced_includes: Sequence[str] = ()
        if precompiled:
            forced_includes = [precompiled.header]
        elif job.prelude:
            forced_includes = job.prelude
        elif job.source.endswith(".cu"):
            # nvcc includes its runtime header in every .cu file.
            forced_includes = ["cuda_runtime.h"]
        compiler = self._compilers.host("g++").program
        language = "c" if job.source.endswith(".c") else "c++"
        command = [compiler, "-c"]
        for name in forced_includes:
            command += ["-include", name]
        command += [*job.flags, *self._includes(job), *_WARN_ON_DATE_TIME]
        command += ["-x", language, *_file_arguments(job, scratch)]
        environment = self._environment(job, scratch)
        driver_command = [compiler, *host_driver.tool_selecting_options(job.flags, job.source)]
        finished, reads = host_reads.compile_source(
            lambda step: self._run_within_budget(step.words, job.root, environment),
            dryrun.Step(dryrun.StepKind.HOST, tuple(command)),
            job.root,
            has_gnu_assembler=host_driver.identify(driver_command, language, job.root, environment).has_gnu_assembler,
        )
        outcome = _outcome(job, finished, reads, scratch)
        if outcome.read is None or not precompiled:
            return outcome
        # The precompiled header is temporary, so the files that it was made from are listed instead.
        read_directly = (path for path in outcome.read if not path.startswith(precompiled.header))
        return outcome._replace(read=(*read_directly, *precompiled.read))

    def run(self, job: Job, steps: StepCache) -> Outcome:
        with scratches.folder() as scratch:
            if job.engine is Engine.NVCC:
                return self._run_nvcc(job, scratch, steps)
            if job.engine is not Engine.PTXAS:
                return self._run_host(job, scratch)
            if job.emit is Emit.PTX:
                return Outcome(files.read_file(os.path.join(job.root, job.source)), "", (job.source,))
            finished = self._run([str(self._compilers.toolkit.ptxas), *job.flags], job, scratch)
            return _outcome(job, finished, Reads((job.source,)), scratch)
