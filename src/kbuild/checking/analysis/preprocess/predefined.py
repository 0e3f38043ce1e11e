"""The macros that a unit does not define itself: nvcc's, the host's and the toolkit headers'."""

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


class Opaque(Macro):
    """Defined, to something that we do not know. It is never expanded."""


class Assumed(Macro):
    """Defined everywhere, to a value that is only the measured host compiler's."""


class Varying(Macro):
    """Defined differently, or not at all, on some releases."""

    def __init__(self, name: str, cases: Iterable[tuple[Macro | None, ReleaseSet]]) -> None:
        super().__init__(name, None, "")
        self.by_release = {release: (macro, where) for macro, where in cases for release in where}


def on_release(macro: Macro | None, release: Release) -> Macro | None:
    return macro.by_release[release][0] if isinstance(macro, Varying) else macro


def agreeing_on(macros: Iterable[Macro | None], release: Release) -> ReleaseSet:
    """The releases on which each of these means what it does on this one."""
    return releases.intersection(macro.by_release[release][1] for macro in macros if isinstance(macro, Varying))


@functools.cache
def from_table(definition: str) -> Macro | None:
    """A definition that is only a name is one whose value was not recorded."""
    name, _, value = definition.partition(" ")
    if not value:
        return Opaque(name, None, "")
    return Assumed(name, None, value) if _HOST_VERSION.match(name) else define(definition)


@functools.cache
def _across_releases(name: str, definitions: tuple[tuple[str, ReleaseSet], ...], target: str) -> Macro | None:
    """Where two definitions hold on one release, the later wins."""
    cases: dict[Macro | None, ReleaseSet] = {}
    left = releases.everything()
    for definition, where in reversed(definitions):
        macro = from_table(definition)
        cases[macro] = cases.get(macro, NONE) | (where & left)
        left -= where
    cases[None] = cases.get(None, NONE) | left
    distinct = [macro for macro, where in cases.items() if where & targets.available(target)]
    return distinct[0] if len(distinct) == 1 else Varying(name, cases.items())


@functools.cache
def of_compilers(target: str) -> dict[str, Macro | None]:
    """What is defined before the unit's first line."""
    result = {name: from_table(f"{name} {value}".strip()) for name, value in headers.of_host().items()}
    result.update((name, from_table(name)) for name in _BUILT_IN)
    definitions = defaultdict(list)
    for definition, where in headers.of_nvcc(target):
        definitions[re.split(r"[ (]", definition)[0]].append((definition, where))
    return result | {name: _across_releases(name, tuple(listed), target) for name, listed in definitions.items()}


@functools.lru_cache(maxsize=1 << 16)
def of_toolkit(name: str, target: str, seen_headers: SeenHeaders) -> Macro | None:
    homes = list(seen_headers.macro_homes(name))
    definitions = [
        (f"{name} {home.value}".strip(), home.releases & seen_headers.files.get(home.file, NONE)) for home in homes
    ]
    return _across_releases(name, tuple(definitions), target) if homes else None


def _holds_on(query: str, target: str) -> bool:
    number = int(target[3:].rstrip("af"))
    match = re.fullmatch(r"NV_(PROVIDES|IS_EXACTLY|HAS_FEATURE)_SM_(\d+)([af]?)", query)
    if match is None:
        return query in ("NV_IS_DEVICE", "NV_ANY_TARGET")
    if match[3] == "f":
        return target[-1] in "af" and number // 10 == int(match[2]) // 10 and number >= int(match[2])
    if match[3]:
        return target == f"sm_{match[2]}a"
    return number >= int(match[2]) if match[1] == "PROVIDES" else number == int(match[2])


@functools.cache
def target_builtins(target: str) -> dict[str, Builtin]:
    """The dispatch macros of `<nv/target>`, which keep one of their arguments. The queries stay, as names to judge."""

    def holds(query: list[Token]) -> bool:
        return _holds_on("".join(token.text for token in query), target)

    def block(queries: list[list[Token]], kept: list[list[Token]]) -> list[Token]:
        code = kept[0] if kept else []
        asked = [token for query in queries for token in (*query, Token(";"))]
        return [Token("{"), *asked, *(code[1:-1] if code and code[0].text == "(" else code), Token("}")]

    def choose(arguments: list[list[Token]]) -> list[Token]:
        return block(arguments[:1], arguments[1:2] if holds(arguments[0]) else arguments[2:3])

    def dispatch(arguments: list[list[Token]]) -> list[Token]:
        pairs = zip(arguments[::2], arguments[1::2], strict=False)
        return block(arguments[::2], [code for query, code in pairs if holds(query)])

    return {"NV_IF_TARGET": choose, "NV_IF_ELSE_TARGET": choose, "NV_DISPATCH_TARGET": dispatch}
