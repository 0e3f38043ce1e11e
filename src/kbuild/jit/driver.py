"""Calls the NVIDIA driver through cuda-python."""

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
# The statuses that a launch returns on a thread that has another context or none, or in a forked child.
OUT_OF_CONTEXT = (3, 201, 400, 709)
_FORK_HINT = (
    "CUDA cannot be used in a process forked from one that used it; "
    "start workers with 'spawn', or call only kbuild.binary(..., target=...) before forking"
)
_HINTS = {
    "CUDA_ERROR_NO_DEVICE": "there is no GPU; kbuild.binary(..., target=...) gets the cubins without one",
    "CUDA_ERROR_NOT_INITIALIZED": _FORK_HINT,
    "CUDA_ERROR_COOPERATIVE_LAUNCH_TOO_LARGE": "a cooperative grid must fit on the GPU all at once",
    "CUDA_ERROR_INVALID_CLUSTER_SIZE": "the cluster must divide the grid, and be one that the kernel and the GPU allow",
    **dict.fromkeys(
        ("CUDA_ERROR_INVALID_IMAGE", "CUDA_ERROR_UNSUPPORTED_PTX_VERSION"), "the driver may be too old for this cubin"
    ),
}


def bindings() -> Any:
    """Imports and returns cuda-python's driver module, which is an optional dependency."""
    try:
        from cuda.bindings import driver
    except ImportError:
        raise DriverError("loading kernels needs cuda-python; run `pip install cuda-python`") from None
    return driver


def status_error(action: str, status: int) -> DriverError:
    """Makes the error for a driver status, with a hint if there is one."""
    status_name = bindings().CUresult(status).name
    if status_name in _HINTS:
        return DriverError(f"{action}: {status_name}: {_HINTS[status_name]}")
    return DriverError(f"{action}: {status_name}")


def call(name: str, *values: Any) -> Any:
    """Calls a driver function and returns its first result, if it has one. Raises DriverError if the call fails."""
    try:
        status, *results = getattr(bindings(), name)(*values)
    except (RuntimeError, OSError):
        raise DriverError(
            f"no NVIDIA driver with {name} was found; kbuild.binary(..., target=...) gets the cubins without one"
        ) from None
    if status:
        raise status_error(name, status)
    return results[0] if results else None


class Device(NamedTuple):
    """Describes a GPU, with the context to load kernels in and the CUDA release that its driver supports."""

    context: Any
    capability: int
    driver: Release
    ordinal: int = 0


def device(ordinal: int | None) -> Device:
    """Returns the GPU with that ordinal. For None, returns the GPU of this thread's context, or else the first."""
    call("cuInit", 0)
    context = call("cuCtxGetCurrent") if ordinal is None else 0
    has_context = bool(int(context))
    handle = call("cuCtxGetDevice") if has_context else call("cuDeviceGet", ordinal or 0)
    attribute = bindings().CUdevice_attribute
    version = call("cuDriverGetVersion")
    major = call("cuDeviceGetAttribute", attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, handle)
    minor = call("cuDeviceGetAttribute", attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, handle)
    if not has_context:
        context = call("cuDevicePrimaryCtxRetain", handle)
    return Device(context, major * 10 + minor, Release(version // 1000, version % 1000 // 10), int(handle))


class InContext:
    """Makes a CUDA context current inside a `with` block, on any thread, and restores the thread's context after it."""

    def __init__(self, context: Any, ordinal: int) -> None:
        self._context = context
        self.ordinal = ordinal
        self._pid = os.getpid()

    def __enter__(self) -> None:
        if os.getpid() != self._pid:
            raise DriverError(_FORK_HINT)
        call("cuCtxPushCurrent", self._context)

    def __exit__(self, *_: object) -> None:
        call("cuCtxPopCurrent")


@functools.cache
def launch_function() -> Callable[..., int]:
    """Returns cuLaunchKernelEx as a ctypes function, because cuda-python spends microseconds converting arguments."""
    return ctypes.CDLL("libcuda.so.1").cuLaunchKernelEx


def _is_capturing(stream: int) -> bool:
    """Tells whether the stream is capturing a graph. A query that fails counts as a yes."""
    return any(bindings().cuStreamIsCapturing(stream))


def order_streams(earlier: int, later: int) -> None:
    """Makes all future work on `later` wait for the work that is already queued on `earlier`."""
    is_same_stream = earlier == later or {earlier, later} <= set(DEFAULT_STREAMS)
    # A graph that is being captured cannot wait for work outside it.
    if is_same_stream or _is_capturing(later) or _is_capturing(earlier):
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
    queries = [
        attribute.CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
        attribute.CU_POINTER_ATTRIBUTE_IS_MANAGED,
        attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
    ]
    memory_type, is_managed, ordinal = call("cuPointerGetAttributes", len(queries), queries, address)
    if memory_type == bindings().CUmemorytype.CU_MEMORYTYPE_DEVICE and not is_managed:
        return int(ordinal)
    return None
