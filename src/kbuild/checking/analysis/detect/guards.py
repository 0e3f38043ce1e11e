"""Lints the `#if` guards that compile but are silently wrong."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from kbuild.checking.analysis.detect.sites import UnitView
from kbuild.checking.analysis.findings import Lint, Requirement
from kbuild.checking.analysis.preprocess import environment
from kbuild.checking.analysis.preprocess.conditions import ConditionResult
from kbuild.checking.analysis.preprocess.directives import Pass
from kbuild.checking.analysis.preprocess.trace import Place
from kbuild.checking.analysis.reach.definitions import Definition, DefinitionKind
from kbuild.cuda import releases, targets

_LOOKS_LIKE_A_VERSION = re.compile(
    r"_*(?:CUDA|CUDART|CUDACC|NVCC|CUB|THRUST|CCCL|CUBLAS|CUFFT|CURAND|CUSPARSE|CUSOLVER)"
    r"(?:_MAJOR|_MINOR)?_VER(?:SION)?(?:_MAJOR|_MINOR)?_*|_{0,2}CUDA_ARCH_?"
)
_CHIP_FEATURE_MACRO = re.compile(r"__CUDA_ARCH_FEAT_SM(\d+)_ALL")
# An `asm`, an increment or decrement, or an assignment through a subscript or a pointer.
_EFFECT = re.compile(r"\basm\b|__asm__|(?:\]|->\s*\w+|[;{})]\s*\*[^;=]*)[\w\s.]*(?:[-+*/|&^]|<<|>>)?=(?!=)|\+\+|--")
_STATEMENT_CALL = re.compile(r"(?:[;{})]|else)\s*(?:[\w$]+(?:::|\.|->))*([\w$]+)\s*(?:<[^;(){}]*>\s*)?\(")
_NO_EFFECT = {"if", "for", "while", "switch", "static_assert", "return", "__syncthreads", "__syncwarp"}


class _Encoding(NamedTuple):
    """Says how a macro encodes a version, and which numbers it makes sense to compare the macro with."""

    example: str
    is_possible: Callable[[int], bool]


# Each encoding accepts a bound just under a release, as in `< 12999`, because that is an idiom.
_CUDA_ENCODING = _Encoding(
    "12040 for 12.4", lambda n: 2000 <= n < 100_000 and (n % 10 == 9 or n % 1000 in range(0, 100, 10))
)
_CUB_ENCODING = _Encoding(
    "200800 for 2.8", lambda n: 100_000 <= n < 2_000_000 and (n % 100 == 99 or n % 100_000 < 3000)
)
_ENCODINGS = {
    "CUDA_VERSION": _CUDA_ENCODING,
    "CUDART_VERSION": _CUDA_ENCODING,
    "CUB_VERSION": _CUB_ENCODING,
    "THRUST_VERSION": _CUB_ENCODING,
    "CCCL_VERSION": _Encoding(
        "2008000 for 2.8", lambda n: n >= 1_000_000 and (n % 100 == 99 or n % 1_000_000 < 30_000)
    ),
    "__CUDA_ARCH__": _Encoding("900 for sm_90", lambda n: 100 <= n < 3000 and n % 10 in (0, 9)),
    "__CUDACC_VER_MAJOR__": _Encoding("12 for 12.4", lambda n: n < 100),
}
_OPERAND = rf"\(?\s*({'|'.join(_ENCODINGS)}|[1-9][0-9]{{0,9}})[uUlL]*\b\s*\)?"
_COMPARISON = re.compile(
    rf"(?:if|&&|\|\||\b(?:and|or)\b)[\s(!]*{_OPERAND}\s*(?:[<>]=?|[=!]=)\s*{_OPERAND}(?!\s*[-+*/%])"
)


@functools.lru_cache(maxsize=4096)
def _impossible_comparisons(directive: str) -> list[tuple[str, int]]:
    """Returns each version macro that the directive compares with a number that it can never be, and the number."""
    impossible = []
    for operands in _COMPARISON.findall(directive):
        digits, name = sorted(operands)  # a number sorts before a name
        if name not in _ENCODINGS or not digits.isdigit():
            continue
        number = int(digits)
        # A comparison with 0 or 1 only asks whether there is a version.
        if number > 1 and not _ENCODINGS[name].is_possible(number):
            impossible.append((name, number))
    return impossible


def _impossible_version_lints(place: Place, result: ConditionResult, run: Pass) -> Iterator[Lint]:
    unit_macros = run.environment.unit_macros
    if not any(macro and name in _ENCODINGS and name not in unit_macros for name, macro in result.consulted):
        return
    for name, number in _impossible_comparisons(place.file.code[place.start : place.end]):
        message = f"{name} is never {number}, so this guard does not test what it seems to"
        yield Lint("guard-impossible-version", message, f"{name} is {_ENCODINGS[name].example}", place.location)


def _major_minor_lint(place: Place, result: ConditionResult) -> Lint:
    is_wrong_before_newest = result.misjudged_on.before(releases.known()[-1])
    where = f"CUDA {result.misjudged_on}" if is_wrong_before_newest else "the next major release"
    message = f"this guard tests the major and the minor version apart, so it is wrong on {where}"
    fix = "compare one number, as in `__CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1203`"
    return Lint("guard-major-minor", message, fix, place.location)


def _undefined_macro_lints(place: Place, result: ConditionResult) -> Iterator[Lint]:
    for name in sorted(result.undefined_names):
        if _LOOKS_LIKE_A_VERSION.fullmatch(name) and dict(result.consulted).get(name) is None:
            if header := environment.header_defining(name):
                fix = f"include <{header}> first"
            else:
                fix = "use CUDART_VERSION, __CUDACC_VER_MAJOR__ or __CUDA_ARCH__"
            message = f"{name} is not defined here, so this guard compares 0 on every release"
            yield Lint("guard-undefined-macro", message, fix, place.location)


def lint_conditions(run: Pass) -> Iterator[Lint]:
    """Yields the lints for the version tests that the pass evaluated."""
    for place, result, doubt in run.conditions:
        if result.is_versioned:
            yield from _impossible_version_lints(place, result, run)
        if result.misjudged_on & run.releases:
            yield _major_minor_lint(place, result)
        if result.undefined_names and not doubt:
            yield from _undefined_macro_lints(place, result)


def too_wide_lint(requirement: Requirement, guard: Place) -> Lint:
    """Returns the lint for a guard that lets every later target through to a chip-specific instruction."""
    message = f"this guard lets every later target through, but only `a` or `f` targets have {requirement.subject}"
    fix = "test the target's feature macro, such as __CUDA_ARCH_FEAT_SM90_ALL, or __CUDA_ARCH_FAMILY_SPECIFIC__"
    return Lint("guard-arch-too-wide", message, fix, guard.location)


def _functions_named(view: UnitView, name: str) -> list[Definition]:
    return [definition for definition in view.outline.named(name) if definition.kind is DefinitionKind.FUNCTION]


def _may_have_effect(function: Definition, view: UnitView, depth: int = 0) -> bool:
    """Tells whether a function, or a function that it calls, may do anything."""
    body = view.text[function.body : function.end]
    if depth > 4 or _EFFECT.search(re.sub(r"\bfor\s*\([^()]*\)", "", body)):
        return True
    for name in set(_STATEMENT_CALL.findall(body)) - _NO_EFFECT:
        callees = _functions_named(view, name)
        if not callees or any(_may_have_effect(callee, view, depth + 1) for callee in callees):
            return True
    return False


def _other_tested_targets(run: Pass) -> dict[str, tuple[Place, str]]:
    """Returns the other targets that a guard singles out, each with the first such guard and the macro it tests."""
    guards: dict[str, tuple[Place, str]] = {}
    for place, result, _ in run.conditions:
        for name, macro in result.consulted:
            if name == "__CUDA_ARCH_SPECIFIC__":
                chip = re.search(r"==\s*(\d+)0\b", place.file.code[place.start : place.end])
            else:
                chip = _CHIP_FEATURE_MACRO.fullmatch(name) if macro is None else None
            if chip is None:
                continue
            target = f"sm_{chip[1]}a"
            if targets.is_known(target) and target != run.target:
                guards.setdefault(target, (place, name))
    return guards


def _has_effect_in(view: UnitView, kernel: Definition) -> bool:
    """Tells whether the kernel with this name and signature may do anything in another target's view."""
    return any(
        function.signature == kernel.signature and function.is_kernel and _may_have_effect(function, view)
        for function in _functions_named(view, kernel.name)
    )


def lint_emptied_kernels(run: Pass, view_for: Callable[[str], UnitView]) -> Iterator[Lint]:
    """Yields a lint if a guard for another chip leaves a kernel empty on this target.

    `view_for` returns the unit as a given target sees it.
    """
    other_targets = _other_tested_targets(run)
    if not other_targets:
        return
    view = view_for(run.target)
    holders = filter(None, map(view.outline.at, view.outline.occurrences("__global__")))
    kernels = [holder for holder in holders if holder.kind is DefinitionKind.FUNCTION and holder.is_kernel]
    empty_kernels = [kernel for kernel in kernels if not _may_have_effect(kernel, view)]
    if not empty_kernels:
        return
    for other_target, (place, macro) in other_targets.items():
        # If some kernels work, then an empty one for another family of chips is there on purpose.
        is_same_family = other_target[:-2] == run.target.rstrip("af")[:-1]
        if len(empty_kernels) < len(kernels) and not is_same_family:
            continue
        other_view = view_for(other_target)
        for kernel in empty_kernels:
            if _has_effect_in(other_view, kernel):
                message = f"{macro} selects {other_target} alone, so on {run.target} kernel {kernel.name} does nothing"
                fix = f"add {run.target} to the guard, or add an #else with a fallback or an #error"
                yield Lint("guard-empties-kernel", message, fix, place.location)
                return
