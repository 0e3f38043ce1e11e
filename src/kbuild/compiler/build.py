"""`compile`: builds a selection with one toolkit."""

from __future__ import annotations

import contextlib
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from kbuild.analysis.includes import Scanner
from kbuild.compiler import outputs, plan
from kbuild.compiler.choose import Choice, NoCompilerError, choose, usable_engines
from kbuild.compiler.history import History
from kbuild.compiler.job import SUFFIXES, Job
from kbuild.compiler.kit import Kit
from kbuild.compiler.plan import Planner, Refusal, Step
from kbuild.compiler.results import Built, kernels_in
from kbuild.compiler.session import Options, Product, Session
from kbuild.cuda.releases import Release
from kbuild.errors import KbuildError, ToolchainError
from kbuild.manifest.dispatch import out_of_range
from kbuild.manifest.model import Entry

_VERBOSE_PTXAS = ("-Xptxas=-v",)


class Request(NamedTuple):
    emit: str = "cubin"  # or "ptx" or "so"
    engine: str = "auto"
    out: str | None = None  # absolute
    nvcc: str | None = None
    cuda: Release | None = None
    resources: bool = False


class Build:
    """Entries are known by their position, because two may have one name."""

    def __init__(
        self,
        entries: Sequence[Entry],
        by_name: Collection[tuple[str, str]],
        request: Request,
        choice: Choice,
        options: Options,
    ) -> None:
        self.entries = entries
        self.request = request
        self.release = choice.toolkit.release
        self.results: dict[int, Built] = {}
        self._by_name = by_name
        self._choice = choice
        self._usable = usable_engines(choice.toolkit)
        scanner, kit = Scanner(), Kit(choice.toolkit)
        self.session = Session(kit, options, scanner)
        self.planner = Planner(
            self.release,
            choice.engine,
            scanner,
            kit.environment,
            explicit=request.engine != "auto" and request.emit != "so",
        )
        self._history = History(self.session.store.root)

    def close(self) -> None:
        self._history.save()
        self.session.close()

    def settle(self, index: int, status: str, reason: str = "") -> None:
        self.results[index] = Built(self.entries[index], status, self._choice.engine, str(self.release), reason=reason)

    def plan(self, steps_of: Callable[[Entry], list[Step]]) -> dict[int, list[Step]]:
        """The steps of the entries that can be built; the others are settled."""
        planned = {}
        repeats = Counter((entry.manifest, entry.name) for entry in self.entries)
        for index, entry in enumerate(self.entries):
            is_named = (entry.manifest, entry.name) in self._by_name
            try:
                if reason := out_of_range(entry, self.release):
                    self.settle(index, "failed" if is_named else "skipped", reason)
                elif plan.lacks_target(entry, self.release):
                    self.settle(
                        index, "failed", f"CUDA {self.release} has no target {entry.arch}; `kbuild check` says more"
                    )
                elif entry.min_cuda and not entry.floor:
                    self.settle(index, "failed", f"its min_cuda, {entry.min_cuda.text!r}, is not a CUDA release")
                elif repeats[entry.manifest, entry.name] > 1:
                    self.settle(index, "failed", "another entry of its manifest has the same name")
                elif not (steps := steps_of(entry)):
                    self.settle(index, "skipped", "has no device code")
                elif lacking := {step.job.engine for step in steps} - {*self._usable, "host"}:
                    need = " and cuda-python" * ("nvrtc" in lacking)
                    self.settle(index, "failed", f"it needs {lacking.pop()}{need} for {self._choice.toolkit}")
                else:
                    planned[index] = steps
            except Refusal as refusal:
                self.settle(index, "failed", str(refusal))
        return planned

    def conclude(self, index: int, made: Sequence[tuple[Job, Product]], paths: Sequence[str]) -> Built:
        entry = self.entries[index]
        why = "; ".join(dict.fromkeys(filter(None, (self._history.note(entry, job, product) for job, product in made))))
        engines = {job.engine for job, _ in made}
        engine = "nvrtc" if "nvrtc" in engines else "nvcc" if "nvcc" in engines else self._choice.engine
        log = "\n".join(product.log for _, product in made if product.log.strip())
        status = "cached" if all(product.cached for _, product in made) else "compiled"
        built = Built(entry, status, engine, str(self.release), tuple(paths), log=log, why=why)
        if failed := next((product for _, product in made if product.output is None), None):
            from kbuild.compiler import causes

            built = built._replace(
                status="failed", outputs=(), reason=causes.explain(entry, self.release, failed.log), log=failed.log
            )
        self.results[index] = built
        return built

    def add_resources(self) -> None:
        """`ptxas -v` is recorded in the cubin, so the figures come from a cached compile of their own."""
        wanted = {
            index: [step.job for step in self.planner.device_steps("cubin", built.entry, _VERBOSE_PTXAS)]
            for index, built in self.results.items()
            if built.status in ("compiled", "cached")
        }
        logs: dict[Job, str] = {}
        self.session.run(
            [job for jobs in wanted.values() for job in jobs], lambda job, product: logs.update({job: product.log})
        )
        for index, jobs in wanted.items():
            kernels = tuple(kernel for job in jobs for kernel in kernels_in(logs[job]))
            self.results[index] = self.results[index]._replace(kernels=kernels)


def _device_code(build: Build) -> None:
    emit, out = build.request.emit, build.request.out
    names = outputs.Names(build.entries, out) if out else None
    places: dict[tuple[str, str], list[str]] = {}

    def steps_of(entry: Entry) -> list[Step]:
        steps = build.planner.device_steps(emit, entry)
        places[entry.manifest, entry.name] = (
            names.of(entry, [step.job.source for step in steps], SUFFIXES[emit]) if names else []
        )
        return steps

    planned = build.plan(steps_of)
    wanted: dict[Job, list[str]] = defaultdict(list)
    for index, steps in planned.items():
        for step, place in zip(steps, places[build.entries[index].manifest, build.entries[index].name], strict=False):
            wanted[step.job].append(place)
    products: dict[Job, Product] = {}

    def deliver(job: Job, product: Product) -> None:
        if product.output is not None and not out and product.path is None:
            raise KbuildError(
                f"the cache {build.session.store.root} cannot be written; pass --out, or set KBUILD_CACHE_DIR"
            )
        for place in wanted[job]:
            if product.output is not None:
                outputs.write(place, product.output)
            elif os.path.lexists(place):
                os.unlink(place)  # what an earlier build left there is stale now
        products[job] = product._replace(output=product.output and b"")

    build.session.run([step.job for steps in planned.values() for step in steps], deliver)
    if not out:
        # Another process may have evicted what this one is about to point to.
        build.session.run(
            [job for job, product in products.items() if product.path and not os.path.exists(product.path)], deliver
        )
    for index, steps in planned.items():
        entry, made = build.entries[index], [(step.job, products[step.job]) for step in steps]
        build.conclude(index, made, places[entry.manifest, entry.name] or [product.path or "" for _, product in made])


def build(
    entries: Sequence[Entry],
    by_name: Collection[tuple[str, str]],
    request: Request,
    options: Options,
    announce: Callable[[str], None] = lambda _: None,
) -> list[Built]:
    if request.emit == "so" and request.engine == "nvrtc":
        raise ToolchainError(
            "--emit so needs nvcc for the host code; entries with an nvrtc record use NVRTC by themselves"
        )
    if not entries:
        return []
    sources = [source.path for entry in entries for source in entry.sources]
    try:
        choice = choose("nvcc" if request.emit == "so" else request.engine, request.nvcc, request.cuda, sources=sources)
    except NoCompilerError as error:
        from kbuild.compiler import prebuilt

        found = (
            prebuilt.build(entries, request.emit, request.engine, request.cuda, request.out, options)
            if request.emit != "so" and not request.nvcc
            else []
        )
        if not any(built.status == "cached" for built in found):
            raise error from None
        announce("no compiler was found; using the cache alone")
        return found
    announce(f"using {choice.engine} from {choice.toolkit}")
    with contextlib.closing(Build(entries, by_name, request, choice, options)) as running:
        if request.emit == "so":
            from kbuild.compiler import libraries

            libraries.build(running)
        else:
            _device_code(running)
        if request.resources:
            running.add_resources()
        return [running.results[index] for index in range(len(entries))]
