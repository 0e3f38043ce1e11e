"""Check which CUDA releases your kernels build on, prove it, and compile them.

The names in `__all__` are the whole public API. Every submodule is private.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from kbuild.errors import CompileError, DriverError, KbuildError, ManifestError, SelectionError, ToolchainError
from kbuild.version import VERSION

if TYPE_CHECKING:
    from kbuild.api.checking import CheckedEntry, CheckResult, Diagnostic, check
    from kbuild.api.compiling import CompiledEntry, compile
    from kbuild.api.loading import binary, load
    from kbuild.jit.kernel import Kernel
    from kbuild.jit.lookup import Binary
    from kbuild.jit.module import Module

__version__ = VERSION
__all__ = [
    "Binary",
    "CheckResult",
    "CheckedEntry",
    "CompileError",
    "CompiledEntry",
    "Diagnostic",
    "DriverError",
    "KbuildError",
    "Kernel",
    "ManifestError",
    "Module",
    "SelectionError",
    "ToolchainError",
    "__version__",
    "binary",
    "check",
    "compile",
    "load",
]
_HOMES = {
    **dict.fromkeys(("check", "CheckResult", "CheckedEntry", "Diagnostic"), "api.checking"),
    **dict.fromkeys(("compile", "CompiledEntry"), "api.compiling"),
    **dict.fromkeys(("binary", "load", "Binary", "Module"), "api.loading"),
    "Kernel": "jit.kernel",
}


def __getattr__(name: str) -> Any:
    """Imports a public name when it is first used, so that the pre-commit hook pays for none of them."""
    if name not in __all__:
        raise AttributeError(f"module 'kbuild' has no attribute {name!r}")
    return getattr(importlib.import_module(f"kbuild.{_HOMES[name]}"), name)
