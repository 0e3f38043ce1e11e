"""One run of one compiler on one source, described without any path of this machine but `root`."""

from __future__ import annotations

from typing import NamedTuple

SUFFIXES = {"cubin": ".cubin", "ptx": ".ptx", "object": ".o"}


class Job(NamedTuple):
    engine: str  # "nvcc", "nvrtc", "ptxas" or "host"
    emit: str  # a key of SUFFIXES
    root: str  # the compiler's working directory: the manifest's folder
    source: str
    flags: tuple[str, ...]  # as the engine takes them, with the target and the include folders
    include_dirs: tuple[str, ...]  # the same folders again, and any that the flags name
    forced_includes: tuple[str, ...] = ()
    tvm_ffi: bool = False  # does it need tvm-ffi's headers?
    prelude: tuple[str, ...] = ()  # headers worth precompiling


class Outcome(NamedTuple):
    output: bytes | None  # None if it failed
    log: str
    dependencies: tuple[str, ...] | None  # as the compiler reported them; None if it did not
    transient: bool = False  # it failed for a reason other than the source: a signal, a timeout, a full disk
