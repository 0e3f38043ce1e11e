"""The engines that are programs: nvcc, ptxas and the host compiler."""

from __future__ import annotations

import contextlib
import os
import re
import threading
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from kbuild.cache.steps import StepCache
from kbuild.compiling.compilers import Compilers
from kbuild.compiling.job import Emit, Job, Outcome
from kbuild.compiling.proved import Proved
from kbuild.cuda import instances, signatures, symbols
from kbuild.nvcc import depfile, dryrun, host_reads, validation
from kbuild.nvcc.host_reads import Reads
from kbuild.nvcc.runner import Ladder
from kbuild.nvcc.step_context import Command
from kbuild.nvcc.toolkits import host_driver
from kbuild.nvcc.toolkits.engines import Engine
from kbuild.system import encoding, files
from kbuild.system import scratch as scratches
from kbuild.system.processes import Finished, Processes

_NVCC_MODES = {Emit.CUBIN: "-cubin", Emit.PTX: "-ptx", Emit.OBJECT: "-c", Emit.PROOF: "-c"}
_TELL_OF_THE_CLOCK = ("-Wdate-time", "-Wno-error=date-time")
_INLINE_PTX = re.compile(r"// begin inline asm.*?// end inline asm", re.S)


def argument(path: str) -> str:
    """A path that no compiler takes for an option."""
    return os.path.join(".", path) if path.startswith(("-", "@")) else path


def _kept(folder: str, suffix: str) -> bytes:
    """What nvcc left there under --keep."""
    kept = (os.path.join(folder, name) for name, _ in files.listing(folder) if name.endswith(suffix))
    return b"\n".join(files.read_file(path, limit=None) for path in kept)


def _proved(job: Job, output: str, scratch: str) -> Proved:
    ptx, content = encoding.to_text(_kept(scratch, ".ptx")), files.read_file(output, limit=None)
    is_relocatable = bool(ptx) and job.line.is_relocatable
    found = symbols.of_object(content, encoding.to_text(_kept(scratch, ".cpp4.ii")), ptx if is_relocatable else "")
    return Proved(sorted(set(_INLINE_PTX.findall(ptx))), found, content if is_relocatable else b"")


def _made(job: Job, output: str, scratch: str) -> tuple[bytes, str]:
    """The result, and its kernels' signatures."""
    if job.emit is Emit.PROOF:
        return _proved(job, output, scratch).packed(), ""
    ptx = b""
    if job.emit is Emit.CUBIN:
        is_ptx = job.engine is Engine.PTXAS or job.source.endswith(".ptx")
        ptx = files.read_file(os.path.join(job.root, job.source)) if is_ptx else _kept(scratch, ".ptx")
    return files.read_file(output, limit=None), signatures.of_ptx(ptx)


def _output(job: Job, scratch: str) -> str:
    return os.path.join(scratch, "output.o" if job.emit.has_host_pass else f"output{job.emit.suffix}")


def _outcome(job: Job, finished: Finished, reads: Reads, scratch: str) -> Outcome:
    listed = tuple(path for path in reads.paths or () if not path.startswith(scratch + os.sep)) or None
    status, log, output = finished.status, finished.log.replace(scratch + os.sep, ""), _output(job, scratch)
    if status == 0 and os.path.exists(output) and os.path.getsize(output):
        if not scratches.has_room(scratch) or not validation.is_whole(output, files.read_file(output, limit=None)):
            problem = f"error: the output may be cut short; make room in {os.path.dirname(scratch)}, or set TMPDIR"
            return Outcome(None, problem, listed, transient=True)
        made, kernels = _made(job, output, scratch)
        return Outcome(made, log, listed, signatures=kernels, gap=reads.gap)
    log = log if status else f"{log}error: the compiler wrote no output"
    is_transient = not 0 < status < 128 and status != 255
    return Outcome(
        None, log.strip() or f"error: the compiler ended with status {status}", listed, is_transient, gap=reads.gap
    )


def _files(job: Job, scratch: str) -> list[str]:
    """The end of its command."""
    if not job.instances:
        return [argument(job.source), "-o", _output(job, scratch)]
    Path(scratch, "instances.cu").write_text(instances.source(job.instances))
    return ["-include", argument(job.source), os.path.join(scratch, "instances.cu"), "-o", _output(job, scratch)]


class _Prelude(NamedTuple):
    """What jobs must have in common to share a precompiled header."""

    headers: tuple[str, ...]
    flags: tuple[str, ...]  # without the job's own macros and folders

    @classmethod
    def of(cls, job: Job) -> _Prelude:
        flags = (one for one in job.flags if not one.startswith(("-D", "-I")) or one.startswith(("-DNDEBUG", "-D_")))
        return cls(job.prelude, tuple(flags))


class _Precompiled(NamedTuple):
    header: str
    read: tuple[str, ...]


class Commands:
    def __init__(self, compilers: Compilers, processes: Processes) -> None:
        self._compilers = compilers
        self._processes = processes
        self._cleanup = contextlib.ExitStack()
        self._guard = threading.Lock()
        self._wanted: Counter[_Prelude] = Counter()
        self._precompiled: dict[_Prelude, _Precompiled | None] = {}

    def close(self) -> None:
        self._cleanup.close()

    def expect(self, jobs: Iterable[Job]) -> None:
        """A precompiled header pays only if several of these jobs share it."""
        self._wanted.update(_Prelude.of(job) for job in jobs if job.prelude)

    def _environment(self, job: Job, scratch: str) -> dict[str, str]:
        """What the compiler leaves in its temporary folder goes with ours."""
        return {**self._compilers.environment, "TMPDIR": scratch, "PWD": job.root}

    def _run(self, command: Sequence[str], job: Job, scratch: str) -> Finished:
        return self._processes.run([*command, *_files(job, scratch)], job.root, self._environment(job, scratch))

    def _includes(self, job: Job) -> list[str]:
        # The libraries' headers go last, so that a toolkit which has its own uses those.
        libraries = (word for folder in self._compilers.library_dirs(job) for word in ("-isystem", folder))
        return [*(f"-I{folder}" for folder in self._compilers.own_include_dirs(job)), *libraries]

    def _nvcc(self, job: Job, scratch: str, steps: StepCache) -> Outcome:
        words = [str(self._compilers.toolkit.nvcc), _NVCC_MODES[job.emit], *job.flags, *self._includes(job)]
        words += [
            *self._compilers.host_option(job),
            f"-Xcompiler={','.join(_TELL_OF_THE_CLOCK)}",
            *_files(job, scratch),
        ]
        result = Ladder(steps, self._processes).run(Command(words, job.root, self._environment(job, scratch), scratch))
        reads = result.reads._replace(paths=(job.source,)) if job.source.endswith(".ptx") else result.reads
        return _outcome(job, result.finished, reads, scratch)._replace(
            rung=result.rung, seconds=result.finished.seconds, seconds_saved=result.saved, dated=result.dated
        )

    def _precompile(self, prelude: _Prelude, job: Job) -> _Precompiled | None:
        folder = self._cleanup.enter_context(scratches.folder())
        header = os.path.join(folder, "prelude.h")
        Path(header).write_text("".join(f"#include <{name}>\n" for name in prelude.headers), encoding="utf-8")
        command = [self._compilers.host("g++").program, *prelude.flags, *self._includes(job)]
        command += ["-x", "c++-header", header, "-MD", "-MF", f"{header}.d"]
        if self._processes.run(command, folder, self._compilers.environment).status:
            return None
        return _Precompiled(header, tuple(path for path in depfile.read(f"{header}.d") or () if path != header))

    def _precompiled_header(self, job: Job) -> _Precompiled | None:
        prelude = _Prelude.of(job)
        # A precompiled header is made in a folder of its own, where a file that a flag names would not be found.
        if self._wanted[prelude] < 2 or any(flag.startswith(("@", "-i")) for flag in prelude.flags):
            return None
        with self._guard:
            if prelude not in self._precompiled:
                self._precompiled[prelude] = self._precompile(prelude, job)
            return self._precompiled[prelude]

    def _host(self, job: Job, scratch: str) -> Outcome:
        header, read = self._precompiled_header(job) or ("", ())
        # nvcc includes its runtime header in every .cu file.
        implicit = ["cuda_runtime.h"] if job.source.endswith(".cu") else []
        first = [header] if header else job.prelude or implicit
        compiler, language = self._compilers.host("g++").program, "c" if job.source.endswith(".c") else "c++"
        command = [compiler, "-c", *(word for name in first for word in ("-include", name))]
        command += [*job.flags, *self._includes(job), *_TELL_OF_THE_CLOCK, "-x", language, *_files(job, scratch)]
        environment = self._environment(job, scratch)
        choosing = [compiler, *host_driver.choosing_options(job.flags, job.source)]
        finished, reads = host_reads.compile_source(
            lambda step: self._processes.run(step.words, job.root, environment),
            dryrun.Step(dryrun.Kind.HOST, tuple(command)),
            job.root,
            has_gnu_assembler=host_driver.identify(choosing, language, job.root, environment).has_gnu_assembler,
        )
        outcome = _outcome(job, finished, reads, scratch)
        if outcome.read is None:
            return outcome
        own = (path for path in outcome.read if not header or not path.startswith(header))
        return outcome._replace(read=(*own, *read))

    def run(self, job: Job, steps: StepCache) -> Outcome:
        with scratches.folder() as scratch:
            if job.engine is not Engine.PTXAS:
                return self._nvcc(job, scratch, steps) if job.engine is Engine.NVCC else self._host(job, scratch)
            if job.emit is Emit.PTX:
                return Outcome(files.read_file(os.path.join(job.root, job.source)), "", (job.source,))
            finished = self._run([str(self._compilers.toolkit.ptxas), *job.flags], job, scratch)
            return _outcome(job, finished, Reads((job.source,)), scratch)
