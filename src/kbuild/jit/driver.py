"""The NVIDIA driver, through cuda-python."""

from __future__ import annotations

import ctypes
import functools
import os
from collections.abc import Callable
from typing import Any, NamedTuple

from kbuild.cuda.releases import Release
from kbuild.errors import DriverError

# The default stream has two handles.
DEFAULT_STREAMS = (0, 1)
# What a launch gives on a thread that has another context or none, or in a forked child.
OUT_OF_CONTEXT = (3, 201, 400, 709)
_FORKED = (
    "CUDA cannot be used in a process forked from one that used it; "
    "start workers with 'spawn', or call only kbuild.binary(..., target=...) before forking"
)
_HINTS = {
    "CUDA_ERROR_NO_DEVICE": "there is no GPU; kbuild.binary(..., target=...) gets the cubins without one",
    "CUDA_ERROR_NOT_INITIALIZED": _FORKED,
    "CUDA_ERROR_COOPERATIVE_LAUNCH_TOO_LARGE": "a cooperative grid must fit on the GPU all at once",
    "CUDA_ERROR_INVALID_CLUSTER_SIZE": "the cluster must divide the grid, and be one that the kernel and the GPU allow",
    **dict.fromkeys(
        ("CUDA_ERROR_INVALID_IMAGE", "CUDA_ERROR_UNSUPPORTED_PTX_VERSION"), "the driver may be too old for this cubin"
    ),
}


def bindings() -> Any:
    try:
        from cuda.bindings import driver
    except ImportError:
        raise DriverError("loading kernels needs cuda-python; run `pip install cuda-python`") from None
    return driver


def failure(name: str, status: int) -> DriverError:
    word = bindings().CUresult(status).name
    return DriverError(f"{name}: {word}" + (f": {_HINTS[word]}" if word in _HINTS else ""))


def call(name: str, *values: Any) -> Any:
    try:
        status, *results = getattr(bindings(), name)(*values)
    except (RuntimeError, OSError):
        raise DriverError(
            f"no NVIDIA driver with {name} was found; kbuild.binary(..., target=...) gets the cubins without one"
        ) from None
    if status:
        raise failure(name, status)
    return results[0] if results else None


class Device(NamedTuple):
    context: Any
    capability: int
    driver: Release
    ordinal: int = 0


def device(ordinal: int | None) -> Device:
    """The GPU of this thread's context, or else the first."""
    call("cuInit", 0)
    context = call("cuCtxGetCurrent") if ordinal is None else 0
    handle = call("cuCtxGetDevice") if int(context) else call("cuDeviceGet", ordinal or 0)
    attribute, version = bindings().CUdevice_attribute, call("cuDriverGetVersion")
    major = call("cuDeviceGetAttribute", attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, handle)
    minor = call("cuDeviceGetAttribute", attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, handle)
    context = context if int(context) else call("cuDevicePrimaryCtxRetain", handle)
    return Device(context, major * 10 + minor, Release(version // 1000, version % 1000 // 10), int(handle))


class InContext:
    """Makes a context current for a moment, on any thread, and leaves the thread as it was."""

    def __init__(self, context: Any, ordinal: int) -> None:
        self._context = context
        self.ordinal = ordinal
        self._process = os.getpid()

    def __enter__(self) -> None:
        if os.getpid() != self._process:
            raise DriverError(_FORKED)
        call("cuCtxPushCurrent", self._context)

    def __exit__(self, *_: object) -> None:
        call("cuCtxPopCurrent")


@functools.cache
def launcher() -> Callable[..., int]:
    """cuLaunchKernelEx, which takes ctypes pointers. cuda-python spends microseconds on converting its arguments."""
    return ctypes.CDLL("libcuda.so.1").cuLaunchKernelEx


def _is_capturing(stream: int) -> bool:
    return any(bindings().cuStreamIsCapturing(stream))


def order(earlier: int, later: int) -> None:
    """What is queued on `later` from now on waits for what is on `earlier` now. A graph cannot wait for the outside."""
    if earlier == later or {earlier, later} <= set(DEFAULT_STREAMS) or _is_capturing(later) or _is_capturing(earlier):
        return
    event = call("cuEventCreate", bindings().CUevent_flags.CU_EVENT_DISABLE_TIMING)
    try:
        call("cuEventRecord", event, earlier)
        call("cuStreamWaitEvent", later, event, 0)
    finally:
        call("cuEventDestroy", event)


def device_of(address: int) -> int | None:
    """Returns the GPU that an address is on; None if every GPU can reach it, or the driver does not know it."""
    attribute = bindings().CUpointer_attribute
    wanted = [attribute.CU_POINTER_ATTRIBUTE_MEMORY_TYPE, attribute.CU_POINTER_ATTRIBUTE_IS_MANAGED]
    kind, is_managed, ordinal = call(
        "cuPointerGetAttributes", 3, [*wanted, attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL], address
    )
    return int(ordinal) if kind == bindings().CUmemorytype.CU_MEMORYTYPE_DEVICE and not is_managed else None
