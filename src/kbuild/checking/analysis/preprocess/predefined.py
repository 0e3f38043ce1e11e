"""Provides the macros that a unit does not define itself: those of nvcc, the host and the toolkit's headers."""

from __future__ import annotations

import functools
import re
from collections import defaultdict
from collections.abc import Iterable

from kbuild.checking.analysis.preprocess.macros import Builtin, Macro, Token, define
from kbuild.cuda import headers, releases, targets
from kbuild.cuda.releases import NONE, Release, ReleaseSet
from kbuild.cuda.seen_headers import SeenHeaders

# The preprocessor has these built in, so no listing shows them.
_BUILT_IN = (
    "__has_include",
    "__has_include_next",
    "__has_cpp_attribute",
    "__has_attribute",
    "__has_builtin",
    "__FILE__",
    "__LINE__",
    "__COUNTER__",
)
_HOST_VERSION = re.compile(r"__GNU[CG]_|__GLIBC|_GLIBCXX|__GXX_ABI")


class OpaqueMacro(Macro):
    """Stands for a macro that is defined but whose value is not known. It is never expanded."""


class HostMacro(Macro):
    """Stands for a macro that every host defines. Its value is that of the host compiler that was measured."""


class VaryingMacro(Macro):
    """Stands for a macro that some releases define differently, or not at all."""

    def __init__(self, name: str, cases: Iterable[tuple[Macro | None, ReleaseSet]]) -> None:
        super().__init__(name, None, "")
        # For each release: its definition, and all the releases that share that definition.
        self.by_release = {release: (macro, where) for macro, where in cases for release in where}


def on_release(macro: Macro | None, release: Release) -> Macro | None:
    """Returns the macro's definition on one release."""
    return macro.by_release[release][0] if isinstance(macro, VaryingMacro) else macro


def agreeing_releases(macros: Iterable[Macro | None], release: Release) -> ReleaseSet:
    """Returns the releases on which all these macros mean the same as on this release."""
    return releases.intersection(macro.by_release[release][1] for macro in macros if isinstance(macro, VaryingMacro))


@functools.cache
def from_table(definition: str) -> Macro | None:
    """Parses a definition from the tables. A bare name is a macro whose value was not recorded."""
    name, _, value = definition.partition(" ")
    if not value:
        return OpaqueMacro(name, None, "")
    return HostMacro(name, None, value) if _HOST_VERSION.match(name) else define(definition)


@functools.cache
def _across_releases(name: str, definitions: tuple[tuple[str, ReleaseSet], ...], target: str) -> Macro | None:
    """Combines the definitions of one name into one macro. Where two hold on a release, the later wins."""
    cases: dict[Macro | None, ReleaseSet] = {}
    remaining = releases.everything()
    for definition, where in reversed(definitions):
        macro = from_table(definition)
        cases[macro] = cases.get(macro, NONE) | (where & remaining)
        remaining -= where
    cases[None] = cases.get(None, NONE) | remaining
    distinct = [macro for macro, where in cases.items() if where & targets.available(target)]
    return distinct[0] if len(distinct) == 1 else VaryingMacro(name, cases.items())


@functools.cache
def compiler_macros(target: str) -> dict[str, Macro | None]:
    """Returns the macros that nvcc and the host compiler define before the unit's first line."""
    result = {name: from_table(f"{name} {value}".strip()) for name, value in headers.host_macros().items()}
    result.update((name, from_table(name)) for name in _BUILT_IN)
    definitions = defaultdict(list)
    for definition, where in headers.nvcc_definitions(target):
        definitions[re.split(r"[ (]", definition)[0]].append((definition, where))
    for name, alternatives in definitions.items():
        result[name] = _across_releases(name, tuple(alternatives), target)
    return result


@functools.lru_cache(maxsize=1 << 16)
def toolkit_macro(name: str, target: str, seen_headers: SeenHeaders) -> Macro | None:
    """Returns a macro as the included headers of the toolkit define it, or None if they do not."""
    definitions = []
    for home in seen_headers.macro_homes(name):
        visible_on = home.releases & seen_headers.files.get(home.file, NONE)
        definitions.append((f"{name} {home.value}".strip(), visible_on))
    return _across_releases(name, tuple(definitions), target) if definitions else None


def _query_holds(query: str, target: str) -> bool:
    """Evaluates a query of `<nv/target>`, such as `NV_PROVIDES_SM_90`, in the device pass for a target."""
    number = int(target[3:].rstrip("af"))
    match = re.fullmatch(r"NV_(PROVIDES|IS_EXACTLY|HAS_FEATURE)_SM_(\d+)([af]?)", query)
    if match is None:
        return query in ("NV_IS_DEVICE", "NV_ANY_TARGET")
    relation, digits, suffix = match.groups()
    queried_number = int(digits)
    if suffix == "f":
        is_same_family = number // 10 == queried_number // 10
        return target[-1] in "af" and is_same_family and number >= queried_number
    if suffix:
        return target == f"sm_{digits}a"
    return number >= queried_number if relation == "PROVIDES" else number == queried_number


@functools.cache
def target_builtins(target: str) -> dict[str, Builtin]:
    """Returns the dispatch macros of `<nv/target>`, which keep only the argument that applies to the target.

    The queries stay in the text, so that they are judged as toolkit names.
    """

    def holds(query: list[Token]) -> bool:
        return _query_holds("".join(token.text for token in query), target)

    def block(queries: list[list[Token]], live_branches: list[list[Token]]) -> list[Token]:
        code = live_branches[0] if live_branches else []
        if code and code[0].text == "(":
            code = code[1:-1]
        tokens = [Token("{")]
        for query in queries:
            tokens += [*query, Token(";")]
        return [*tokens, *code, Token("}")]

    def if_target(arguments: list[list[Token]]) -> list[Token]:
        return block(arguments[:1], arguments[1:2] if holds(arguments[0]) else arguments[2:3])

    def dispatch_target(arguments: list[list[Token]]) -> list[Token]:
        pairs = zip(arguments[::2], arguments[1::2], strict=False)
        return block(arguments[::2], [code for query, code in pairs if holds(query)])

    return {"NV_IF_TARGET": if_target, "NV_IF_ELSE_TARGET": if_target, "NV_DISPATCH_TARGET": dispatch_target}
