"""`compile`: builds a selection with one toolkit."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import NamedTuple

from kbuild.compiling import logs, outputs, prebuilt
from kbuild.compiling.batch import Batch
from kbuild.compiling.builder import Builder, without_output
from kbuild.compiling.job import Emit, Job, Refusal
from kbuild.compiling.options import Options
from kbuild.compiling.package import libraries
from kbuild.compiling.results import Built, Product, Status
from kbuild.cuda.releases import Release
from kbuild.errors import ToolchainError
from kbuild.nvcc.toolkits.choose import NoCompilerError, choose
from kbuild.nvcc.toolkits.engines import Engine
from kbuild.project.manifest.model import Entry

# What `--emit` asks for. A library is linked from objects.
EMITS = {"cubin": Emit.CUBIN, "ptx": Emit.PTX, "so": Emit.OBJECT}
_VERBOSE_PTXAS = ("-Xptxas=-v",)


class Request(NamedTuple):
    emit: Emit = Emit.CUBIN
    engine: Engine | None = None  # None for whichever the manifest implies, and can run
    out: str | None = None  # absolute
    nvcc: str | None = None
    cuda: Release | None = None
    resources: bool = False
    overwrite: bool = False  # libraries that kbuild did not make


def _into_the_cache(batch: Batch, emit: Emit) -> None:
    builder = batch.builder
    planned = batch.plan(lambda entry: builder.planner.device_steps(emit, entry))

    def take(product: Product) -> Product:
        if product.ok and product.path is None:
            raise outputs.unwritable_cache(builder.caches.store.root)
        return without_output(product)

    made = builder.make(planned, take)
    # Another process may have evicted what this one is about to point to.
    lost = (index for index, one in made.items() if not all(os.path.exists(p.path) for p in one.products if p.path))
    made |= builder.make({index: planned[index] for index in lost}, take)
    for index, one in made.items():
        batch.conclude(index, one, [product.path or "" for product in one.products])


def _into_a_folder(batch: Batch, emit: Emit, out: str) -> None:
    builder, names = batch.builder, outputs.FileNames(batch.entries, out, emit.suffix)
    planned = batch.plan(lambda entry: builder.planner.device_steps(emit, entry))
    for job in (step.job for steps in planned.values() for step in steps):
        names.protect(os.path.join(job.root, name) for name in builder.inputs.describe(job).files)
    places: dict[int, list[str]] = {}
    places_of: dict[Job, list[str]] = defaultdict(list)
    for index, steps in planned.items():
        try:
            places[index] = names.of(batch.entries[index], [step.job.source for step in steps])
        except Refusal as refusal:
            batch.settle(index, Status.FAILED, str(refusal))
            continue
        for step, place in zip(steps, places[index], strict=True):
            places_of[step.job].append(place)

    def take(product: Product) -> Product:
        if product.ok:
            for place in places_of[product.job]:
                outputs.write(place, product.output)
        return without_output(product)

    for index, made in builder.make({index: planned[index] for index in places}, take).items():
        batch.conclude(index, made, places[index])
    current = {path for built in batch.results.values() for path in built.outputs}
    for built in batch.results.values():
        if built.status is not Status.SKIPPED:
            names.clear(built.entry, keep=current)


def _add_resources(batch: Batch) -> None:
    """`ptxas -v` is recorded in the cubin, so the figures come from a cached compile of their own."""
    plans = {
        index: batch.builder.planner.device_steps(Emit.CUBIN, built.entry, _VERBOSE_PTXAS)
        for index, built in batch.results.items()
        if built.status in (Status.COMPILED, Status.CACHED)
    }
    for index, made in batch.builder.make(plans, without_output).items():
        batch.results[index] = batch.results[index]._replace(kernels=tuple(logs.kernels_in(made.log)))


def _without_a_compiler(entries: Sequence[Entry], request: Request, options: Options) -> list[Built] | None:
    if request.emit is Emit.OBJECT or request.nvcc:
        return None
    found = prebuilt.build(entries, request.emit, request.engine, request.cuda, request.out, options)
    return found if any(built.status is Status.CACHED for built in found) else None


def build(
    entries: Sequence[Entry], by_name: Collection[tuple[str, str]], request: Request, options: Options
) -> list[Built]:
    """`by_name` are the (manifest, name) of the entries that must not be skipped."""
    links = request.emit is Emit.OBJECT
    if links and request.engine is Engine.NVRTC:
        raise ToolchainError(
            "--emit so needs nvcc for the host code; entries with an nvrtc record use NVRTC by themselves"
        )
    if not entries:
        return []
    sources = [source.path for entry in entries for source in entry.sources]
    try:
        choice = choose(Engine.NVCC if links else request.engine, request.nvcc, request.cuda, sources=sources)
    except NoCompilerError:
        if (found := _without_a_compiler(entries, request, options)) is None:
            raise
        options.log("no compiler was found; using the cache alone")
        return found
    options.log(f"using {choice.engine} from {choice.toolkit}")
    if choice.toolkit.mismatch:
        options.warn(choice.toolkit.mismatch)
    with Builder(choice, options, explicit=request.engine is not None and not links) as builder:
        batch = Batch(entries, by_name, builder)
        if links:
            libraries.build(batch, request.out, overwrite=request.overwrite)
        elif request.out:
            _into_a_folder(batch, request.emit, request.out)
        else:
            _into_the_cache(batch, request.emit)
        batch.last_builds.save()
        if request.resources:
            _add_resources(batch)
    return [batch.results[index] for index in range(len(entries))]
