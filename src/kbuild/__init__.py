"""Check which CUDA releases your kernels build on, prove it, and compile them.

The names in `__all__` are the whole public API. Every submodule is private.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from kbuild.errors import CompileError, DriverError, KbuildError, ManifestError, SelectionError, ToolchainError

if TYPE_CHECKING:
    from kbuild.api import CheckedEntry, CheckResult, CompiledEntry, Diagnostic, binary, check, compile, load
    from kbuild.jit.lookup import Binary
    from kbuild.jit.runtime import Kernel, Module

__version__ = "0.1.0"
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
_HOMES = {"Binary": "jit.lookup", "Kernel": "jit.runtime", "Module": "jit.runtime"}


def __getattr__(name: str) -> Any:
    """Imports are lazy, so that the pre-commit hook pays for none of this."""
    if name not in __all__:
        raise AttributeError(f"module 'kbuild' has no attribute {name!r}")
    return getattr(importlib.import_module(f"kbuild.{_HOMES.get(name, 'api')}"), name)
