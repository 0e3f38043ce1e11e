"""Where some modules run."""

from __future__ import annotations

import fnmatch
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from kbuild.audit.model import Module
from kbuild.audit.names import demangled
from kbuild.cuda import drivers, gpus, running, targets
from kbuild.cuda.running import Code, Kind, Need
from kbuild.words import Word

# The GPUs that every table shows. It adds those that the binaries name.
_USUAL = (70, 75, 80, 86, 89, 90, 100, 103, 107, 120, 121)


class Status(Word):
    NATIVE = "native"
    JIT = "jit"
    PARTIAL = "partial"
    NONE = "none"

    @property
    def runs(self) -> bool:
        return self in (Status.NATIVE, Status.JIT)


class Fit(NamedTuple):
    """Of one module on one GPU."""

    module: Module
    code: Code | None  # the image that the driver takes
    need: Need
    obstacle: str  # empty if it runs


class Verdict(NamedTuple):
    gpu: int
    status: Status
    driver: int | None  # the oldest for whatever runs, or would with a newer driver
    reason: str
    fix: str
    lacking: list[Fit]
    accepted: list[Fit]  # they are lacking too, as they are meant to be


def _most(needs: Iterable[Need]) -> Need:
    return max(needs, key=lambda need: need.driver, default=Need(0, ""))


def _why_none_fits(codes: Sequence[Code], gpu: int) -> str:
    below = [code for code in codes if code.target.number <= gpu and code.kind is not Kind.LTO]
    if not below and (usable := [code for code in codes if code.kind is not Kind.LTO]):
        return f"the oldest target is {min(usable, key=lambda code: code.target.number)}"
    reason = running.obstacle(max(below or codes, key=lambda code: code.target), gpu) if codes else "it has no image"
    return f"{reason}, and {'no PTX fits' if any(code.kind is Kind.PTX for code in codes) else 'there is no PTX'}"


def fit(module: Module, gpu: int, driver: int | None) -> Fit:
    loaded = module.parts if module.parts and not running.chosen(module.codes, gpu) else (module,)
    taken = [running.chosen(one.codes, gpu) for one in loaded]
    if not all(taken):
        return Fit(module, None, _most(()), _why_none_fits(loaded[taken.index(None)].codes, gpu))
    codes = list(filter(None, taken))
    code, need = min(codes, key=running.preference), running.need_on(codes, gpu, module.runtime)
    obstacle = running.driver_obstacle(code, need, gpu, driver) if driver else ""
    return Fit(module, None if driver and drivers.has_dropped(driver, gpu) else code, need, obstacle)


def _is_accepted(module: Module, patterns: Sequence[str]) -> bool:
    return any(
        fnmatch.fnmatchcase(module.file, pattern)
        or fnmatch.fnmatchcase(module.file, f"*/{pattern}")
        or any(fnmatch.fnmatchcase(demangled(symbol), pattern) for symbol in module.symbols)
        for pattern in patterns
    )


def _fix(lacking: Fit, gpu: int, driver: int | None) -> str:
    if driver and drivers.has_dropped(driver, gpu):
        return "install driver 580"
    if not (lacking.code and driver):
        return f"build for sm_{gpu} too, or embed PTX of a plain target up to it"
    code, ways = lacking.code, [f"update the driver to {lacking.need.driver}"]
    if driver >= drivers.first_for(gpu):
        made_by = code.version and code.kind is Kind.PTX and drivers.release_for_ptx(code.version)
        if made_by and drivers.of_major(made_by.major) <= driver and made_by in targets.available(f"sm_{gpu}"):
            ways.append(f"build for sm_{gpu} too")
        if (release := drivers.release_of(driver)) in targets.available(str(code.target)):
            ways.append(f"build with CUDA {release}")
    return ", or ".join(ways)


def judge(modules: Sequence[Module], gpu: int, driver: int | None = None, accept: Sequence[str] = ()) -> Verdict:
    """A module with no kernel does not count: nothing is ever launched from it."""
    fits = [fit(module, gpu, driver) for module in modules if module.has_kernels]
    good, lacking, accepted = [one for one in fits if not one.obstacle], list[Fit](), list[Fit]()
    for one in (one for one in fits if one.obstacle):
        (accepted if good and _is_accepted(one.module, accept) else lacking).append(one)
    counted = [one for one in good if not _is_accepted(one.module, accept)] or good
    need = _most(one.need for one in (*counted, *lacking) if one.code)
    if lacking:
        worst = max(lacking, key=lambda one: len(one.module.symbols))
        status, reason = Status.PARTIAL if good else Status.NONE, worst.obstacle
        return Verdict(gpu, status, need.driver or None, reason, _fix(worst, gpu, driver), lacking, accepted)
    codes = sorted({one.code for one in good if one.code}, key=running.preference)
    status = Status.JIT if codes[0].kind is Kind.PTX else Status.NATIVE
    reason = f"by {', '.join(dict.fromkeys(map(str, codes)))}; the driver is for {need.reason}"
    return Verdict(gpu, status, need.driver, reason, "", [], accepted)


def gpus_to_show(modules: Sequence[Module]) -> list[int]:
    return sorted({*_USUAL, *(gpus.of_target(code.target.number) for module in modules for code in module.codes)})
