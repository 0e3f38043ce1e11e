"""Decides which kernels run on a GPU."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from kbuild.audit.acceptance import Accepted
from kbuild.audit.model import Body, Module
from kbuild.audit.names import demangled, template_of_symbol
from kbuild.audit.variants import Variant
from kbuild.cuda import drivers, gpus, running, targets
from kbuild.cuda.running import Code, DriverNeed, ImageKind
from kbuild.system.enums import StrEnum

# The GPUs that every table shows, besides those that the binaries name.
_DEFAULT_GPUS = (70, 75, 80, 86, 89, 90, 100, 103, 107, 120, 121)
_NO_NEED = DriverNeed(0, "")


class Status(StrEnum):
    """Says how well the binaries run on a GPU. The members go from the best to the worst."""

    NATIVE = "native"
    JIT = "jit"
    PARTIAL = "partial"
    NONE = "none"

    @property
    def runs(self) -> bool:
        return self in (Status.NATIVE, Status.JIT)

    @property
    def rank(self) -> int:
        """Returns a number that is larger for a worse status."""
        return list(Status).index(self)


class Cause(StrEnum):
    """Says why a kernel does not run."""

    NO_IMAGE = "no-image"
    ABSENT = "absent"
    STUB = "stub"
    DRIVER = "driver"
    PROCESSOR = "processor"


class Gap(NamedTuple):
    """Lists the kernels of one module that do not run on a GPU, for one cause."""

    module: Module
    cause: Cause
    symbols: tuple[str, ...]
    reason: str
    fix: str
    driver: int = 0  # a newer driver that would run them; 0 if none would


class _ModuleOutcome(NamedTuple):
    """Says how one module loads on one GPU."""

    module: Module
    code: Code | None  # the image that the driver takes; None if the module does not load
    need: DriverNeed
    gaps: list[Gap]


class Verdict(NamedTuple):
    """Says whether the binaries run on one GPU, and if not, which kernels are lacking and why."""

    gpu: int
    status: Status
    driver: int | None  # the oldest driver that runs all the code that any driver can run
    reason: str
    fix: str
    lacking: list[Gap]
    accepted: list[Gap]  # these kernels do not run either, but the user accepts that
    variants: Sequence[tuple[Variant, Verdict]] = ()


def _why_no_image_fits(codes: Sequence[Code], gpu: int) -> str:
    """Explains why the GPU can run none of a module's images."""
    loadable_codes = [code for code in codes if code.kind is not ImageKind.LTO]
    older_codes = [code for code in loadable_codes if code.target.number <= gpu]
    if loadable_codes and not older_codes:
        return f"the oldest target is {min(loadable_codes, key=lambda code: code.target.number)}"
    reason = "it has no image"
    if codes:
        closest_code = max(older_codes or codes, key=lambda code: code.target)
        reason = running.obstacle(closest_code, gpu)
    has_ptx = any(code.kind is ImageKind.PTX for code in codes)
    return f"{reason}, and {'no PTX fits' if has_ptx else 'there is no PTX'}"


def _would_a_cubin_run(code: Code, gpu: int, driver: int) -> bool:
    """Tells whether the release that made this PTX could make a cubin for the GPU, and the driver would take that."""
    if code.kind is not ImageKind.PTX or code.version is None:
        return False
    release = drivers.release_for_ptx(code.version)
    return drivers.first_for_major(release.major) <= driver and release in targets.available(f"sm_{gpu}")


def _driver_fix(code: Code, need: DriverNeed, gpu: int, driver: int) -> str:
    """Says what to do about a driver that refuses the code."""
    if drivers.has_dropped(driver, gpu):
        return f"install driver {drivers.last_for(gpu)}"
    fixes = [f"update the driver to {drivers.display_name(need.driver, gpu)}"]
    if driver >= drivers.first_for(gpu):
        if _would_a_cubin_run(code, gpu, driver):
            fixes.append(f"build for sm_{gpu} too")
        driver_release = drivers.release_of(driver)
        if driver_release in targets.available(str(code.target)):
            fixes.append(f"build with CUDA {driver_release}")
    return ", or ".join(fixes)


def _absent_symbols(module: Module, loaded_bodies: dict[str, Body]) -> tuple[str, ...]:
    """Returns the module's kernels that are not in the image that the driver loads."""
    absent = [symbol for symbol in module.symbols if symbol not in loaded_bodies]
    if not absent or not module.is_joined:
        return tuple(absent)
    # Separate compiles can give one kernel two symbols. A file for another target that has no kernel in common with
    # this one is another implementation, and no sign of a missing kernel.
    loaded_names = set(map(demangled, loaded_bodies))
    absent_by_name = {}
    for image in module.images:
        symbol_by_name = {demangled(symbol): symbol for symbol in image.bodies or ()}
        if not loaded_names.isdisjoint(symbol_by_name):
            absent_by_name.update({name: symbol for name, symbol in symbol_by_name.items() if name not in loaded_names})
    return tuple(absent_by_name.values())


def kernel_gaps(module: Module, code: Code) -> Iterator[Gap]:
    """Yields the kernels that the chosen image lacks, and those that are stubs there and real in another."""
    loaded_bodies: dict[str, Body] = {}
    # With --relocatable-ptx there is an image for each object, and the driver links them.
    for image in module.images:
        if str(image.code) == str(code):
            if image.bodies is None:
                return
            loaded_bodies.update(image.bodies)
    fix = f"look for a test of __CUDA_ARCH__ that leaves out {code}"
    if absent := _absent_symbols(module, loaded_bodies):
        yield Gap(module, Cause.ABSENT, absent, f"absent from {code}", fix)
    other_targets = [image.bodies for image in module.images if image.bodies and image.code.target != code.target]

    def is_real_elsewhere(symbol: str) -> bool:
        return any(bodies.get(symbol) is Body.REAL for bodies in other_targets)

    stubs = tuple(symbol for symbol, body in loaded_bodies.items() if body is Body.STUB and is_real_elsewhere(symbol))
    if stubs:
        yield Gap(module, Cause.STUB, stubs, f"a stub in {code}", fix)


def _judge_module(module: Module, gpu: int, driver: int | None) -> _ModuleOutcome:
    """Works out which image of a module the driver loads on the GPU, and which kernels then do not run."""

    def refused(cause: Cause, reason: str, fix: str, newer_driver: int = 0) -> _ModuleOutcome:
        return _ModuleOutcome(module, None, _NO_NEED, [Gap(module, cause, module.symbols, reason, fix, newer_driver)])

    if module.is_for_x86 and gpus.needs_arm(gpu):
        return refused(Cause.PROCESSOR, "this GPU comes only with an Arm processor", "build for aarch64, not x86-64")
    needs_relink = module.parts and not running.chosen(module.codes, gpu)
    parts = module.parts if needs_relink else (module,)
    codes = []
    for part in parts:
        part_code = running.chosen(part.codes, gpu)
        if part_code is None:
            fix = f"build for sm_{gpu} too, or embed PTX of a plain target up to it"
            return refused(Cause.NO_IMAGE, _why_no_image_fits(part.codes, gpu), fix)
        codes.append(part_code)
    code = min(codes, key=running.preference)
    need = running.need_on(codes, gpu, module.runtime)
    if driver and (obstacle := running.driver_obstacle(code, need, gpu, driver)):
        newer_driver = 0 if drivers.has_dropped(driver, gpu) else need.driver
        return refused(Cause.DRIVER, obstacle, _driver_fix(code, need, gpu, driver), newer_driver)
    gaps = [gap for part, part_code in zip(parts, codes, strict=True) for gap in kernel_gaps(part, part_code)]
    return _ModuleOutcome(module, code, need, gaps)


def _module_matches_glob(module: Module, accepted: Accepted) -> bool:
    """Tells whether an accepted glob matches the module's file, or any of its kernels."""
    if not accepted.globs:
        return False
    return accepted.matches_file(module.file) or any(map(accepted.matches_kernel, module.symbols))


def _accepted_by_glob(gap: Gap, accepted: Accepted) -> set[str]:
    """Returns the gap's kernels that a glob accepts. If the module does not load, a match of one accepts them all."""
    if gap.cause in (Cause.ABSENT, Cause.STUB) and not accepted.matches_file(gap.module.file):
        return set(filter(accepted.matches_kernel, gap.symbols))
    return set(gap.symbols) if _module_matches_glob(gap.module, accepted) else set()


def by_template(gaps: Iterable[Gap]) -> dict[str, set[str]]:
    """Groups the symbols of the kernels that the binary itself lacks, whatever the driver."""
    groups = defaultdict(set)
    for gap in gaps:
        if gap.cause in (Cause.NO_IMAGE, Cause.ABSENT, Cause.STUB):
            for symbol in gap.symbols:
                groups[template_of_symbol(symbol)].add(symbol)
    return groups


def _accepted_by_count(gaps: Iterable[Gap], gpu: int, accepted: Accepted) -> set[str]:
    """Returns the kernels of each template that lacks no more of them on the GPU than `accept` allows."""
    accepted_symbols: set[str] = set()
    if accepted.counts:
        for template, symbols in by_template(gaps).items():
            if accepted.allows(template, gpu, len(symbols)):
                accepted_symbols |= symbols
    return accepted_symbols


def _split_by_acceptance(gaps: Sequence[Gap], gpu: int, accepted: Accepted) -> tuple[list[Gap], list[Gap]]:
    """Returns the gaps that are not accepted, and those that are."""
    glob_matches = [(gap, _accepted_by_glob(gap, accepted)) for gap in gaps]
    unmatched_gaps = (gap._replace(symbols=tuple(set(gap.symbols) - matches)) for gap, matches in glob_matches)
    count_matches = _accepted_by_count(unmatched_gaps, gpu, accepted)
    lacking_gaps: list[Gap] = []
    accepted_gaps: list[Gap] = []
    for gap, matches in glob_matches:
        if not gap.symbols:  # the kernels of IR are not known, so only its file can be accepted
            if accepted.matches_file(gap.module.file):
                accepted_gaps.append(gap)
            else:
                lacking_gaps.append(gap)
            continue
        if gap.cause not in (Cause.DRIVER, Cause.PROCESSOR):
            matches |= count_matches.intersection(gap.symbols)
        if matches:
            accepted_gaps.append(gap._replace(symbols=tuple(symbol for symbol in gap.symbols if symbol in matches)))
        if lacking_symbols := tuple(symbol for symbol in gap.symbols if symbol not in matches):
            lacking_gaps.append(gap._replace(symbols=lacking_symbols))
    return lacking_gaps, accepted_gaps


def _strictest_need(outcomes: Sequence[_ModuleOutcome], accepted: Accepted) -> DriverNeed:
    """Returns the need for the newest driver. Modules that a glob accepts count only if there are no others."""
    required_outcomes = [outcome for outcome in outcomes if not _module_matches_glob(outcome.module, accepted)]
    needs = [outcome.need for outcome in required_outcomes or outcomes]
    return max(needs, key=lambda need: need.driver, default=_NO_NEED)


def _judge_modules(modules: Sequence[Module], gpu: int, driver: int | None, accepted: Accepted) -> Verdict:
    """Returns the verdict on one variant's modules. One with no kernel does not count: nothing is launched from it."""
    outcomes = [_judge_module(module, gpu, driver) for module in modules if module.has_kernels]
    loaded_outcomes = [outcome for outcome in outcomes if outcome.code]
    lacking_gaps = [gap for outcome in outcomes for gap in outcome.gaps]
    accepted_gaps: list[Gap] = []
    if loaded_outcomes:  # where nothing loads, nothing is accepted
        lacking_gaps, accepted_gaps = _split_by_acceptance(lacking_gaps, gpu, accepted)
    need = _strictest_need(loaded_outcomes, accepted)
    if lacking_gaps:
        largest_gap = max(lacking_gaps, key=lambda gap: len(gap.symbols))
        oldest_driver = max(need.driver, *(gap.driver for gap in lacking_gaps))
        status = Status.PARTIAL if loaded_outcomes else Status.NONE
        return Verdict(
            gpu, status, oldest_driver or None, largest_gap.reason, largest_gap.fix, lacking_gaps, accepted_gaps
        )
    codes = sorted({outcome.code for outcome in outcomes if outcome.code}, key=running.preference)
    status = Status.NATIVE if codes[0].kind is ImageKind.CUBIN else Status.JIT
    reason = f"uses {', '.join(dict.fromkeys(map(str, codes)))}"
    if need.driver > drivers.first_for(gpu):
        reason += f"; that driver is the first with {need.reason}"
    return Verdict(gpu, status, need.driver, reason, "", [], accepted_gaps)


def _status_rank(pair: tuple[Variant, Verdict]) -> int:
    return pair[1].status.rank


def judge(variants: Sequence[Variant], gpu: int, driver: int | None, accepted: Accepted) -> Verdict:
    """Returns the worst verdict of the variants that could serve the GPU. If none could, returns the best of all."""
    pairs = [(variant, _judge_modules(variant.modules, gpu, driver, accepted)) for variant in variants]
    if len(pairs) == 1:
        return pairs[0][1]
    serving_pairs = [(variant, verdict) for variant, verdict in pairs if variant.could_serve(gpu, driver)]
    variant, verdict = max(serving_pairs, key=_status_rank) if serving_pairs else min(pairs, key=_status_rank)
    return verdict._replace(reason=f"{variant.name}: {verdict.reason}", variants=pairs)


def gpus_to_show(modules: Sequence[Module]) -> list[int]:
    """Returns the default GPUs and those that the modules target. Binaries for x86 leave out the GPUs that need Arm."""
    numbers = {
        *_DEFAULT_GPUS,
        *(gpus.current_capability(code.target.number) for module in modules for code in module.codes),
    }
    if all(module.is_for_x86 for module in modules):
        return sorted(gpu for gpu in numbers if not gpus.needs_arm(gpu))
    return sorted(numbers)
