"""Compiles entries with one release, and says what that proves."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from kbuild.analysis.findings import Location
from kbuild.build import logs
from kbuild.build.builder import Builder, without_output
from kbuild.build.job import Emit, Refusal, Step
from kbuild.build.plan.planner import lacks_target
from kbuild.build.results import Made
from kbuild.external.known import DEPENDENCIES
from kbuild.manifest.model import Entry, Source
from kbuild.sources.privacy import Boundary, project_of
from kbuild.toolchain.engines import Engine
from kbuild.words import Word

_ANY_HOST = ("-allow-unsupported-compiler",)


class Verdict(Word):
    BUILDS = "builds"
    FAILS = "fails"
    PARTIAL = "partial"  # everything that was tried builds, but not everything was
    UNPROVED = "unproved"

    @property
    def passed(self) -> bool:
        return self in (Verdict.BUILDS, Verdict.PARTIAL)


class Trial(NamedTuple):
    verdict: Verdict
    reason: str = ""
    log: str = ""
    cached: bool = False
    blamed: Location | None = None  # in the project
    lacks_toolkit: bool = False


class _Attempt(NamedTuple):
    steps: list[Step]
    left_out: list[str]  # what it will not prove, and why


def _blamed(failure: logs.Failure, entry: Entry, builder: Builder) -> Location | None:
    boundary = Boundary(project_of(entry.manifest))
    for name, number, column in failure.places:
        path = entry.locate(name)
        if boundary.holds(path) and (source := builder.inputs.reader.text_of(path)):
            line = "".join(source.text.split("\n", number)[number - 1 : number]).rstrip()
            indent = len(line) - len(line.lstrip())
            return (
                Location(path, number, column, 1) if column else Location(path, number, indent + 1, len(line) - indent)
            )
    return None


class Prover:
    """A proof covers every source of an entry, on the host pass and the device pass, or else it is partial."""

    def __init__(self, builder: Builder, *, device_only: bool) -> None:
        self._builder = builder
        self._device_only = device_only
        self._has_nvcc = builder.engine is Engine.NVCC

    def _step(self, entry: Entry, source: Source, extra: tuple[str, ...], left_out: list[str]) -> Step | None:
        planner, release = self._builder.planner, self._builder.release
        if source.is_ptx or source.nvrtc_options is not None:
            return Step(planner.job(Emit.CUBIN, entry, source))
        is_host_only = planner.is_host_only(entry, source)
        if not self._has_nvcc:
            left_out.append(
                f"CUDA {release} has no working nvcc here, so NVRTC stood in: "
                "that proves the PTX, not the flags or the host code"
            )
            return None if is_host_only else Step(planner.job(Emit.CUBIN, entry, source))
        if is_host_only and self._device_only:
            left_out.append("its host-only sources were left out, as --device-only asks")
            return None
        job = planner.job(Emit.OBJECT, entry, source, extra)
        for dependency in (DEPENDENCIES[name] for name in job.dependencies):
            if not dependency.include_dirs():
                if not is_host_only:
                    raise Refusal(dependency.how_to_get)
                left_out.append(f"{source.path} was left out: {dependency.how_to_get}")
                return None
        return Step(job)

    def _attempt(self, entry: Entry, extra: tuple[str, ...]) -> _Attempt:
        left_out: list[str] = []
        steps = [step for source in entry.sources if (step := self._step(entry, source, extra, left_out))]
        return _Attempt(self._builder.runnable(steps), left_out)

    def _judged(self, entry: Entry, attempt: _Attempt, made: Made) -> Trial:
        if (failed := made.failure) is None:
            verdict = Verdict.PARTIAL if attempt.left_out else Verdict.BUILDS
            return Trial(verdict, "; ".join(dict.fromkeys(attempt.left_out)), cached=made.cached)
        failure, release = logs.failure(failed.log), self._builder.release
        unproved = Trial(Verdict.UNPROVED, failure.line, failed.log, made.cached)
        if failure.blames_the_host:
            return unproved._replace(
                reason=f"the host compiler is too new for CUDA {release}; set NVCC_CCBIN to an older g++"
            )
        if failed.transient:
            return unproved
        # What NVRTC's front end rejects, nvcc's may well accept. Their assembler is the same.
        is_its_own = any(
            source.path == failed.job.source and source.nvrtc_options is not None for source in entry.sources
        )
        if failed.job.engine is Engine.NVRTC and not is_its_own and not failure.is_of_ptxas:
            return unproved._replace(reason=f"CUDA {release} has no working nvcc here, and NVRTC says: {failure.line}")
        blamed = _blamed(failure, entry, self._builder)
        reason = failure.message if blamed or failure.is_of_ptxas else failure.line
        return Trial(Verdict.FAILS, reason, failed.log, made.cached, blamed)

    def try_all(self, entries: Mapping[int, Entry], extra: tuple[str, ...] = ()) -> dict[int, Trial]:
        trials, attempts, release = {}, {}, self._builder.release
        for index, entry in entries.items():
            try:
                if not self._has_nvcc and lacks_target(entry, release):
                    trials[index] = Trial(Verdict.FAILS, f"CUDA {release} has no target {entry.arch}")
                else:
                    attempts[index] = self._attempt(entry, extra)
            except Refusal as refusal:
                trials[index] = Trial(Verdict.UNPROVED, str(refusal))
        made = self._builder.make({index: attempt.steps for index, attempt in attempts.items()}, without_output)
        trials.update((index, self._judged(entries[index], attempts[index], made[index])) for index in attempts)
        # nvcc's own limit on the host compiler's version is cautious, and says nothing of the entry.
        refused = {index: entries[index] for index, trial in trials.items() if logs.refuses_the_host(trial.log)}
        return trials | self.try_all(refused, _ANY_HOST) if refused and not extra else trials

    def emitted_ptx(self, entries: Mapping[int, Entry]) -> dict[int, Sequence[str]]:
        if not self._has_nvcc:
            return {}
        plans = {}
        for index, entry in entries.items():
            with contextlib.suppress(Refusal):
                plans[index] = self._builder.planner.device_steps(Emit.PTX, entry, _ANY_HOST)
        return {
            index: [product.output.decode("latin-1") for product in made.products]
            for index, made in self._builder.make(plans).items()
            if not made.failure
        }
