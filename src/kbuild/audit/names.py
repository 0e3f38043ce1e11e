"""Turns kernels' symbols into names that people can read, and that stay the same from one build to the next."""

from __future__ import annotations

import functools
import re

from kbuild.cuda import demangling, module_id

# These namespaces hold CUB's and Thrust's version and the command's targets.
_VERSIONED_NAMESPACE = re.compile(r"\b(?:CUB|THRUST|_V)_\d{6}_(?:SM_)?[\d_]+(?:NS)?::")


@functools.cache
def demangled(symbol: str) -> str:
    """Returns a kernel's declaration, without the parts that change with the folder or the targets."""
    declaration = module_id.without_namespace(demangling.demangle(module_id.without_prefix(symbol)))
    return _VERSIONED_NAMESPACE.sub("", declaration).removeprefix("void ")


@functools.cache
def template_of_symbol(symbol: str) -> str:
    """Returns the kernel's qualified name, which all the instances of a template share."""
    return demangling.qualified_name(demangled(symbol))
