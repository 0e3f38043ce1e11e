"""Compiles entries with one release, and says what that proves."""

from __future__ import annotations

import enum
from collections.abc import Mapping
from typing import NamedTuple

from kbuild.analysis.findings import Location
from kbuild.build import logs
from kbuild.build.builder import Builder, without_output
from kbuild.build.job import Emit, Refusal, Step
from kbuild.build.results import Made, Product
from kbuild.cuda import catalog, headers
from kbuild.manifest.dispatch import lacks_target
from kbuild.manifest.model import Entry, Source
from kbuild.system.privacy import Boundary
from kbuild.toolchain import libraries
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


class Lack(enum.Enum):
    """What `--install` could get, so that a trial proves something."""

    TOOLKIT = enum.auto()
    LIBRARY = enum.auto()
    HOST_COMPILER = enum.auto()


class Trial(NamedTuple):
    verdict: Verdict
    reason: str = ""
    log: str = ""
    cached: bool = False
    blamed: Location | None = None  # in the project
    lack: Lack | None = None
    library: str = ""  # whose headers it lacked
    asm: str | None = None  # the inline PTX that it emitted, if all of that was seen
    touched: tuple[str, ...] = ()  # the project's files that the compiler read or missed
    is_of_ptxas: bool = False
    stand_in_error: str = ""  # what NVRTC's front end said, in the place of an nvcc

    @property
    def lacks_toolkit(self) -> bool:
        return self.lack is Lack.TOOLKIT


class _Attempt(NamedTuple):
    steps: list[Step]
    left_out: list[str]  # what it will not prove, and why


def _blamed(failure: logs.Failure, entry: Entry, builder: Builder) -> Location | None:
    boundary = Boundary.around(entry.manifest)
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
        job = planner.job(Emit.PROOF, entry, source, extra)
        absent = next((one for one in job.dependencies if not one.include_dirs), None)
        if absent and is_host_only:
            left_out.append(f"{source.path} was left out: {absent.how_to_get}")
            return None
        return Step(job)

    def _attempt(self, entry: Entry, extra: tuple[str, ...]) -> _Attempt:
        left_out: list[str] = []
        steps = [step for source in entry.sources if (step := self._step(entry, source, extra, left_out))]
        return _Attempt(self._builder.runnable(steps), left_out)

    def _unproved(self, entry: Entry, failed: Product) -> Trial | None:
        """None if the failure is the entry's own."""
        failure, release = logs.failure(failed.log), self._builder.release
        unproved = Trial(Verdict.UNPROVED, failure.line, failed.log, failed.cached)
        if failure.blames_the_host:
            reason = (
                f"the host compiler is too new for CUDA {release}; pass --install, or set NVCC_CCBIN to an older g++"
            )
            return unproved._replace(reason=reason, lack=Lack.HOST_COMPILER)
        if failed.transient:
            return unproved
        header = failure.missing_header or ""
        library = libraries.library_of(header)
        is_shipped = release in catalog.shipped(header)
        if library and not libraries.has(release, library) and (is_shipped or not catalog.shipped(header)):
            reason = f"this CUDA {release} lacks the headers of {library}; --install fetches them"
            return unproved._replace(reason=reason, lack=Lack.LIBRARY, library=library)
        if is_shipped or headers.is_system(header):
            return unproved._replace(reason=f"this machine's CUDA {release} cannot find <{header}>")
        # What NVRTC's front end rejects, nvcc's may well accept. Their assembler is the same.
        is_its_own = any(one.path == failed.job.source and one.nvrtc_options is not None for one in entry.sources)
        if failed.job.engine is Engine.NVRTC and not is_its_own and not failure.is_of_ptxas:
            reason = f"CUDA {release} has no working nvcc here, and NVRTC says: {failure.line}"
            return unproved._replace(reason=reason, stand_in_error=failure.message)
        return None

    def _judged(self, entry: Entry, attempt: _Attempt, made: Made) -> Trial:
        touched = tuple(entry.locate(name) for product in made.products for name in product.read)
        if (failed := made.failure) is None:
            verdict = Verdict.PARTIAL if attempt.left_out else Verdict.BUILDS
            is_seen = all(product.job.emit is Emit.PROOF for product in made.products)
            asm = b"".join(product.output for product in made.products).decode("latin-1") if is_seen else None
            return Trial(
                verdict, "; ".join(dict.fromkeys(attempt.left_out)), cached=made.cached, asm=asm, touched=touched
            )
        if unproved := self._unproved(entry, failed):
            return unproved
        failure = logs.failure(failed.log)
        blamed = _blamed(failure, entry, self._builder)
        reason = failure.message if blamed or failure.is_of_ptxas else failure.line
        return Trial(
            Verdict.FAILS, reason, failed.log, made.cached, blamed, touched=touched, is_of_ptxas=failure.is_of_ptxas
        )

    def try_all(self, entries: Mapping[int, Entry], *, any_host: bool = False) -> dict[int, Trial]:
        """`any_host` lifts nvcc's own limit on the host compiler's version, which is cautious."""
        trials, attempts, release = {}, {}, self._builder.release
        self._builder.warn_of_dialects(entries.values())
        for index, entry in entries.items():
            try:
                if not self._has_nvcc and lacks_target(entry, release):
                    trials[index] = Trial(Verdict.FAILS, f"CUDA {release} has no target {entry.arch}")
                else:
                    attempts[index] = self._attempt(entry, _ANY_HOST if any_host else ())
            except Refusal as refusal:
                trials[index] = Trial(Verdict.UNPROVED, str(refusal))
        plans = {index: attempt.steps for index, attempt in attempts.items()}
        made = self._builder.make(plans, lambda one: one if one.job.emit is Emit.PROOF else without_output(one))
        return trials | {index: self._judged(entries[index], attempts[index], made[index]) for index in attempts}
