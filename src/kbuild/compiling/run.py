"""Implements `compile`, which builds the selected entries with one toolkit."""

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
from kbuild.compiling.results import BuildResult, EntryProducts, Product, Status
from kbuild.cuda.releases import Release
from kbuild.errors import ToolchainError
from kbuild.nvcc.toolkits.choose import NoCompilerError, choose
from kbuild.nvcc.toolkits.engines import Engine
from kbuild.project.manifest.model import Entry

# What `--emit` asks for. A library is linked from objects.
EMITS = {"cubin": Emit.CUBIN, "ptx": Emit.PTX, "so": Emit.OBJECT}
_VERBOSE_PTXAS = ("-Xptxas=-v",)


class Request(NamedTuple):
    """Holds what the user asked `compile` to produce, and with which toolkit."""

    emit: Emit = Emit.CUBIN
    engine: Engine | None = None  # None for whichever the manifest implies, and can run
    out: str | None = None  # absolute
    nvcc: str | None = None
    cuda: Release | None = None
    resources: bool = False
    overwrite: bool = False  # allows replacing libraries that kbuild did not make


def _was_evicted(made: EntryProducts) -> bool:
    return not all(os.path.exists(product.path) for product in made.products if product.path)


def _build_into_cache(batch: Batch, emit: Emit) -> None:
    """Builds the entries, and reports the files in the cache as their outputs."""
    builder = batch.builder
    planned = batch.plan(lambda entry: builder.planner.device_steps(emit, entry))

    def take(product: Product) -> Product:
        if product.ok and product.path is None:
            raise outputs.unwritable_cache(builder.caches.store.root)
        return without_output(product)

    results = builder.make(planned, take)
    # Another process may have evicted the files that this one is about to point to.
    evicted = {index: planned[index] for index, made in results.items() if _was_evicted(made)}
    results |= builder.make(evicted, take)
    for index, made in results.items():
        batch.record_products(index, made, [product.path or "" for product in made.products])


def _build_into_folder(batch: Batch, emit: Emit, out: str) -> None:
    """Builds the entries, writes their outputs under `out`, and removes their outputs from earlier builds."""
    builder = batch.builder
    names = outputs.FileNames(batch.entries, out, emit.suffix)
    planned = batch.plan(lambda entry: builder.planner.device_steps(emit, entry))
    for steps in planned.values():
        for step in steps:
            names.protect(os.path.join(step.job.root, name) for name in builder.inputs.describe(step.job).files)
    entry_paths: dict[int, list[str]] = {}
    job_paths: dict[Job, list[str]] = defaultdict(list)
    for index, steps in planned.items():
        try:
            entry_paths[index] = names.paths_for(batch.entries[index], [step.job.source for step in steps])
        except Refusal as refusal:
            batch.record_status(index, Status.FAILED, str(refusal))
            continue
        for step, output_path in zip(steps, entry_paths[index], strict=True):
            job_paths[step.job].append(output_path)

    def take(product: Product) -> Product:
        if product.ok:
            for output_path in job_paths[product.job]:
                outputs.write(output_path, product.output)
        return without_output(product)

    for index, made in builder.make({index: planned[index] for index in entry_paths}, take).items():
        batch.record_products(index, made, entry_paths[index])
    current_paths = {path for built in batch.results.values() for path in built.outputs}
    for built in batch.results.values():
        if built.status is not Status.SKIPPED:
            names.clear(built.entry, keep=current_paths)


def _add_resources(batch: Batch) -> None:
    """Adds each kernel's resource usage to the results.

    The `ptxas -v` flag is recorded in the cubin, so the figures come from a separate, cached compile.
    """
    plans = {
        index: batch.builder.planner.device_steps(Emit.CUBIN, built.entry, _VERBOSE_PTXAS)
        for index, built in batch.results.items()
        if built.status in (Status.COMPILED, Status.CACHED)
    }
    for index, made in batch.builder.make(plans, without_output).items():
        batch.results[index] = batch.results[index]._replace(kernels=tuple(logs.kernel_resources(made.log)))


def _build_without_compiler(entries: Sequence[Entry], request: Request, options: Options) -> list[BuildResult] | None:
    """Serves the entries from the caches. Returns None if the request needs a compiler, or no entry is cached."""
    if request.emit is Emit.OBJECT or request.nvcc:
        return None
    results = prebuilt.build(entries, request.emit, request.engine, request.cuda, request.out, options)
    return results if any(built.status is Status.CACHED for built in results) else None


def build(
    entries: Sequence[Entry], by_name: Collection[tuple[str, str]], request: Request, options: Options
) -> list[BuildResult]:
    """Builds the entries and returns their results, in the same order.

    `by_name` holds the (manifest, name) of the entries that the user named. Those fail where others would be skipped.
    """
    is_library = request.emit is Emit.OBJECT
    if is_library and request.engine is Engine.NVRTC:
        raise ToolchainError(
            "--emit so needs nvcc for the host code; entries with an nvrtc record use NVRTC by themselves"
        )
    if not entries:
        return []
    sources = [source.path for entry in entries for source in entry.sources]
    try:
        choice = choose(Engine.NVCC if is_library else request.engine, request.nvcc, request.cuda, sources=sources)
    except NoCompilerError:
        if (cached_results := _build_without_compiler(entries, request, options)) is None:
            raise
        options.log("no compiler was found; using the cache alone")
        return cached_results
    options.log(f"using {choice.engine} from {choice.toolkit}")
    if choice.toolkit.mismatch:
        options.warn(choice.toolkit.mismatch)
    with Builder(choice, options, explicit=request.engine is not None and not is_library) as builder:
        batch = Batch(entries, by_name, builder)
        if is_library:
            libraries.build(batch, request.out, overwrite=request.overwrite)
        elif request.out:
            _build_into_folder(batch, request.emit, request.out)
        else:
            _build_into_cache(batch, request.emit)
        batch.last_builds.save()
        if request.resources:
            _add_resources(batch)
    return [batch.results[index] for index in range(len(entries))]
