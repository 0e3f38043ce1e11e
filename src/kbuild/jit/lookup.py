"""Picks a program's entry for a GPU, and compiles its cubins or takes them from a cache. No GPU is needed for this."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, field

from kbuild.checking import causes
from kbuild.compiling.builder import Builder
from kbuild.compiling.job import Emit, MissingTool, Refusal
from kbuild.compiling.options import Options
from kbuild.compiling.prebuilt import PrebuiltFinder
from kbuild.cuda import gpus
from kbuild.cuda.releases import Release
from kbuild.errors import CompileError, DriverError, SelectionError, ToolchainError
from kbuild.jit.variants import PLAIN, Variant
from kbuild.nvcc.toolkits.choose import Choice, NoCompilerError, choose
from kbuild.nvcc.toolkits.engines import Engine
from kbuild.project import config
from kbuild.project.manifest.dispatch import decide_among_cubins
from kbuild.project.manifest.model import Entry
from kbuild.project.selection.choose import pick
from kbuild.system import notices


@dataclass(frozen=True)
class Binary:
    """Holds an entry's compiled device code."""

    name: str
    arch: str
    cuda: str
    engine: str
    cached: bool
    cubins: tuple[bytes, ...] = field(repr=False)  # one for each source that has device code
    # For each cubin: its kernels' signatures, and the templates that it was asked to instantiate.
    _about: tuple[tuple[str, tuple[str, ...]], ...] = field(default=(), repr=False, compare=False)

    @property
    def cubin(self) -> bytes:
        """Returns the only cubin. Raises SelectionError if there are several."""
        if len(self.cubins) != 1:
            raise SelectionError(f"{self.name} has {len(self.cubins)} cubins; use .cubins")
        return self.cubins[0]


def _candidates(selector: str, entries: Sequence[Entry], gpu: int, target: str | None) -> list[Entry]:
    """Returns the entries for `target` if there are any, and otherwise the entries that run on the GPU.

    Raises SelectionError unless the entries belong to one program and at least one of them qualifies.
    """
    programs = sorted({(entry.manifest, entry.program) for entry in entries})
    if len(programs) != 1:
        example = f", as in {selector.partition('#')[0]}#{programs[0][1]}" if programs else ""
        raise SelectionError(f"{selector} selects {len(programs)} kernels; name one{example}")
    candidates = [entry for entry in entries if entry.arch == target]
    if not candidates:
        candidates = [entry for entry in entries if not gpus.obstacle(entry.arch, gpu)]
    if not candidates:
        reasons = "; ".join(gpus.obstacle(entry.arch, gpu) for entry in entries)
        raise SelectionError(f"{selector} has no entry for compute capability {gpus.format_capability(gpu)}: {reasons}")
    return candidates


def _compile(entry: Entry, choice: Choice, explicit: bool, options: Options) -> Binary:
    """Compiles the entry to cubins, through the cache. `explicit` says that the caller named the engine."""
    with Builder(choice, options, explicit=explicit) as builder:
        try:
            steps = builder.require_runnable(builder.planner.device_steps(Emit.CUBIN, entry))
        except MissingTool as error:
            raise ToolchainError(f"{entry.name}: {error}") from None
        except Refusal as refusal:
            raise CompileError(f"{entry.name}: {refusal}") from None
        if not steps:
            raise CompileError(f"{entry.name} has no device code")
        (result,) = builder.make({entry.name: steps}).values()
        if failure := result.failure:
            raise CompileError(f"{entry.name}: {builder.failure_reason(entry, failure)}\n{failure.log}")
    cubins = tuple(product.output for product in result.products)
    about = tuple((product.signatures, product.job.instances) for product in result.products)
    engine = result.engine(choice.engine).value
    return Binary(entry.name, entry.arch, str(builder.release), engine, result.cached, cubins, about)


def _find_prebuilt(
    entries: Sequence[Entry],
    gpu: int,
    engine: Engine | None,
    cuda: Release | None,
    driver: Release | None,
    options: Options,
) -> Binary | None:
    """Looks in the caches for the cubins of the best entry that has any, on a machine that has no compiler."""
    # A driver loads the cubins of every release of its own major version.
    newest_release = Release(driver.major, 99) if driver else None
    with contextlib.closing(PrebuiltFinder(options)) as finder:
        for entry in sorted(entries, key=lambda entry: gpus.preference(entry.arch), reverse=True):
            hit = finder.find(entry, Emit.CUBIN, engine, cuda, newest_release)
            if hit and not gpus.obstacle(entry.arch, gpu, hit.release):
                about = tuple((item.record.signatures, job.instances) for job, item in hit.items.items())
                cubins = tuple(item.output for item in hit.items.values())
                return Binary(entry.name, entry.arch, str(hit.release), hit.engine.value, True, cubins, about)
    return None


def binary(
    selector: str,
    gpu: int,
    target: str | None,
    engine: Engine | None,
    cuda: Release | None,
    driver: Release | None,
    variant: Variant = PLAIN,
) -> Binary:
    """Returns the cubins of the selected program's best entry for a GPU.

    `gpu` is a compute capability such as 90. `driver` is the CUDA release that the driver supports, or None if the
    cubins need not load on this machine.
    """
    settings = config.load()
    options = Options(settings, warn=notices.warn, cause_of=causes.explain_failure)
    entries = _candidates(selector, pick([selector], (), settings).entries, gpu, target)

    def best_entry(release: Release) -> Entry | None:
        return next((entry for entry, _, reason in decide_among_cubins(entries, gpu, release) if not reason), None)

    def suits(release: Release) -> bool:
        # A driver loads the cubins of any release of its own major version, and of older ones.
        driver_loads_it = driver is None or release.major <= driver.major
        return best_entry(release) is not None and driver_loads_it

    try:
        choice = choose(engine, None, cuda, sources=[source.path for source in entries[0].sources], suits=suits)
    except NoCompilerError as error:
        variant_entries = [variant.applied_to(entry) for entry in entries]
        if prebuilt := _find_prebuilt(variant_entries, gpu, engine, cuda, driver, options):
            return prebuilt
        raise ToolchainError(f"no cache has {selector}, and {error}") from None
    release = choice.toolkit.release
    entry = best_entry(release)
    if entry is None:
        first_entry, _, reason = decide_among_cubins(entries, gpu, release)[0]
        raise ToolchainError(f"{first_entry.name} {reason}; run `kbuild toolchain install {first_entry.floor}`")
    if driver and not suits(release):
        raise DriverError(
            f"the driver supports CUDA {driver}, which is too old for a cubin of CUDA {release}; "
            f"update the driver, or run `kbuild toolchain install {driver}`"
        )
    return _compile(variant.applied_to(entry), choice, engine is not None, options)
