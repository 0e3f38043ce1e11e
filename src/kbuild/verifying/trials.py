"""Compiles entries with one release, and says what that proves."""

from __future__ import annotations

import enum
import os
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from kbuild.compiling import logs
from kbuild.compiling.builder import Builder, without_output
from kbuild.compiling.job import Emit, Refusal, Step
from kbuild.compiling.proved import Proved
from kbuild.compiling.results import Made, Product
from kbuild.cuda import catalog, headers
from kbuild.nvcc.toolkits import libraries
from kbuild.nvcc.toolkits.engines import Engine
from kbuild.project.lock.record import EVERY_KERNEL
from kbuild.project.manifest import generated
from kbuild.project.manifest.dispatch import lacks_target
from kbuild.project.manifest.linking import Links
from kbuild.project.manifest.model import Entry, Source
from kbuild.project.sources.location import Location
from kbuild.system.enums import Word
from kbuild.system.privacy import Boundary
from kbuild.verifying.commands import Commands, InCommand
from kbuild.verifying.linking import Linker
from kbuild.verifying.reads import Reads, ReadsOf, together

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
    """What a trial would need to prove something."""

    TOOLKIT = enum.auto()
    LIBRARY = enum.auto()
    HOST_COMPILER = enum.auto()
    TIME = enum.auto()


class Warned(NamedTuple):
    """A compiler's warning that foretells a failure."""

    message: str
    location: Location | None


class Trial(NamedTuple):
    verdict: Verdict
    reason: str = ""
    log: str = ""
    cached: bool = False
    blamed: Location | None = None  # in the project
    lack: Lack | None = None
    library: str = ""  # whose headers it lacked
    asm: str | None = None  # the inline PTX that it emitted, if all of that was seen
    reads: Reads = Reads()
    needs: frozenset[str] = frozenset()  # the other kernels that its link rests on
    warning: Warned | None = None
    is_of_ptxas: bool = False

    @property
    def is_whole(self) -> bool:
        return self.verdict in (Verdict.BUILDS, Verdict.FAILS)

    @property
    def lacks_toolkit(self) -> bool:
        return self.lack is Lack.TOOLKIT


class _Attempt(NamedTuple):
    steps: list[Step]
    left_out: list[str]  # what it will not prove, and why


def _objects(made: Made) -> list[Proved]:
    return [Proved.unpacked(product.output) for product in made.products if product.job.emit is Emit.PROOF]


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
    """A proof covers every source of an entry, on the host and the device pass, and their link; or it is partial."""

    def __init__(self, builder: Builder, links: Mapping[str, Links], *, device_only: bool, any_host: bool) -> None:
        """`links` are by manifest. `any_host` lifts nvcc's cautious limit on the host compiler's version."""
        self._builder = builder
        self._links = links
        self._extra = _ANY_HOST if any_host else ()
        self._commands = Commands(builder.compilers)
        self._reads = ReadsOf(builder)
        self._compiled: dict[Entry, Trial] = {}
        self._device_only = device_only
        self._has_nvcc = builder.engine is Engine.NVCC

    def _step(self, entry: Entry, source: Source, extra: tuple[str, ...], left_out: list[str]) -> Step | None:
        planner, release = self._builder.planner, self._builder.release
        if source.is_ptx or source.nvrtc_options is not None:
            return Step(planner.job(Emit.CUBIN, entry, source))
        is_host_only = planner.is_host_only(entry, source)
        if not self._has_nvcc and not entry.by_host:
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

    def _attempt(self, entry: Entry) -> _Attempt | Trial:
        """What to compile, or the verdict if it needs no compile."""
        release = self._builder.release
        left_out: list[str] = []
        if not self._has_nvcc and lacks_target(entry, release):
            return Trial(Verdict.FAILS, f"CUDA {release} has no target {entry.arch}")
        try:
            entry, flags, error = self._commands.of(entry) if self._has_nvcc else InCommand(entry)
            if error:
                return Trial(Verdict.FAILS, f"its command's targets are refused together: {error}")
            steps = [step for one in entry.sources if (step := self._step(entry, one, flags + self._extra, left_out))]
            if not steps:
                return Trial(Verdict.UNPROVED, "; ".join(dict.fromkeys(left_out)))
            return _Attempt(self._builder.runnable(steps), left_out)
        except Refusal as refusal:
            return Trial(Verdict.UNPROVED, str(refusal))

    def _generated_place(self, entry: Entry, header: str, failure: logs.Failure) -> str:
        """Returns the one of the build's own files or folders that the compiler looked in for the header, if any."""
        beside = [os.path.dirname(name) for name, _, _ in failure.places]
        return generated.place_of(entry, header, self._builder.release, beside)

    def _unproved(self, entry: Entry, failed: Product) -> Trial | None:
        """None if the failure is the entry's own."""
        failure, release = logs.failure(failed.log), self._builder.release
        unproved = Trial(Verdict.UNPROVED, failure.line, failed.log, failed.cached)
        if failed.is_left:
            return unproved._replace(lack=Lack.TIME)
        if failed.control_error:
            reason = f"{self._builder.machine_fault(failed)}, or pass --install"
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
        if header and not catalog.shipped(header) and (place := self._generated_place(entry, header, failure)):
            reason = f"{header} was not found, and the build may generate it in {place}; configure the build first"
            return unproved._replace(reason=reason)
        # What NVRTC's front end rejects, nvcc's may well accept. Their assembler is the same.
        is_its_own = any(one.path == failed.job.source and one.nvrtc_options is not None for one in entry.sources)
        if failed.job.engine is Engine.NVRTC and not is_its_own and not failure.is_of_ptxas:
            reason = f"CUDA {release} has no working nvcc here, and NVRTC says: {failure.line}"
            return unproved._replace(reason=reason)
        return None

    def _judged(self, entry: Entry, attempt: _Attempt, made: Made) -> Trial:
        reads = together(self._reads(entry, product) for product in made.products)
        trial = Trial(Verdict.BUILDS, cached=made.cached, reads=reads)
        if warning := logs.foretelling(made.log):
            trial = trial._replace(warning=Warned(warning.message, _blamed(warning, entry, self._builder)))
        if (failed := made.failure) is None:
            is_seen = all(product.job.emit is Emit.PROOF for product in made.products)
            return trial._replace(
                verdict=Verdict.PARTIAL if attempt.left_out else Verdict.BUILDS,
                reason="; ".join(dict.fromkeys(attempt.left_out)),
                asm="\n".join(block for one in _objects(made) for block in one.asm) if is_seen else None,
            )
        if unproved := self._unproved(entry, failed):
            return unproved
        failure = logs.failure(failed.log)
        blamed = _blamed(failure, entry, self._builder)
        reason = failure.message if blamed or failure.is_of_ptxas else failure.line
        return trial._replace(
            verdict=Verdict.FAILS, reason=reason, log=failed.log, blamed=blamed, is_of_ptxas=failure.is_of_ptxas
        )

    def _compile(self, entries: Sequence[Entry]) -> dict[Entry, list[Proved] | None]:
        """Notes each entry's trial, less the link, and returns the objects of those that wholly built."""
        attempts = {entry: self._attempt(entry) for entry in entries}
        plans = {entry: attempt.steps for entry, attempt in attempts.items() if isinstance(attempt, _Attempt)}
        made = self._builder.make(plans, lambda one: one if one.job.emit is Emit.PROOF else without_output(one))
        for entry, one in attempts.items():
            self._compiled[entry] = self._judged(entry, one, made[entry]) if isinstance(one, _Attempt) else one
        return {e: _objects(made[e]) if self._compiled[e].verdict is Verdict.BUILDS else None for e in entries}

    def _linked(self, entry: Entry, linker: Linker) -> Trial:
        """A source that has no manifest is not linked, since its other half may be anywhere."""
        trial, links = self._compiled[entry], self._links.get(entry.manifest)
        if trial.verdict is not Verdict.BUILDS or links is None:
            return trial
        error, needs, is_unproved = linker.link(entry, links)
        names = {name for link in links.of(entry) for name in link.kernels} if EVERY_KERNEL in needs else needs
        mates = (links.entry_of(name, entry.arch) for name in sorted(names))
        others = {mate: self._compiled[mate] for mate in mates if mate in self._compiled}
        for mate, other in others.items():
            if other.verdict in (Verdict.UNPROVED, Verdict.PARTIAL) and not error:
                reason = f"it is linked with {mate and mate.name}: {other.reason}"
                return Trial(Verdict.UNPROVED, reason, lack=other.lack, library=other.library)
        trial = trial._replace(needs=needs, reads=together([trial.reads, *(one.reads for one in others.values())]))
        if not error:
            return trial
        place = trial.warning and trial.warning.location
        return trial._replace(verdict=Verdict.UNPROVED if is_unproved else Verdict.FAILS, reason=error, blamed=place)

    def try_all(self, entries: Mapping[int, Entry]) -> dict[int, Trial]:
        self._builder.warn_of_dialects(entries.values())
        linker = Linker(self._builder, self._compile(list(entries.values())), self._compile)
        return {index: self._linked(entry, linker) for index, entry in entries.items()}
