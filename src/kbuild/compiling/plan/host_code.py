"""Finds the sources that have no device code, and which of those the host compiler can build alone."""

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
_DEFINED_MACRO = re.compile(r"#\s*(?:define|undef)\s+(\w+)")
_CONFIGURING_PREFIXES = ("NDEBUG", "CUDA_", "_")


def _matches_device_syntax(code: str) -> bool:
    """Tells whether the text looks like device code anywhere, even inside a string literal."""
    return "<<<" in code or bool(_DEVICE_CODE.search(code) or _HIDDEN_BY_MACRO.search(code))


def _has_device_code(code: str) -> bool:
    """Tells whether the text has device code outside its string literals."""
    # Removing the literals is slow, and is needed only if the first match could be inside one.
    if match := _DEVICE_CODE.search(code):
        line_start = code.rfind("\n", 0, match.start()) + 1
        line_prefix = code[line_start : match.start()]
        if '"' not in line_prefix.replace('"C"', ""):
            return True
    return _matches_device_syntax(code) and _matches_device_syntax(_LITERAL.sub("", code))


def _defines_no_kernel(header: str, dependencies: tuple[Dependency, ...], trust_unseen: bool) -> bool:
    """Tells whether a header from outside the project is sure to define no kernel."""
    if headers.is_system(header):
        return True
    owner = owner_of(header, dependencies)
    if owner and owner.is_host:
        return True
    if "/" in header:
        return False
    if header in catalog.for_part(catalog.Part.CORE).files:
        return True
    return trust_unseen and header.endswith(".h")


class HostCode:
    """Inspects a source's closure, which is the source and the files that it includes, for device code."""

    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self._device_code: dict[str, bool] = {}

    def _code(self, path: str) -> str:
        source = self._reader.text_of(path)
        return source.code if source else ""

    def shows_device_code(self, closure: Closure) -> bool:
        """Tells whether any file that the scanner found has device code."""
        for path in closure.files:
            if path not in self._device_code:
                self._device_code[path] = _has_device_code(self._code(path))
            if self._device_code[path]:
                return True
        return False

    def has_device_functions(self, closure: Closure) -> bool:
        return any("__device__" in self._code(path) for path in closure.files)

    def hides_no_device_code(
        self, closure: Closure, dependencies: tuple[Dependency, ...], *, trust_unseen: bool = False
    ) -> bool:
        """Tells whether the includes that the scanner did not follow are sure to have no device code.

        With `trust_unseen`, an unknown `.h` header with no folder in its name is assumed to have none.
        """
        return not closure.computed and all(
            _defines_no_kernel(header, dependencies, trust_unseen) for header in closure.outside
        )

    def prelude(self, closure: Closure, dependencies: tuple[Dependency, ...]) -> tuple[str, ...] | None:
        """Returns the headers to precompile, or None if the source needs nvcc, as it does if it tests for nvcc."""
        texts = list(map(self._code, closure.files))
        if any(map(_ASKS_FOR_NVCC.search, texts)):
            return None
        owner_by_header = {
            header: owner for header in sorted(closure.outside) if (owner := owner_of(header, dependencies))
        }
        if any(owner.flags for owner in owner_by_header.values()):
            return None  # its headers are written for nvcc too
        # A macro of a dependency's own, or a reserved one, may be meant to configure those headers.
        prefixes = (*_CONFIGURING_PREFIXES, *(prefix for owner in owner_by_header.values() for prefix in owner.macros))
        macros = (name for text in texts for name in _DEFINED_MACRO.findall(text))
        if not owner_by_header or any(name.startswith(prefixes) for name in macros):
            return ()
        return ("cuda_runtime.h", *owner_by_header)
