"""Compiles entries with one release, and says what that proves."""

from __future__ import annotations

import contextlib
import enum
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from kbuild.analysis.includes import Scanner
from kbuild.compiler import causes, plan
from kbuild.compiler.choose import usable_engines
from kbuild.compiler.job import Job
from kbuild.compiler.kit import Kit, tvm_ffi_includes
from kbuild.compiler.plan import Planner, Refusal
from kbuild.compiler.results import first_error
from kbuild.compiler.session import Options, Product, Session
from kbuild.cuda.releases import Release
from kbuild.manifest.model import Entry
from kbuild.toolchain.toolkit import Toolkit

_ANY_HOST = ("-allow-unsupported-compiler",)


class Status(str, enum.Enum):
    BUILDS = "builds"
    FAILS = "fails"
    PARTIAL = "partial"  # everything that could be tried builds, but not everything could be
    UNPROVED = "unproved"


class Trial(NamedTuple):
    status: Status
    reason: str = ""
    log: str = ""
    cached: bool = False


class _Attempt(NamedTuple):
    jobs: list[Job]
    caveat: str


class Bench:
    """One release's compilers."""

    def __init__(self, toolkit: Toolkit, options: Options, scanner: Scanner, device_only: bool) -> None:
        self.release: Release = toolkit.release
        self._engines = usable_engines(toolkit)
        self._device_only = device_only
        kit = Kit(toolkit)
        self._session = Session(kit, options, scanner, keep_failures=True)
        self._planner = Planner(self.release, "nvcc" if "nvcc" in self._engines else "nvrtc", scanner, kit.environment)

    def close(self) -> None:
        self._session.close()

    def _attempt(self, entry: Entry, emit: str, extra: tuple[str, ...]) -> _Attempt:
        jobs, caveat, has_nvcc = [], "", "nvcc" in self._engines
        for source in entry.sources:
            is_host = self._planner.is_host_only(entry, source)
            if is_host and (self._device_only or not source.path.endswith(".cu")):
                continue
            if not has_nvcc and not source.path.endswith(".ptx") and source.nvrtc_options is None:
                caveat = (
                    f"CUDA {self.release} has no working nvcc here, so NVRTC stood in: "
                    "that proves the PTX, not the flags or the host code"
                )
                if is_host:
                    continue
            job = self._planner.device_job(emit, entry, source, extra if source.nvrtc_options is None else ())
            if job.engine not in self._engines:
                raise Refusal(f"CUDA {self.release} has no working {'nvcc' if caveat else job.engine} here")
            if is_host and job.tvm_ffi and not tvm_ffi_includes():
                caveat = f"{source.path} was left out, because tvm-ffi is not installed"
            else:
                jobs.append(job)
        return _Attempt(jobs, caveat)

    def _run(self, attempts: Mapping[int, _Attempt]) -> dict[Job, Product]:
        products: dict[Job, Product] = {}

        def keep(job: Job, product: Product) -> None:
            products[job] = product if job.emit == "ptx" else product._replace(output=product.output and b"")

        self._session.run([job for attempt in attempts.values() for job in attempt.jobs], keep)
        return products

    def _judged(self, attempt: _Attempt, products: Mapping[Job, Product]) -> Trial:
        cached = all(products[job].cached for job in attempt.jobs)
        failed = [(job, products[job]) for job in attempt.jobs if products[job].output is None]
        if not failed:
            return Trial(Status.PARTIAL if attempt.caveat else Status.BUILDS, attempt.caveat, cached=cached)
        job, product = failed[0]
        error = first_error(product.log)
        if causes.blames_the_host(product.log):
            reason = f"the host compiler is too new for CUDA {self.release}; set NVCC_CCBIN to an older g++"
            return Trial(Status.UNPROVED, reason, product.log, cached)
        # What NVRTC's front end rejects, nvcc's may well accept. Their assembler is the same.
        if product.transient or (attempt.caveat and job.engine == "nvrtc" and not error.startswith("ptxas")):
            return Trial(
                Status.UNPROVED, "; ".join(filter(None, (attempt.caveat.partition(":")[0], error))), product.log, cached
            )
        return Trial(Status.FAILS, error, product.log, cached)

    def try_all(self, entries: Mapping[int, Entry], extra: tuple[str, ...] = ()) -> dict[int, Trial]:
        trials, attempts = {}, {}
        for index, entry in entries.items():
            try:
                if "nvcc" not in self._engines and plan.lacks_target(entry, self.release):
                    trials[index] = Trial(Status.FAILS, f"CUDA {self.release} has no target {entry.arch}")
                else:
                    attempts[index] = self._attempt(entry, "cubin", extra)
            except Refusal as refusal:
                trials[index] = Trial(Status.UNPROVED, str(refusal))
        products = self._run(attempts)
        trials.update((index, self._judged(attempt, products)) for index, attempt in attempts.items())
        # nvcc's own limit on the host compiler's version is cautious, and says nothing of the entry.
        refused = {
            index: entries[index] for index, trial in trials.items() if "allow-unsupported-compiler" in trial.log
        }
        return {**trials, **self.try_all(refused, _ANY_HOST)} if refused and not extra else trials

    def emitted_ptx(self, entries: Mapping[int, Entry]) -> dict[int, Sequence[str]]:
        attempts = {}
        for index, entry in entries.items() if "nvcc" in self._engines else ():
            with contextlib.suppress(Refusal):
                attempts[index] = _Attempt(
                    [step.job for step in self._planner.device_steps("ptx", entry, _ANY_HOST)], ""
                )
        products = self._run(attempts)
        outputs = {index: [products[job].output for job in attempt.jobs] for index, attempt in attempts.items()}
        return {
            index: [text.decode("latin-1") for text in texts if text] for index, texts in outputs.items() if all(texts)
        }
