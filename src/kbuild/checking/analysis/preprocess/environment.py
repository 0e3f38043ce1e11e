"""Tracks the macros at one point of a pass. Each is defined, undefined, or in doubt for a stated reason."""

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

_HOST_LIBRARY_MACRO = re.compile(r"__cpp_lib_|_GLIBCXX|__GLIBC|__USE_|_POSIX|_XOPEN|_SC_|__NR_")
_CCCL_MACRO = re.compile(r"_+(?:CUB|THRUST|CCCL|LIBCUDACXX|cccl|NV_TARGET)_")


@functools.lru_cache(maxsize=256)
def _initial_macros(settings: Settings, target: str) -> dict[str, Macro | None]:
    """Returns the macros that the compilers predefine under these settings."""
    result = dict(predefined.compiler_macros(target))
    for definition in settings.predefined:
        result[definition.partition(" ")[0]] = predefined.from_table(definition)
    result.update(dict.fromkeys(settings.not_predefined))
    return result


class Environment:
    """Holds the macros in force, and the included headers that may define more."""

    def __init__(self, settings: Settings, target: str) -> None:
        # The macros that the unit or its command line set. None stands for `#undef`.
        self.unit_macros: dict[str, Macro | None] = {}
        self.macro_doubts: dict[str, str] = {}  # for each macro whose definition is in doubt, the reason
        self.seen_headers = seen_headers.initial(nvrtc=settings.nvrtc)
        self.missing_headers: list[str] = []  # with their quotes or angle brackets
        self.dependencies: set[Dependency] = set()
        self.predefined = _initial_macros(settings, target)
        self._target = target
        self._unsure_pattern = settings.unsure_macros
        self.system_headers: set[str] = set()
        self._pushed: dict[str, list[Macro | None]] = {}

    def copy_with(self, unit_macros: dict[str, Macro | None]) -> Environment:
        """Returns an independent copy that has these macros as the unit's."""
        clone = copy.copy(self)
        clone.unit_macros = unit_macros
        clone.macro_doubts = dict(self.macro_doubts)
        clone.missing_headers = list(self.missing_headers)
        clone.dependencies = set(self.dependencies)
        clone.system_headers = set(self.system_headers)
        clone._pushed = {name: list(stack) for name, stack in self._pushed.items()}
        return clone

    def lookup(self, name: str) -> Macro | None:
        """Looks for a macro in the unit, the compilers, the toolkit's headers and the system's, in that order."""
        if name in self.unit_macros:
            return self.unit_macros[name]
        if name in self.predefined:
            return self.predefined[name]
        if macro := predefined.toolkit_macro(name, self._target, self.seen_headers):
            return macro
        if self.system_headers and (entry := headers.system_header_macros().get(name)):
            value, defining_headers = entry
            if not self.system_headers.isdisjoint(defining_headers):
                return predefined.from_table(f"{name} {value}".strip())
        return None

    def include_system(self, name: str) -> None:
        self.system_headers.add(headers.c_name(name))

    def push(self, name: str) -> None:
        """Saves a definition, as `#pragma push_macro` does."""
        self._pushed.setdefault(name, []).append(self.lookup(name))

    def pop(self, name: str) -> Macro | None:
        """Returns the definition that `#pragma pop_macro` restores, which is the current one if none was saved."""
        stack = self._pushed.get(name)
        return stack.pop() if stack else self.lookup(name)

    def doubt_about(self, name: str, macro: Macro | None) -> str:
        """Returns why the compiler may see another definition than `macro`, or "" if it cannot."""
        if name in self.macro_doubts:
            return self.macro_doubts[name]
        if name in self.unit_macros:
            return ""
        if self._unsure_pattern and re.match(self._unsure_pattern, name):
            return f"{name} depends on the host compiler and its flags"
        if homes := list(self.seen_headers.macro_homes(name)):
            visibility = self.seen_headers.visibility(homes)
            if visibility.maybe != visibility.surely:
                return f"a header that was not read may include <{homes[0].file}>, which defines {name}"
        return "" if macro or homes else self._doubt_about_undefined(name)

    def _doubt_about_undefined(self, name: str) -> str:
        """Returns why a name that seems undefined may be a macro after all, or "" if it cannot be."""
        if _HOST_LIBRARY_MACRO.match(name):
            return f"{name} depends on the host compiler"
        has_cccl = any(seen_catalog.part is Part.CCCL for seen_catalog in self.seen_headers.catalogs)
        if has_cccl and _CCCL_MACRO.match(name):
            return f"a CCCL header may define {name}"
        has_system_headers = has_cccl or self.system_headers
        if has_system_headers and name in headers.system_header_macros():
            return f"a system header may define {name}"
        if any(name.startswith(dependency.macros) for dependency in self.dependencies):
            return f"a header of a dependency may define {name}"
        for header in self.missing_headers:
            shares_prefix = name.lower().lstrip("_").startswith(header[1:4].lower())
            may_be_project_macro = header[0] == '"' and name[0] != "_"
            if shares_prefix or may_be_project_macro:
                return f"{header} was not found, and may define {name}"
        return ""


def header_defining(macro: str) -> str | None:
    """Returns a public header of the toolkit that defines this macro, or None."""
    if macro.startswith(("CUB_", "THRUST_", "CCCL_")):
        parts = [Part.CCCL]
    elif macro.startswith(("CU", "NV")):
        parts = [Part.CORE, Part.LIBRARIES]
    else:
        return None
    for part in parts:
        if homes := catalog.for_part(part).macros.get(macro):
            return "cuda/version" if "/__" in homes[-1].file else homes[-1].file
    return None


def command_line_macros(settings: Settings) -> list[tuple[str, Macro | None]]:
    """Returns the macros of the `-D` and `-U` options in order, with None for each `-U`."""
    return [(name, macros.define(definition) if definition else None) for name, definition in settings.macros]
