"""Lints for guards that compile, and are silently wrong."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator

from kbuild.analysis.findings import Lint, Requirement
from kbuild.analysis.preprocess import Pass, Place
from kbuild.analysis.sites import Unit
from kbuild.analysis.structure import Definition
from kbuild.cuda import headers, releases, targets

_LOOKS_LIKE_A_VERSION = re.compile(
    r"_*(?:CUDA|CUDART|CUDACC|NVCC|CUB|THRUST|CCCL)(?:_MAJOR|_MINOR)?_VER(?:SION)?(?:_MAJOR|_MINOR)?_*|_{0,2}CUDA_ARCH_?"
)
_ONE_CHIP = re.compile(r"__CUDA_ARCH_FEAT_SM(\d+)_ALL")
_EFFECT = re.compile(r"\basm\b|__asm__|(?:\]|->\s*\w+|[;{})]\s*\*[^;=]*)[\w\s.]*(?:[-+*/|&^]|<<|>>)?=(?!=)|\+\+|--")
_STATEMENT_CALL = re.compile(r"(?:[;{})]|else)\s*(?:[\w$]+(?:::|\.|->))*([\w$]+)\s*(?:<[^;(){}]*>\s*)?\(")
_NO_EFFECT = {"if", "for", "while", "switch", "static_assert", "return", "__syncthreads", "__syncwarp"}


def of_conditions(run: Pass) -> Iterator[Lint]:
    for place, outcome, doubt in run.tests:
        if outcome.misjudged_on & run.releases:
            wrong = outcome.misjudged_on & ~(1 << len(releases.known()) - 1)
            where = f"CUDA {releases.describe(outcome.misjudged_on)}" if wrong else "the next major release"
            message = f"this guard tests the major and the minor version apart, so it is wrong on {where}"
            fix = "compare one number, as in `__CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1203`"
            yield Lint("guard-major-minor", message, fix, place.location)
        for name in sorted(outcome.zeroed) if not doubt else ():
            if _LOOKS_LIKE_A_VERSION.fullmatch(name) and dict(outcome.consulted).get(name) is None:
                home = headers.macro_homes().get(name)
                fix = f"include <{home}> first" if home else "use CUDART_VERSION, __CUDACC_VER_MAJOR__ or __CUDA_ARCH__"
                message = f"{name} is not defined here, so this guard compares 0 on every release"
                yield Lint("guard-undefined-macro", message, fix, place.location)


def too_wide(requirement: Requirement, guard: Place) -> Lint:
    message = f"this guard lets every later target through, but only `a` or `f` targets have {requirement.subject}"
    fix = "test the target's feature macro, such as __CUDA_ARCH_FEAT_SM90_ALL, or __CUDA_ARCH_FAMILY_SPECIFIC__"
    return Lint("guard-arch-too-wide", message, fix, guard.location)


def _does_something(function: Definition, unit: Unit, depth: int = 0) -> bool:
    body = unit.structure.text[function.body : function.end]
    if depth > 4 or _EFFECT.search(re.sub(r"\bfor\s*\([^()]*\)", "", body)):
        return True
    for name in set(_STATEMENT_CALL.findall(body)) - _NO_EFFECT:
        callees = unit.structure.of_kind(name, "function")
        if not callees or any(_does_something(callee, unit, depth + 1) for callee in callees):
            return True
    return False


def _siblings(run: Pass) -> dict[str, tuple[Place, str]]:
    """The other chips whose own macro a guard tests, each with the first such guard."""
    found: dict[str, tuple[Place, str]] = {}
    for place, outcome, _ in run.tests:
        for name, macro in outcome.consulted:
            chip = _ONE_CHIP.fullmatch(name) if macro is None else None
            if name == "__CUDA_ARCH_SPECIFIC__":
                chip = re.search(r"==\s*(\d+)0\b", place.file.code[place.start : place.end])
            if chip and targets.is_known(sibling := f"sm_{chip[1]}a") and sibling != run.target:
                found.setdefault(sibling, (place, name))
    return found


def emptied_kernels(run: Pass, look: Callable[[str], Unit]) -> Iterator[Lint]:
    """`look` gives the unit as some target sees it."""
    siblings = _siblings(run)
    if not siblings:
        return
    here = look(run.target)
    kernels = [d for d in here.structure.definitions if d.kind == "function" and d.is_kernel]
    empty = [kernel for kernel in kernels if not _does_something(kernel, here)]
    for sibling, (place, macro) in siblings.items() if empty else ():
        # Beside kernels that work, an empty one for another family of chips is there on purpose.
        if len(empty) < len(kernels) and sibling[:-2] != run.target.rstrip("af")[:-1]:
            continue
        there = look(sibling)
        for kernel in empty:
            twins = (
                twin for twin in there.structure.of_kind(kernel.name, "function") if twin.signature == kernel.signature
            )
            if any(twin.is_kernel and _does_something(twin, there) for twin in twins):
                message = f"{macro} selects {sibling} alone, so on {run.target} kernel {kernel.name} does nothing"
                fix = f"add {run.target} to the guard, or add an #else with a fallback or an #error"
                yield Lint("guard-empties-kernel", message, fix, place.location)
                return
