"""The dependencies that kbuild recognises by their headers."""

from __future__ import annotations

from kbuild.external.dependency import Dependency
from kbuild.external.tvm_ffi import TVM_FFI

DEPENDENCIES = {dependency.name: dependency for dependency in (TVM_FFI,)}


def owner_of(header: str) -> Dependency | None:
    return next((one for one in DEPENDENCIES.values() if header.startswith(one.headers)), None)
