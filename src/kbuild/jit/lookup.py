"""Picks a program's entry for a GPU, and gets its cubins. It needs no GPU itself."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, field

from kbuild.checking import causes
from kbuild.compiling.builder import Builder
from kbuild.compiling.job import Emit, MissingTool, Refusal
from kbuild.compiling.options import Options
from kbuild.compiling.prebuilt import Finder
from kbuild.cuda import gpus
from kbuild.cuda.releases import Release
from kbuild.errors import CompileError, DriverError, SelectionError, ToolchainError
from kbuild.jit.variants import PLAIN, Variant
from kbuild.nvcc.toolkits.choose import Choice, NoCompilerError, choose
from kbuild.nvcc.toolkits.engines import Engine
from kbuild.project import config
from kbuild.project.manifest.dispatch import among_cubins
from kbuild.project.manifest.model import Entry
from kbuild.project.selection.choose import pick
from kbuild.system import notices


@dataclass(frozen=True)
class Binary:
    """An entry's device code."""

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
        if len(self.cubins) != 1:
            raise SelectionError(f"{self.name} has {len(self.cubins)} cubins; use .cubins")
        return self.cubins[0]


def _candidates(selector: str, entries: Sequence[Entry], gpu: int, target: str | None) -> list[Entry]:
    programs = sorted({(entry.manifest, entry.program) for entry in entries})
    if len(programs) != 1:
        example = f", as in {selector.partition('#')[0]}#{programs[0][1]}" if programs else ""
        raise SelectionError(f"{selector} selects {len(programs)} kernels; name one{example}")
    running = [entry for entry in entries if entry.arch == target] or [
        e for e in entries if not gpus.obstacle(e.arch, gpu)
    ]
    if not running:
        reasons = "; ".join(gpus.obstacle(entry.arch, gpu) for entry in entries)
        raise SelectionError(f"{selector} has no entry for compute capability {gpus.spelled(gpu)}: {reasons}")
    return running


def _compiled(entry: Entry, choice: Choice, explicit: bool, options: Options) -> Binary:
    with Builder(choice, options, explicit=explicit) as builder:
        try:
            steps = builder.runnable(builder.planner.device_steps(Emit.CUBIN, entry))
        except MissingTool as lack:
            raise ToolchainError(f"{entry.name}: {lack}") from None
        except Refusal as refusal:
            raise CompileError(f"{entry.name}: {refusal}") from None
        if not steps:
            raise CompileError(f"{entry.name} has no device code")
        (made,) = builder.make({entry.name: steps}).values()
        if failed := made.failure:
            raise CompileError(f"{entry.name}: {builder.reason(entry, failed)}\n{failed.log}")
    cubins = tuple(product.output for product in made.products)
    about = tuple((product.signatures, product.job.instances) for product in made.products)
    engine = made.engine(choice.engine).value
    return Binary(entry.name, entry.arch, str(builder.release), engine, made.cached, cubins, about)


def _prebuilt(
    entries: Sequence[Entry],
    gpu: int,
    engine: Engine | None,
    cuda: Release | None,
    driver: Release | None,
    options: Options,
) -> Binary | None:
    with contextlib.closing(Finder(options)) as finder:
        for entry in sorted(entries, key=lambda entry: gpus.preference(entry.arch), reverse=True):
            found = finder.find(entry, Emit.CUBIN, engine, cuda, driver and Release(driver.major, 99))
            if found and not gpus.obstacle(entry.arch, gpu, found.release):
                about = tuple((item.record.signatures, job.instances) for job, item in found.items.items())
                cubins = tuple(item.output for item in found.items.values())
                return Binary(entry.name, entry.arch, str(found.release), found.engine.value, True, cubins, about)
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
    settings = config.load()
    options = Options(settings, warn=notices.warn, cause_of=causes.of_failure)
    entries = _candidates(selector, pick([selector], (), settings).entries, gpu, target)

    def best(release: Release) -> Entry | None:
        return next((entry for entry, _, reason in among_cubins(entries, gpu, release) if not reason), None)

    def suits(release: Release) -> bool:
        # A driver loads the cubins of any release of its own major version, and of older ones.
        return best(release) is not None and (driver is None or release.major <= driver.major)

    try:
        choice = choose(engine, None, cuda, sources=[source.path for source in entries[0].sources], suits=suits)
    except NoCompilerError as error:
        if found := _prebuilt(list(map(variant.applied_to, entries)), gpu, engine, cuda, driver, options):
            return found
        raise ToolchainError(f"no cache has {selector}, and {error}") from None
    release = choice.toolkit.release
    entry = best(release)
    if entry is None:
        refused, _, reason = among_cubins(entries, gpu, release)[0]
        raise ToolchainError(f"{refused.name} {reason}; run `kbuild toolchain install {refused.floor}`")
    if driver and not suits(release):
        raise DriverError(
            f"the driver supports CUDA {driver}, which is too old for a cubin of CUDA {release}; "
            f"update the driver, or run `kbuild toolchain install {driver}`"
        )
    return _compiled(variant.applied_to(entry), choice, engine is not None, options)
