"""Finds tvm-ffi, which the bindings of cake packages use."""

from __future__ import annotations

import os
import re

from kbuild.project.dependencies import packages
from kbuild.project.dependencies.dependency import Dependency

# The two symbols that TVM_FFI_EMBED_CUBIN(name) declares.
_EMBEDDED = """\
.section .rodata
.balign 64
.globl __tvm_ffi__cubin_{name}, __tvm_ffi__cubin_{name}_end
.hidden __tvm_ffi__cubin_{name}, __tvm_ffi__cubin_{name}_end
__tvm_ffi__cubin_{name}:
.incbin "{path}"
__tvm_ffi__cubin_{name}_end:
.section .note.GNU-stack,"",%progbits
"""

_PACKAGE = "apache-tvm-ffi"
TVM_FFI = Dependency("tvm-ffi", True, ("tvm/", "dlpack/"), ("TVM", "DLPACK"), f"pip install {_PACKAGE}")
MARKER = "tvm/ffi/function.h"


def installed() -> Dependency:
    """Finds tvm-ffi in the user's Python environment."""
    package = packages.find(_PACKAGE, f"tvm_ffi/include/{MARKER}")
    if package is None:
        return TVM_FFI
    site, version = package
    home = os.path.join(site, "tvm_ffi")
    dialect = packages.dialect_named_in(os.path.join(home, "cpp", "extension.py"))
    return TVM_FFI._replace(include_dirs=(os.path.join(home, "include"),), version=version, usual_dialect=dialect)


def embedding(program: str, cubin_path: str) -> str:
    """Returns assembly code that embeds a cubin under the symbols that the program's binding looks for."""
    return _EMBEDDED.format(name=re.sub(r"\W", "_", program), path=cubin_path)
