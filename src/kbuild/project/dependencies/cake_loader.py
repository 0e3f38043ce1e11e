"""Describes what the loader of a `cake-build/1` package expects to find."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from kbuild.system import files

BUILD_INFO = "aot/build_info.json"
# A manifest names these functions. They are data, and are never evaluated.
_INCLUDE_FUNCTIONS = ("tvm_ffi.libinfo.find_include_path()", "tvm_ffi.libinfo.find_dlpack_include_path()")


def build_info(arches: Sequence[str], version: str, cudart_version: int) -> dict[str, Any]:
    """Returns the content of the package's `build_info.json`."""
    return {
        "arches": arches,
        "cuda": version,
        "cudart_version": cudart_version,
        "schema": "cake-build-info/1",
    }


def unsupported_reason(include_functions: Iterable[str]) -> str:
    """Returns why kbuild cannot supply the include folders that a manifest requires, or "" if it can."""
    for name in include_functions:
        if name not in _INCLUDE_FUNCTIONS:
            return f"requires.tvm_ffi names {name!r}; kbuild knows {' and '.join(_INCLUDE_FUNCTIONS)}"
    return ""


def closure_digest(source_digests: Iterable[str]) -> str:
    """Returns a value for `closure_sha256`.

    The generator's formula is not published. The loader needs only a value that changes when the sources do.
    """
    return files.digest("".join(source_digests).encode())
