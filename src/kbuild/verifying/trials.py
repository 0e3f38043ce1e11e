"""Compiles entries with one release, and says what that proves."""

from __future__ import annotations

import enum
import os
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from kbuild.compiling import logs
from kbuild.compiling.builder import Builder, without_output
from kbuild.compiling.job import Emit, Refusal, Step
from kbuild.compiling.proved import ProofOutput
from kbuild.compiling.results import EntryProducts, Product
from kbuild.cuda import catalog, headers
from kbuild.nvcc.toolkits import libraries
from kbuild.nvcc.toolkits.engines import Engine
from kbuild.project.lock.record import EVERY_KERNEL
from kbuild.project.manifest import generated
from kbuild.project.manifest.dispatch import lacks_target
from kbuild.project.manifest.linking import Links
from kbuild.project.manifest.model import Entry, Source
from kbuild.project.sources.location import Location
from kbuild.system.enums import StrEnum
from kbuild.system.privacy import Boundary
from kbuild.verifying.commands import TargetFlagResolver, TargetFlags
from kbuild.verifying.linking import Linker
from kbuild.verifying.reads import ReadCollector, Reads, merge_reads

_ANY_HOST_FLAGS = ("-allow-unsupported-compiler",)


class Verdict(StrEnum):
    """Says how a trial ended."""

    BUILDS = "builds"
    FAILS = "fails"
    PARTIAL = "partial"  # everything that was tried builds, but not everything was
    UNPROVED = "unproved"

    @property
    def passed(self) -> bool:
        return self in (Verdict.BUILDS, Verdict.PARTIAL)


class Missing(enum.Enum):
    """Names what an unproved trial would have needed to reach a verdict."""

    TOOLKIT = enum.auto()
    LIBRARY = enum.auto()
    HOST_COMPILER = enum.auto()
    TIME = enum.auto()


class CompilerWarning(NamedTuple):
    """Holds a compiler's warning that the code will fail on a later release."""

    message: str
    location: Location | None


class Trial(NamedTuple):
    """Holds the result of building one entry with one release."""

    verdict: Verdict
    reason: str = ""
    log: str = ""
    cached: bool = False
    error_location: Location | None = None  # only if it is in the project
    missing: Missing | None = None
    missing_library: str = ""  # the CUDA library whose headers were not installed
    asm: str | None = None  # the inline PTX that it emitted, if all of that was seen
    reads: Reads = Reads()  # with those of the kernels that it needs
    own_reads: Reads = Reads()
    needs: frozenset[str] = frozenset()  # the other kernels that its link depends on
    warning: CompilerWarning | None = None
    is_ptxas_error: bool = False

    @property
    def is_conclusive(self) -> bool:
        return self.verdict in (Verdict.BUILDS, Verdict.FAILS)

    @property
    def lacks_toolkit(self) -> bool:
        return self.missing is Missing.TOOLKIT


class _TrialPlan(NamedTuple):
    """Lists the compile steps of one trial."""

    steps: list[Step]
    omissions: list[str]  # what it will not prove, and why


def _objects(made: EntryProducts) -> list[ProofOutput]:
    return [ProofOutput.unpacked(product.output) for product in made.products if product.job.emit is Emit.PROOF]


def _inline_ptx(made: EntryProducts) -> str | None:
    """Returns the inline PTX of an entry's objects, or None if some source was compiled without recording it."""
    if not all(product.job.emit is Emit.PROOF for product in made.products):
        return None
    return "\n".join(block for obj in _objects(made) for block in obj.asm)


def _keep_only_proof_output(product: Product) -> Product:
    return product if product.job.emit is Emit.PROOF else without_output(product)


def _join_distinct(reasons: Sequence[str]) -> str:
    return "; ".join(dict.fromkeys(reasons))


def _location_in_project(failure: logs.Failure, entry: Entry, builder: Builder) -> Location | None:
    """Returns the first place in the project that a compiler's message names. Without a column, it is a whole line."""
    boundary = Boundary.around(entry.manifest)
    for name, line_number, column in failure.places:
        path = entry.locate(name)
        if boundary.may_quote(path) and (source := builder.inputs.reader.text_of(path)):
            if column:
                return Location(path, line_number, column, 1)
            line = "".join(source.text.split("\n", line_number)[line_number - 1 : line_number]).rstrip()
            indent = len(line) - len(line.lstrip())
            return Location(path, line_number, indent + 1, len(line) - indent)
    return None


class Prover:
    """Runs the trials of some entries with one toolkit.

    A full proof covers every source of an entry, on the host and the device pass, and their link. Anything less is
    partial.
    """

    def __init__(self, builder: Builder, links: Mapping[str, Links], *, device_only: bool, any_host: bool) -> None:
        """Takes the `links` of each manifest. `any_host` lifts nvcc's cautious limit on the host compiler's version."""
        self._builder = builder
        self._links = links
        self._extra_flags = _ANY_HOST_FLAGS if any_host else ()
        self._target_flags = TargetFlagResolver(builder.compilers)
        self._read_collector = ReadCollector(builder)
        self._unlinked_trials: dict[Entry, Trial] = {}
        self._device_only = device_only
        self._has_nvcc = builder.engine is Engine.NVCC

    def _plan_step(
        self, entry: Entry, source: Source, extra_flags: tuple[str, ...], omissions: list[str]
    ) -> Step | None:
        """Returns the step that compiles a source, or None to skip it. Adds what stays unproved to `omissions`."""
        planner = self._builder.planner
        if source.is_ptx or source.nvrtc_options is not None:
            return Step(planner.job(Emit.CUBIN, entry, source))
        is_host_only = planner.is_host_only(entry, source)
        if not self._has_nvcc and not entry.by_host:
            omissions.append(
                f"CUDA {self._builder.release} has no working nvcc here, so NVRTC stood in: "
                "that proves the PTX, not the flags or the host code"
            )
            return None if is_host_only else Step(planner.job(Emit.CUBIN, entry, source))
        if is_host_only and self._device_only:
            omissions.append("its host-only sources were left out, as --device-only asks")
            return None
        job = planner.job(Emit.PROOF, entry, source, extra_flags)
        absent_dependency = next((dependency for dependency in job.dependencies if not dependency.include_dirs), None)
        if absent_dependency and is_host_only:
            omissions.append(f"{source.path} was left out: {absent_dependency.how_to_get}")
            return None
        return Step(job)

    def _plan(self, entry: Entry) -> _TrialPlan | Trial:
        """Returns the steps to compile, or the finished trial if its verdict needs no compile."""
        release = self._builder.release
        if not self._has_nvcc and lacks_target(entry, release):
            return Trial(Verdict.FAILS, f"CUDA {release} has no target {entry.arch}")
        try:
            entry, flags, error = self._target_flags.resolve(entry) if self._has_nvcc else TargetFlags(entry)
            if error:
                return Trial(Verdict.FAILS, f"its command's targets are refused together: {error}")
            steps = []
            omissions: list[str] = []
            for source in entry.sources:
                if step := self._plan_step(entry, source, flags + self._extra_flags, omissions):
                    steps.append(step)
            if not steps:
                return Trial(Verdict.UNPROVED, _join_distinct(omissions))
            return _TrialPlan(self._builder.require_runnable(steps), omissions)
        except Refusal as refusal:
            return Trial(Verdict.UNPROVED, str(refusal))

    def _generated_place(self, entry: Entry, header: str, failure: logs.Failure) -> str:
        """Returns the generated file or folder in which the compiler looked for the header, if there is one."""
        includer_dirs = [os.path.dirname(name) for name, _, _ in failure.places]
        return generated.generated_place_for(entry, header, self._builder.release, includer_dirs)

    def _unproved_trial(self, entry: Entry, product: Product) -> Trial | None:
        """Returns an unproved trial if the failed compile is not the entry's fault, or else None."""
        failure = logs.failure(product.log)
        release = self._builder.release
        trial = Trial(Verdict.UNPROVED, failure.line, product.log, product.cached)
        if product.never_started:
            return trial._replace(missing=Missing.TIME)
        if product.control_error:
            reason = f"{self._builder.machine_fault(product)}, or pass --install"
            return trial._replace(reason=reason, missing=Missing.HOST_COMPILER)
        if product.transient:
            return trial

        header = failure.missing_header or ""
        library = libraries.library_of(header)
        shipped_with = catalog.shipped(header)
        is_shipped = release in shipped_with
        may_be_shipped = is_shipped or not shipped_with
        if library and not libraries.has(release, library) and may_be_shipped:
            reason = f"this CUDA {release} lacks the headers of {library}; --install fetches them"
            return trial._replace(reason=reason, missing=Missing.LIBRARY, missing_library=library)
        if is_shipped or headers.is_system(header):
            return trial._replace(reason=f"this machine's CUDA {release} cannot find <{header}>")
        if header and not shipped_with and (place := self._generated_place(entry, header, failure)):
            reason = f"{header} was not found, and the build may generate it in {place}; configure the build first"
            return trial._replace(reason=reason)

        # nvcc's front end may accept code that NVRTC's rejects. Their assembler is the same.
        is_meant_for_nvrtc = any(
            source.path == product.job.source and source.nvrtc_options is not None for source in entry.sources
        )
        if product.job.engine is Engine.NVRTC and not is_meant_for_nvrtc and not failure.is_from_ptxas:
            reason = f"CUDA {release} has no working nvcc here, and NVRTC says: {failure.line}"
            return trial._replace(reason=reason)
        return None

    def _judge_compiles(self, entry: Entry, plan: _TrialPlan, made: EntryProducts) -> Trial:
        """Turns the results of an entry's compile steps into a trial."""
        reads = merge_reads(self._read_collector.collect(entry, product) for product in made.products)
        trial = Trial(Verdict.BUILDS, cached=made.cached, reads=reads, own_reads=reads)
        if warning := logs.link_warning(made.log):
            location = _location_in_project(warning, entry, self._builder)
            trial = trial._replace(warning=CompilerWarning(warning.message, location))
        failed_product = made.failure
        if failed_product is None:
            verdict = Verdict.PARTIAL if plan.omissions else Verdict.BUILDS
            return trial._replace(verdict=verdict, reason=_join_distinct(plan.omissions), asm=_inline_ptx(made))
        if unproved_trial := self._unproved_trial(entry, failed_product):
            return unproved_trial
        failure = logs.failure(failed_product.log)
        location = _location_in_project(failure, entry, self._builder)
        return trial._replace(
            verdict=Verdict.FAILS,
            reason=failure.message if location or failure.is_from_ptxas else failure.line,
            log=failed_product.log,
            error_location=location,
            is_ptxas_error=failure.is_from_ptxas,
        )

    def _compile(self, entries: Sequence[Entry]) -> dict[Entry, list[ProofOutput] | None]:
        """Compiles the entries, and notes their trials as they stand before the link.

        Returns each entry's objects, or None for an entry that did not build in full.
        """
        plans = {entry: self._plan(entry) for entry in entries}
        steps = {entry: plan.steps for entry, plan in plans.items() if isinstance(plan, _TrialPlan)}
        made = self._builder.make(steps, _keep_only_proof_output)
        objects = {}
        for entry, plan in plans.items():
            trial = self._judge_compiles(entry, plan, made[entry]) if isinstance(plan, _TrialPlan) else plan
            self._unlinked_trials[entry] = trial
            objects[entry] = _objects(made[entry]) if trial.verdict is Verdict.BUILDS else None
        return objects

    def _trials_of_needed_kernels(self, entry: Entry, links: Links, needs: frozenset[str]) -> dict[Entry, Trial]:
        """Returns the unlinked trials of the kernels that the entry's link depends on, where they were compiled."""
        if EVERY_KERNEL in needs:
            needs = frozenset(name for link in links.links_for(entry) for name in link.kernels)
        trials = {}
        for name in sorted(needs):
            needed_entry = links.entry_of(name, entry.arch)
            if needed_entry in self._unlinked_trials:
                trials[needed_entry] = self._unlinked_trials[needed_entry]
        return trials

    def _link(self, entry: Entry, linker: Linker) -> Trial:
        """Links a compiled entry, and returns its final trial.

        A source that has no manifest is not linked, because the rest of its program may be anywhere.
        """
        trial = self._unlinked_trials[entry]
        links = self._links.get(entry.manifest)
        if trial.verdict is not Verdict.BUILDS or links is None:
            return trial
        error, needs, is_unproved = linker.link(entry, links)
        needed_trials = self._trials_of_needed_kernels(entry, links, needs)
        reads = merge_reads([trial.reads, *(needed_trial.reads for needed_trial in needed_trials.values())])
        trial = trial._replace(needs=needs, reads=reads)
        if error:
            verdict = Verdict.UNPROVED if is_unproved else Verdict.FAILS
            location = trial.warning.location if trial.warning else None
            return trial._replace(verdict=verdict, reason=error, error_location=location)
        for needed_entry, needed_trial in needed_trials.items():
            if not needed_trial.is_conclusive:
                return Trial(
                    Verdict.UNPROVED,
                    f"it is linked with {needed_entry.name}: {needed_trial.reason}",
                    missing=needed_trial.missing,
                    missing_library=needed_trial.missing_library,
                )
        return trial

    def try_all(self, entries: Mapping[int, Entry]) -> dict[int, Trial]:
        """Compiles and links the entries, and returns each one's trial under the same key."""
        self._builder.warn_of_dialects(entries.values())
        linker = Linker(self._builder, self._compile(list(entries.values())), self._compile)
        return {index: self._link(entry, linker) for index, entry in entries.items()}
