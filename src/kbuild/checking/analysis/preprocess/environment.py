"""The macros in force at one point of a pass: defined, undefined, or unknown for a reason."""

from __future__ import annotations

import copy
import functools
import re

from kbuild.checking.analysis.preprocess import macros, predefined
from kbuild.checking.analysis.preprocess.macros import Macro
from kbuild.checking.analysis.settings import Settings
from kbuild.cuda import catalog, headers, seen_headers
from kbuild.cuda.catalog import Part
from kbuild.project.dependencies.dependency import Dependency

_OF_THE_HOST_LIBRARY = re.compile(r"__cpp_lib_|_GLIBCXX|__GLIBC|__USE_|_POSIX|_XOPEN|_SC_|__NR_")
_OF_CCCL = re.compile(r"_+(?:CUB|THRUST|CCCL|LIBCUDACXX|cccl|NV_TARGET)_")


@functools.lru_cache(maxsize=256)
def _before_the_first_line(settings: Settings, target: str) -> dict[str, Macro | None]:
    result = dict(predefined.of_compilers(target))
    result.update(
        (definition.partition(" ")[0], predefined.from_table(definition)) for definition in settings.predefined
    )
    result.update(dict.fromkeys(settings.not_predefined))
    return result


class Environment:
    def __init__(self, settings: Settings, target: str) -> None:
        self.own: dict[str, Macro | None] = {}
        self.tainted: dict[str, str] = {}  # macros whose definition is in doubt, and why
        self.seen_headers = seen_headers.initial(nvrtc=settings.nvrtc)
        self.missing: list[str] = []  # headers that were not found, in their quotes or angles
        self.dependencies: set[Dependency] = set()
        self.predefined = _before_the_first_line(settings, target)
        self._target = target
        self._unsure = settings.unsure_macros
        self.system_headers: set[str] = set()
        self._pushed: dict[str, list[Macro | None]] = {}

    def having(self, own: dict[str, Macro | None]) -> Environment:
        """A copy, with these as the unit's own macros."""
        other = copy.copy(self)
        other.own, other.tainted, other.missing = own, dict(self.tainted), list(self.missing)
        other.dependencies, other.system_headers = set(self.dependencies), set(self.system_headers)
        other._pushed = {name: list(stack) for name, stack in self._pushed.items()}
        return other

    def lookup(self, name: str) -> Macro | None:
        if name in self.own:
            return self.own[name]
        if name in self.predefined:
            return self.predefined[name]
        if macro := predefined.of_toolkit(name, self._target, self.seen_headers):
            return macro
        if self.system_headers and (found := headers.of_system_headers().get(name)):
            value, homes = found
            return None if self.system_headers.isdisjoint(homes) else predefined.from_table(f"{name} {value}".strip())
        return None

    def include_system(self, name: str) -> None:
        self.system_headers.add(headers.c_name(name))

    def push(self, name: str) -> None:
        self._pushed.setdefault(name, []).append(self.lookup(name))

    def pop(self, name: str) -> Macro | None:
        return stack.pop() if (stack := self._pushed.get(name)) else self.lookup(name)

    def doubt(self, name: str, macro: Macro | None) -> str:
        """Why the compiler may see another definition than `macro`; usually empty."""
        if name in self.tainted or name in self.own:
            return self.tainted.get(name, "")
        if self._unsure and re.match(self._unsure, name):
            return f"{name} depends on the host compiler and its flags"
        if homes := list(self.seen_headers.macro_homes(name)):
            visibility = self.seen_headers.of_homes(homes)
            if visibility.maybe != visibility.surely:
                return f"a header that was not read may include <{homes[0].file}>, which defines {name}"
        return "" if macro or homes else self._unseen_definition(name)

    def _unseen_definition(self, name: str) -> str:
        if _OF_THE_HOST_LIBRARY.match(name):
            return f"{name} depends on the host compiler"
        has_cccl = any(one.part is Part.CCCL for one in self.seen_headers.catalogs)
        if has_cccl and _OF_CCCL.match(name):
            return f"a CCCL header may define {name}"
        if (has_cccl or self.system_headers) and name in headers.of_system_headers():
            return f"a system header may define {name}"
        if any(name.startswith(dependency.macros) for dependency in self.dependencies):
            return f"a header of a dependency may define {name}"
        for header in self.missing:
            akin = name.lower().lstrip("_").startswith(header[1:4].lower())
            if akin or (header[0] == '"' and name[0] != "_"):
                return f"{header} was not found, and may define {name}"
        return ""


def home_of(macro: str) -> str | None:
    """A public header of the toolkit that defines this macro."""
    parts = [Part.CORE, Part.LIBRARIES] if macro.startswith(("CU", "NV")) else []
    for part in [Part.CCCL] if macro.startswith(("CUB_", "THRUST_", "CCCL_")) else parts:
        if homes := catalog.of(part).macros.get(macro):
            return "cuda/version" if "/__" in homes[-1].file else homes[-1].file
    return None


def of_command_line(settings: Settings) -> list[tuple[str, Macro | None]]:
    return [(name, macros.define(definition) if definition else None) for name, definition in settings.macros]
