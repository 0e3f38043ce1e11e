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
from kbuild.cuda.running import Code, Kind, Need
from kbuild.system.enums import Word

# The GPUs that every table shows. It adds those that the binaries name.
_USUAL = (70, 75, 80, 86, 89, 90, 100, 103, 107, 120, 121)


class Status(Word):
    """From the best to the worst."""

    NATIVE = "native"
    JIT = "jit"
    PARTIAL = "partial"
    NONE = "none"

    @property
    def runs(self) -> bool:
        return self in (Status.NATIVE, Status.JIT)

    @property
    def rank(self) -> int:
        return list(Status).index(self)


class Cause(Word):
    """Why a kernel does not run."""

    NO_IMAGE = "no-image"
    ABSENT = "absent"
    STUB = "stub"
    DRIVER = "driver"
    PROCESSOR = "processor"


class Gap(NamedTuple):
    """Kernels of one module that do not run, for one cause."""

    module: Module
    cause: Cause
    symbols: tuple[str, ...]
    reason: str
    fix: str
    driver: int = 0  # one that would run them


class _Fit(NamedTuple):
    """One module on one GPU."""

    module: Module
    code: Code | None  # the image that the driver takes; None if the module does not load
    need: Need
    gaps: list[Gap]


class Verdict(NamedTuple):
    gpu: int
    status: Status
    driver: int | None  # the oldest for whatever runs, or would with a newer driver
    reason: str
    fix: str
    lacking: list[Gap]
    accepted: list[Gap]  # they are lacking too, as they are meant to be
    variants: Sequence[tuple[Variant, Verdict]] = ()


def _most(needs: Iterable[Need]) -> Need:
    return max(needs, key=lambda need: need.driver, default=Need(0, ""))


def _why_none_fits(codes: Sequence[Code], gpu: int) -> str:
    below = [code for code in codes if code.target.number <= gpu and code.kind is not Kind.LTO]
    if not below and (usable := [code for code in codes if code.kind is not Kind.LTO]):
        return f"the oldest target is {min(usable, key=lambda code: code.target.number)}"
    reason = running.obstacle(max(below or codes, key=lambda code: code.target), gpu) if codes else "it has no image"
    return f"{reason}, and {'no PTX fits' if any(code.kind is Kind.PTX for code in codes) else 'there is no PTX'}"


def _driver_fix(code: Code, need: Need, gpu: int, driver: int) -> str:
    if drivers.has_dropped(driver, gpu):
        return f"install driver {drivers.last_for(gpu)}"
    ways = [f"update the driver to {drivers.spelled(need.driver, gpu)}"]
    if driver >= drivers.first_for(gpu):
        made_by = code.version and code.kind is Kind.PTX and drivers.release_for_ptx(code.version)
        if made_by and drivers.of_major(made_by.major) <= driver and made_by in targets.available(f"sm_{gpu}"):
            ways.append(f"build for sm_{gpu} too")
        if (release := drivers.release_of(driver)) in targets.available(str(code.target)):
            ways.append(f"build with CUDA {release}")
    return ", or ".join(ways)


def _absent(module: Module, present: dict[str, Body]) -> tuple[str, ...]:
    absent = [symbol for symbol in module.symbols if symbol not in present]
    if not absent or not module.is_joined:
        return tuple(absent)
    # Separate compiles can give one kernel two symbols. A file for another target that has no kernel in common with
    # this one is another implementation, and no sign of a missing kernel.
    names, found = set(map(demangled, present)), {}
    for image in module.images:
        theirs = {demangled(symbol): symbol for symbol in image.bodies or ()}
        if not names.isdisjoint(theirs):
            found.update({name: symbol for name, symbol in theirs.items() if name not in names})
    return tuple(found.values())


def kernel_gaps(module: Module, code: Code) -> Iterator[Gap]:
    """Yields the kernels that the chosen image lacks, and those that are stubs there and real in another."""
    # With --relocatable-ptx there is one for each object, and the driver links them.
    chosen = [image for image in module.images if str(image.code) == str(code)]
    if any(image.bodies is None for image in chosen):
        return
    present = {symbol: body for image in chosen for symbol, body in (image.bodies or {}).items()}
    fix = f"look for a test of __CUDA_ARCH__ that leaves out {code}"
    if absent := _absent(module, present):
        yield Gap(module, Cause.ABSENT, absent, f"absent from {code}", fix)
    stubs = [symbol for symbol, body in present.items() if body is Body.STUB]
    others = [image.bodies for image in module.images if image.bodies and image.code.target != code.target]
    if hollow := tuple(symbol for symbol in stubs if any(bodies.get(symbol) is Body.REAL for bodies in others)):
        yield Gap(module, Cause.STUB, hollow, f"a stub in {code}", fix)


def _fit(module: Module, gpu: int, driver: int | None) -> _Fit:
    def refused(cause: Cause, reason: str, fix: str, newer_driver: int = 0) -> _Fit:
        return _Fit(module, None, _most(()), [Gap(module, cause, module.symbols, reason, fix, newer_driver)])

    if module.is_for_x86 and gpus.needs_arm(gpu):
        return refused(Cause.PROCESSOR, "this GPU comes only with an Arm processor", "build for aarch64, not x86-64")
    loaded = module.parts if module.parts and not running.chosen(module.codes, gpu) else (module,)
    codes = []
    for part in loaded:
        if (chosen := running.chosen(part.codes, gpu)) is None:
            fix = f"build for sm_{gpu} too, or embed PTX of a plain target up to it"
            return refused(Cause.NO_IMAGE, _why_none_fits(part.codes, gpu), fix)
        codes.append(chosen)
    code, need = min(codes, key=running.preference), running.need_on(codes, gpu, module.runtime)
    if driver and (obstacle := running.driver_obstacle(code, need, gpu, driver)):
        newer = 0 if drivers.has_dropped(driver, gpu) else need.driver
        return refused(Cause.DRIVER, obstacle, _driver_fix(code, need, gpu, driver), newer)
    gaps = [gap for part, chosen in zip(loaded, codes, strict=True) for gap in kernel_gaps(part, chosen)]
    return _Fit(module, code, need, gaps)


def _is_accepted_whole(module: Module, accepted: Accepted) -> bool:
    return accepted.has_file(module.file) or (bool(accepted.globs) and any(map(accepted.has_kernel, module.symbols)))


def _matches_a_glob(gap: Gap, accepted: Accepted) -> set[str]:
    """Returns the gap's kernels that a glob accepts. For a module that does not load, one kernel names them all."""
    if gap.cause in (Cause.ABSENT, Cause.STUB) and not accepted.has_file(gap.module.file):
        return set(filter(accepted.has_kernel, gap.symbols))
    return set(gap.symbols) if _is_accepted_whole(gap.module, accepted) else set()


def by_template(gaps: Iterable[Gap]) -> dict[str, set[str]]:
    """Groups the symbols of the kernels that the binary itself lacks, whatever the driver."""
    groups = defaultdict(set)
    for gap in gaps:
        if gap.cause in (Cause.NO_IMAGE, Cause.ABSENT, Cause.STUB):
            for symbol in gap.symbols:
                groups[template_of_symbol(symbol)].add(symbol)
    return groups


def _split(gaps: Sequence[Gap], gpu: int, accepted: Accepted) -> tuple[list[Gap], list[Gap]]:
    """Returns the gaps that are not accepted, and those that are."""
    globbed = [_matches_a_glob(gap, accepted) for gap in gaps]
    others = (gap._replace(symbols=tuple(set(gap.symbols) - meant)) for gap, meant in zip(gaps, globbed, strict=True))
    groups = by_template(others) if accepted.counts else {}
    counted = set[str]().union(*(found for name, found in groups.items() if accepted.allows(name, gpu, len(found))))
    lacking: list[Gap] = []
    excused: list[Gap] = []
    for gap, meant in zip(gaps, globbed, strict=True):
        if gap.cause not in (Cause.DRIVER, Cause.PROCESSOR):
            meant |= counted.intersection(gap.symbols)
        if not gap.symbols:
            (excused if accepted.has_file(gap.module.file) else lacking).append(gap)
        if meant:
            excused.append(gap._replace(symbols=tuple(symbol for symbol in gap.symbols if symbol in meant)))
        if left := tuple(symbol for symbol in gap.symbols if symbol not in meant):
            lacking.append(gap._replace(symbols=left))
    return lacking, excused


def _judge_modules(modules: Sequence[Module], gpu: int, driver: int | None, accepted: Accepted) -> Verdict:
    """A module with no kernel does not count: nothing is ever launched from it."""
    fits = [_fit(module, gpu, driver) for module in modules if module.has_kernels]
    loading, gaps = [fit for fit in fits if fit.code], [gap for fit in fits for gap in fit.gaps]
    lacking, excused = _split(gaps, gpu, accepted) if loading else (gaps, [])
    counted = [fit for fit in loading if not _is_accepted_whole(fit.module, accepted)] or loading
    need = _most(fit.need for fit in counted)
    if lacking:
        worst = max(lacking, key=lambda gap: len(gap.symbols))
        oldest = max(need.driver, *(gap.driver for gap in lacking))
        status = Status.PARTIAL if loading else Status.NONE
        return Verdict(gpu, status, oldest or None, worst.reason, worst.fix, lacking, excused)
    codes = sorted({fit.code for fit in loading if fit.code}, key=running.preference)
    status = Status.NATIVE if codes[0].kind is Kind.CUBIN else Status.JIT
    reason = f"uses {', '.join(dict.fromkeys(map(str, codes)))}"
    if need.driver > drivers.first_for(gpu):
        reason += f"; that driver is the first with {need.reason}"
    return Verdict(gpu, status, need.driver, reason, "", [], excused)


def judge(variants: Sequence[Variant], gpu: int, driver: int | None, accepted: Accepted) -> Verdict:
    """Returns the worst verdict of the variants that could serve the GPU. If none could, returns the best of all."""
    judged = [(variant, _judge_modules(variant.modules, gpu, driver, accepted)) for variant in variants]
    if len(judged) == 1:
        return judged[0][1]
    serving = [pair for pair in judged if pair[0].could_serve(gpu, driver)]
    variant, verdict = (max if serving else min)(serving or judged, key=lambda pair: pair[1].status.rank)
    return verdict._replace(reason=f"{variant.name}: {verdict.reason}", variants=judged)


def gpus_to_show(modules: Sequence[Module]) -> list[int]:
    found = {*_USUAL, *(gpus.of_target(code.target.number) for module in modules for code in module.codes)}
    is_for_x86 = all(module.is_for_x86 for module in modules)
    return sorted(gpu for gpu in found if not (is_for_x86 and gpus.needs_arm(gpu)))
