"""tvm-ffi, which the bindings of cake packages use."""

from __future__ import annotations

import functools
import importlib.util
import os
import re

from kbuild.external.dependency import Dependency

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


@functools.cache
def _include_dirs() -> tuple[str, ...]:
    """Empty if tvm-ffi is not installed. A wheel's headers are found without the cost of importing it."""
    spec = importlib.util.find_spec("tvm_ffi")
    if spec is None or spec.origin is None:
        return ()
    folder = os.path.join(os.path.dirname(spec.origin), "include")
    if os.path.isdir(os.path.join(folder, "dlpack")):
        return (folder,)
    libinfo = importlib.import_module("tvm_ffi.libinfo")
    return tuple(dict.fromkeys((libinfo.find_include_path(), libinfo.find_dlpack_include_path())))


TVM_FFI = Dependency("tvm-ffi", "apache-tvm-ffi", ("tvm/", "dlpack/"), ("TVM", "DLPACK"), _include_dirs, "tvm")


def embedding(program: str, cubin_path: str) -> str:
    """Assembly that puts a cubin where the program's binding looks for it."""
    return _EMBEDDED.format(name=re.sub(r"\W", "_", program), path=cubin_path)
