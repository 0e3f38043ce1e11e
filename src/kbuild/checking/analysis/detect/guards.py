"""Lints for guards that compile, and are silently wrong."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from kbuild.checking.analysis.detect.sites import View
from kbuild.checking.analysis.findings import Lint, Requirement
from kbuild.checking.analysis.preprocess import environment
from kbuild.checking.analysis.preprocess.conditions import Truth
from kbuild.checking.analysis.preprocess.directives import Pass
from kbuild.checking.analysis.preprocess.trace import Place
from kbuild.checking.analysis.reach.definitions import Definition, Kind
from kbuild.cuda import releases, targets

_LOOKS_LIKE_A_VERSION = re.compile(
    r"_*(?:CUDA|CUDART|CUDACC|NVCC|CUB|THRUST|CCCL|CUBLAS|CUFFT|CURAND|CUSPARSE|CUSOLVER)"
    r"(?:_MAJOR|_MINOR)?_VER(?:SION)?(?:_MAJOR|_MINOR)?_*|_{0,2}CUDA_ARCH_?"
)
_ONE_CHIP = re.compile(r"__CUDA_ARCH_FEAT_SM(\d+)_ALL")
_EFFECT = re.compile(r"\basm\b|__asm__|(?:\]|->\s*\w+|[;{})]\s*\*[^;=]*)[\w\s.]*(?:[-+*/|&^]|<<|>>)?=(?!=)|\+\+|--")
_STATEMENT_CALL = re.compile(r"(?:[;{})]|else)\s*(?:[\w$]+(?:::|\.|->))*([\w$]+)\s*(?:<[^;(){}]*>\s*)?\(")
_NO_EFFECT = {"if", "for", "while", "switch", "static_assert", "return", "__syncthreads", "__syncwarp"}


class _Encoding(NamedTuple):
    example: str
    is_possible: Callable[[int], bool]


# A bound just under a release, as in `< 12999`, is an idiom, and 0 and 1 only ask whether there is a version.
_OF_CUDA = _Encoding("12040 for 12.4", lambda n: 2000 <= n < 100_000 and (n % 10 == 9 or n % 1000 in range(0, 100, 10)))
_OF_CUB = _Encoding("200800 for 2.8", lambda n: 100_000 <= n < 2_000_000 and (n % 100 == 99 or n % 100_000 < 3000))
_ENCODINGS = {
    "CUDA_VERSION": _OF_CUDA,
    "CUDART_VERSION": _OF_CUDA,
    "CUB_VERSION": _OF_CUB,
    "THRUST_VERSION": _OF_CUB,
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
    pairs = (sorted(operands) for operands in _COMPARISON.findall(directive))
    compared = ((name, int(number)) for number, name in pairs if name in _ENCODINGS and number.isdigit())
    return [(name, number) for name, number in compared if number > 1 and not _ENCODINGS[name].is_possible(number)]


def _impossible_versions(place: Place, truth: Truth, run: Pass) -> Iterator[Lint]:
    if not any(macro and name in _ENCODINGS and name not in run.environment.own for name, macro in truth.consulted):
        return
    for name, number in _impossible_comparisons(place.file.code[place.start : place.end]):
        message = f"{name} is never {number}, so this guard does not test what it seems to"
        yield Lint("guard-impossible-version", message, f"{name} is {_ENCODINGS[name].example}", place.location)


def of_conditions(run: Pass) -> Iterator[Lint]:
    for place, truth, doubt in run.tests:
        if truth.is_versioned:
            yield from _impossible_versions(place, truth, run)
        if truth.misjudged_on & run.releases:
            wrong = truth.misjudged_on.before(releases.known()[-1])
            where = f"CUDA {truth.misjudged_on}" if wrong else "the next major release"
            message = f"this guard tests the major and the minor version apart, so it is wrong on {where}"
            fix = "compare one number, as in `__CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1203`"
            yield Lint("guard-major-minor", message, fix, place.location)
        if not doubt:
            for name in sorted(truth.zeroed):
                if _LOOKS_LIKE_A_VERSION.fullmatch(name) and dict(truth.consulted).get(name) is None:
                    home = environment.home_of(name)
                    fix = (
                        f"include <{home}> first"
                        if home
                        else "use CUDART_VERSION, __CUDACC_VER_MAJOR__ or __CUDA_ARCH__"
                    )
                    message = f"{name} is not defined here, so this guard compares 0 on every release"
                    yield Lint("guard-undefined-macro", message, fix, place.location)


def too_wide(requirement: Requirement, guard: Place) -> Lint:
    message = f"this guard lets every later target through, but only `a` or `f` targets have {requirement.subject}"
    fix = "test the target's feature macro, such as __CUDA_ARCH_FEAT_SM90_ALL, or __CUDA_ARCH_FAMILY_SPECIFIC__"
    return Lint("guard-arch-too-wide", message, fix, guard.location)


def _functions(view: View, name: str) -> list[Definition]:
    return [one for one in view.outline.named(name) if one.kind is Kind.FUNCTION]


def _does_something(function: Definition, view: View, depth: int = 0) -> bool:
    body = view.text[function.body : function.end]
    if depth > 4 or _EFFECT.search(re.sub(r"\bfor\s*\([^()]*\)", "", body)):
        return True
    for name in set(_STATEMENT_CALL.findall(body)) - _NO_EFFECT:
        callees = _functions(view, name)
        if not callees or any(_does_something(callee, view, depth + 1) for callee in callees):
            return True
    return False


def _siblings(run: Pass) -> dict[str, tuple[Place, str]]:
    """The other chips whose own macro a guard tests, each with the first such guard."""
    found: dict[str, tuple[Place, str]] = {}
    for place, truth, _ in run.tests:
        for name, macro in truth.consulted:
            chip = _ONE_CHIP.fullmatch(name) if macro is None else None
            if name == "__CUDA_ARCH_SPECIFIC__":
                chip = re.search(r"==\s*(\d+)0\b", place.file.code[place.start : place.end])
            if chip and targets.is_known(sibling := f"sm_{chip[1]}a") and sibling != run.target:
                found.setdefault(sibling, (place, name))
    return found


def emptied_kernels(run: Pass, look: Callable[[str], View]) -> Iterator[Lint]:
    """`look` gives the unit as some target sees it."""
    siblings = _siblings(run)
    if not siblings:
        return
    here = look(run.target)
    holders = map(here.outline.at, here.outline.occurrences("__global__"))
    kernels = [one for one in holders if one and one.kind is Kind.FUNCTION and one.is_kernel]
    empty = [kernel for kernel in kernels if not _does_something(kernel, here)]
    if empty:
        for sibling, (place, macro) in siblings.items():
            # Beside kernels that work, an empty one for another family of chips is there on purpose.
            if len(empty) < len(kernels) and sibling[:-2] != run.target.rstrip("af")[:-1]:
                continue
            there = look(sibling)
            for kernel in empty:
                twins = (twin for twin in _functions(there, kernel.name) if twin.signature == kernel.signature)
                if any(twin.is_kernel and _does_something(twin, there) for twin in twins):
                    message = f"{macro} selects {sibling} alone, so on {run.target} kernel {kernel.name} does nothing"
                    fix = f"add {run.target} to the guard, or add an #else with a fallback or an #error"
                    yield Lint("guard-empties-kernel", message, fix, place.location)
                    return
