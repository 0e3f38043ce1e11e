"""The sites of `static_assert`, and of calls into headers that were not found."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator

from kbuild.analysis import syntax
from kbuild.analysis.findings import Requirement
from kbuild.analysis.semantics import Scope
from kbuild.analysis.sites import Claim, Site, Unit, When
from kbuild.analysis.source import words
from kbuild.cuda import names, targets, types

VERSION_MACRO = re.compile(r"__CUDA(?:CC|_API)_VER_M|(?:CUDA|CUDART|CUB|THRUST|CCCL)_\w*VERSION|__CUDA_ARCH")
# The same, and more, as patterns that start with a literal and so are quick to find.
_MARKS = tuple(map(re.compile, ("_VER(?:_M|SION)", "CUDA_ARCH")))
_NEVER_A_CONSTANT = re.compile(r'"[^\n]*|(?:sizeof|alignof)\s*\([^()]*\)|\b[0-9]\w*')
_CALL = re.compile(r"(?<![\w$.>:])(?:::)?([A-Za-z_$][\w$]*)((?:::[\w$]+)*)\s*(?:<[^;(){}]{0,200}>\s*)?\(")
_NOT_CALLS = words(
    """if for while switch return sizeof alignof decltype static_assert asm volatile constexpr noexcept
    static_cast reinterpret_cast const_cast assert printf memcpy memset malloc free dim3 operator else
    isnan isinf isfinite signbit offsetof std cuda cub thrust cooperative_groups nvcuda wmma"""
)
_MOST_PER_FUNCTION = 4


def versioned_names(text: str) -> set[str]:
    """Constants that are defined from a version macro."""
    found: set[str] = set()
    for use in (use for mark in _MARKS for use in mark.finditer(text)):
        start = max(text.rfind(";", 0, use.start()), use.start() - 300, 0)
        found.update(re.findall(r"([\w$]+)\s*(?:=(?!=)|\(\s*\)\s*\{\s*return)", text[start : use.start()]))
    return found


def versioned_asserts(text: str) -> Iterator[tuple[int, int]]:
    """The parentheses of each `static_assert` that may depend on the release or the target."""
    constants = None
    for position in syntax.occurrences(text, "static_assert"):
        paren = syntax.skip_space(text, position + len("static_assert"))
        condition = text[paren : text.find(";", paren, paren + 2000)]
        named = words(_NEVER_A_CONSTANT.sub("", condition))
        constants = versioned_names(text) if named and constants is None else constants
        if VERSION_MACRO.search(condition) or (constants and not constants.isdisjoint(named)):
            yield position, paren


def _assert_claims(unit: Unit, position: int, paren: int, scope: Scope) -> Iterator[Claim]:
    text = unit.structure.text
    value = scope.value(next(iter(syntax.split_arguments(text[paren + 1 : syntax.closing(text, paren)])), ""))
    if value == 0 or not isinstance(value, int):
        doubt = "" if value == 0 else "its condition could not be evaluated"
        requirement = Requirement("error", "this static_assert", "fails", targets.available(unit.run.target), doubt)
        yield Claim(position, len("static_assert"), requirement)


def asserts(unit: Unit) -> Iterator[Site]:
    for position, paren in versioned_asserts(unit.structure.text):
        holder = unit.structure.at(position)
        when = When.INSTANTIATED if holder and holder.kind == "function" else When.PARSED
        yield Site(position, when, functools.partial(_assert_claims, unit, position, paren))


def _is_unseen(name: str, unit: Unit, scope: Scope) -> bool:
    structure = unit.structure
    if name in structure.named or name in structure.namespaces or name in _NOT_CALLS:
        return False
    if name.startswith(("__", "make_", "cuda")) or types.built_in(name) or names.is_device_function(name):
        return False
    return not (scope.local(name) or scope.parameter(name) or scope.is_template_parameter(name))


def unseen_calls(unit: Unit) -> Iterator[Site]:
    """Device code that calls what no header in sight declares, and launches of kernels that are not in sight."""
    header, text = unit.run.missing_headers[0].text, unit.structure.text

    def site(position: int, name: str, when: When) -> Site:
        doubt = f"{header} was not found; add its folder to the include folders"
        everything = targets.available(unit.run.target)
        claim = Claim(position, len(name), Requirement("unseen", name, "is not defined in sight", everything, doubt))
        return Site(position, when, lambda _: [claim], header)

    for function in unit.structure.definitions if "__global__" in text else ():
        if function.kind == "function" and function.specifiers & {"__global__", "__device__"}:
            calls = _CALL.finditer(text, function.body, function.end)
            unseen = (call for call in calls if _is_unseen(call[1], unit, unit.scope_at(call.end(1))))
            for _, call in zip(range(_MOST_PER_FUNCTION), unseen, strict=False):
                yield site(call.start(1), call[1] + call[2], When.EMITTED)
    for launch in re.finditer("<<<", text):
        start = syntax.postfix_before(text, launch.start())
        name = syntax.flattened(text[start : launch.start()]).partition("<")[0].rpartition("::")[2].strip()
        if syntax.NAME.fullmatch(name) and _is_unseen(name, unit, unit.scope_at(start)):
            yield site(syntax.skip_space(text, start), name, When.INSTANTIATED)
