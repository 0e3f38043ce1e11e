"""tvm-ffi, which the bindings of cake packages use."""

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
    found = packages.find(_PACKAGE, f"tvm_ffi/include/{MARKER}")
    if found is None:
        return TVM_FFI
    home = os.path.join(found[0], "tvm_ffi")
    usual = packages.dialect_named_in(os.path.join(home, "cpp", "extension.py"))
    return TVM_FFI._replace(include_dirs=(os.path.join(home, "include"),), version=found[1], usual_dialect=usual)


def embedding(program: str, cubin_path: str) -> str:
    """Assembly that puts a cubin where the program's binding looks for it."""
    return _EMBEDDED.format(name=re.sub(r"\W", "_", program), path=cubin_path)
