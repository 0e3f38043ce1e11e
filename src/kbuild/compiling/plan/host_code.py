"""Tells the sources that have no device code, and which of those the host compiler can build alone."""

from __future__ import annotations

import re

from kbuild.cuda import catalog, headers
from kbuild.project.dependencies.dependency import Dependency, owner_of
from kbuild.project.sources.includes import Closure
from kbuild.project.sources.reader import Reader
from kbuild.project.sources.text import STRING

# A kernel's prototype, as a host binding declares it, is not device code; nor is a function that no kernel calls.
_DEVICE_CODE = re.compile(
    r"__(?:global__(?![^;{#]*\)\s*;)|(?:device|constant|managed|tile)\w*__(?![^;{#=]*\)\s*(?:const\s*)?[;{])"
    r"|attribute__\s*\(\(\s*(?:global|device))"
)
_HIDDEN_BY_MACRO = re.compile(r"define[^\n]*__(?:global|device)__")
_LITERAL = re.compile(STRING)
_ASKS_FOR_NVCC = re.compile("__CUDACC|__NVCC|__CUDA_ARCH")
_DEFINED = re.compile(r"#\s*(?:define|undef)\s+(\w+)")
_CONFIGURING = ("NDEBUG", "CUDA_", "_")


def _has_device_code(code: str) -> bool:
    return "<<<" in code or bool(_DEVICE_CODE.search(code) or _HIDDEN_BY_MACRO.search(code))


def _holds_device_code(code: str) -> bool:
    # Blanking literals is slow, and needed only where a message mentions a keyword.
    if first := _DEVICE_CODE.search(code):
        before = code[code.rfind("\n", 0, first.start()) + 1 : first.start()]
        if '"' not in before.replace('"C"', ""):
            return True
    return _has_device_code(code) and _has_device_code(_LITERAL.sub("", code))


def _is_harmless(header: str, dependencies: tuple[Dependency, ...], trust_unseen: bool) -> bool:
    """Does this header, which the project does not have, surely define no kernel?"""
    if headers.is_system(header) or ((owner := owner_of(header, dependencies)) and owner.is_host):
        return True
    is_of_the_runtime = header in catalog.of(catalog.Part.CORE).files
    return "/" not in header and (is_of_the_runtime or (trust_unseen and header.endswith(".h")))


class HostCode:
    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self._device_code: dict[str, bool] = {}

    def _code(self, path: str) -> str:
        source = self._reader.text_of(path)
        return source.code if source else ""

    def shows_device_code(self, closure: Closure) -> bool:
        for path in closure.files:
            if path not in self._device_code:
                self._device_code[path] = _holds_device_code(self._code(path))
            if self._device_code[path]:
                return True
        return False

    def has_device_functions(self, closure: Closure) -> bool:
        return any("__device__" in self._code(path) for path in closure.files)

    def hides_no_device_code(
        self, closure: Closure, dependencies: tuple[Dependency, ...], *, trust_unseen: bool = False
    ) -> bool:
        return not closure.computed and all(
            _is_harmless(header, dependencies, trust_unseen) for header in closure.outside
        )

    def prelude(self, closure: Closure, dependencies: tuple[Dependency, ...]) -> tuple[str, ...] | None:
        """The headers to precompile; None if the source needs nvcc, because it asks whether nvcc compiles it."""
        texts = list(map(self._code, closure.files))
        if any(map(_ASKS_FOR_NVCC.search, texts)):
            return None
        heavy = {header: owner for header in sorted(closure.outside) if (owner := owner_of(header, dependencies))}
        if any(owner.flags for owner in heavy.values()):
            return None  # its headers are written for nvcc too
        # A macro of a dependency's own, or a reserved one, may be meant to configure those headers.
        configuring = (*_CONFIGURING, *(prefix for owner in heavy.values() for prefix in owner.macros))
        if not heavy or any(name.startswith(configuring) for text in texts for name in _DEFINED.findall(text)):
            return ()
        return ("cuda_runtime.h", *heavy)
