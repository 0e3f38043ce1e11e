"""What the loader of a `cake-build/1` package expects to find."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from kbuild.system import files

BUILD_INFO = "aot/build_info.json"
# A manifest names these functions. They are data, and are never evaluated.
_INCLUDE_FUNCTIONS = ("tvm_ffi.libinfo.find_include_path()", "tvm_ffi.libinfo.find_dlpack_include_path()")


def build_info(arches: Sequence[str], version: str, cudart_version: int) -> dict[str, Any]:
    return {
        "arches": arches,
        "cuda": version,
        "cudart_version": cudart_version,
        "schema": "cake-build-info/1",
    }


def objection_to(include_functions: Iterable[str]) -> str:
    """Why kbuild cannot supply the folders that a manifest requires; empty if it can."""
    unknown = next((name for name in include_functions if name not in _INCLUDE_FUNCTIONS), None)
    return (
        ""
        if unknown is None
        else f"requires.tvm_ffi names {unknown!r}; kbuild knows {' and '.join(_INCLUDE_FUNCTIONS)}"
    )


def closure_digest(source_digests: Iterable[str]) -> str:
    """The generator's formula is not published. The loader needs only a value that moves with the sources."""
    return files.digest("".join(source_digests).encode())
