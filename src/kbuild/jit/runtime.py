"""Loads cubins and launches their kernels, through cuda-python."""

from __future__ import annotations

import ctypes
import itertools
import os
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

from kbuild.cuda.releases import Release
from kbuild.errors import DriverError, SelectionError, did_you_mean
from kbuild.jit import arguments
from kbuild.jit.lookup import Binary

Dimensions = int | Sequence[int]

_SHARED_WITHOUT_OPT_IN = 48 << 10
_FORKED = (
    "CUDA cannot be used in a process forked from one that used it; "
    "start workers with 'spawn', or call only kbuild.binary(..., target=...) before forking"
)
_HINTS = {
    "CUDA_ERROR_NO_DEVICE": "there is no GPU; kbuild.binary(..., target=...) gets the cubins without one",
    "CUDA_ERROR_NOT_INITIALIZED": _FORKED,
    **dict.fromkeys(
        ("CUDA_ERROR_INVALID_IMAGE", "CUDA_ERROR_UNSUPPORTED_PTX_VERSION"), "the driver may be too old for this cubin"
    ),
}


def _driver() -> Any:
    try:
        from cuda.bindings import driver
    except ImportError:
        raise DriverError("loading kernels needs cuda-python; run `pip install cuda-python`") from None
    return driver


def _call(name: str, *values: Any) -> Any:
    try:
        status, *results = getattr(_driver(), name)(*values)
    except (RuntimeError, OSError):
        raise DriverError(
            f"no NVIDIA driver with {name} was found; kbuild.binary(..., target=...) gets the cubins without one"
        ) from None
    if status:
        raise DriverError(f"{name}: {status.name}" + (f": {_HINTS[status.name]}" if status.name in _HINTS else ""))
    return results[0] if results else None


class Device(NamedTuple):
    context: Any
    capability: int
    driver: Release


def device(ordinal: int | None) -> Device:
    """The GPU of this thread's context, or else the first."""
    _call("cuInit", 0)
    context = _call("cuCtxGetCurrent") if ordinal is None else 0
    handle = _call("cuCtxGetDevice") if int(context) else _call("cuDeviceGet", ordinal or 0)
    attribute, version = _driver().CUdevice_attribute, _call("cuDriverGetVersion")
    major = _call("cuDeviceGetAttribute", attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, handle)
    minor = _call("cuDeviceGetAttribute", attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, handle)
    context = context if int(context) else _call("cuDevicePrimaryCtxRetain", handle)
    return Device(context, major * 10 + minor, Release(version // 1000, version % 1000 // 10))


class _InContext:
    """Makes a context current for a moment, on any thread, and leaves the thread as it was."""

    def __init__(self, context: Any) -> None:
        self._context = context
        self._process = os.getpid()

    def __enter__(self) -> None:
        if os.getpid() != self._process:
            raise DriverError(_FORKED)
        _call("cuCtxPushCurrent", self._context)

    def __exit__(self, *_: object) -> None:
        _call("cuCtxPopCurrent")


def _three(dimensions: Dimensions) -> tuple[int, ...]:
    listed = tuple(dimensions) if isinstance(dimensions, Sequence) else (dimensions,)
    if not 1 <= len(listed) <= 3:
        raise TypeError(f"a grid or a block has one to three dimensions, not {dimensions!r}")
    return (*map(int, listed), 1, 1)[:3]


class Kernel:
    """Get one from a `Module`."""

    def __init__(self, name: str, function: Any, context: _InContext) -> None:
        self.name = name
        self._function = function
        self._context = context
        self._shared_allowed = _SHARED_WITHOUT_OPT_IN
        self._guard = threading.Lock()
        answers = (_driver().cuFuncGetParamInfo(function, index) for index in itertools.count())
        self._sizes: list[int] = [size for _, _, size in itertools.takewhile(lambda answer: not answer[0], answers)]

    def __call__(self, grid: Dimensions, block: Dimensions, *args: Any, shared: int = 0, stream: Any = None) -> None:
        """Launch, and return without waiting. `shared` is the bytes of dynamic shared memory."""
        if len(args) != len(self._sizes):
            raise TypeError(f"{self.name} takes {len(self._sizes)} arguments, not {len(args)}")
        buffers = []
        for position, (value, size) in enumerate(zip(args, self._sizes, strict=True), 1):
            try:
                buffers.append(ctypes.create_string_buffer(arguments.packed(value, size), size))
            except TypeError as error:
                raise TypeError(f"argument {position} of {self.name}: {error}") from None
        pointers = (ctypes.c_void_p * len(buffers))(*map(ctypes.addressof, buffers))
        with self._context:
            with self._guard:
                if shared > self._shared_allowed:
                    limit = _driver().CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
                    _call("cuFuncSetAttribute", self._function, limit, shared)
                    self._shared_allowed = shared
            launch = (*_three(grid), *_three(block), shared, arguments.stream_handle(stream))
            _call("cuLaunchKernel", self._function, *launch, ctypes.addressof(pointers), 0)


class Module:
    """An entry's kernels, loaded on one GPU for the life of the process."""

    def __init__(self, binary: Binary, on: Device) -> None:
        self.binary = binary
        self._context = _InContext(on.context)
        self._functions = {}
        self._kernels: dict[str, Kernel] = {}
        with self._context:
            for cubin in binary.cubins:
                module = _call("cuModuleLoadData", cubin)
                count = _call("cuModuleGetFunctionCount", module)
                if count:
                    for function in _call("cuModuleEnumerateFunctions", count, module):
                        self._functions[_call("cuFuncGetName", function).decode()] = module

    @property
    def names(self) -> list[str]:
        return sorted(self._functions)

    def __getitem__(self, name: str) -> Kernel:
        """By its symbol or, if that is unambiguous, by its name in the source."""
        if name not in self._kernels:
            symbols = (
                [name]
                if name in self._functions
                else [s for s in self.names if s[:2] == "_Z" and f"{len(name)}{name}" in s]
            )
            if len(symbols) != 1:
                hint = did_you_mean(name, self.names) or f"; it has {', '.join(symbols or self.names)}"
                raise SelectionError(f"{self.binary.name} has {len(symbols) or 'no'} kernels named {name}{hint}")
            with self._context:
                function = _call("cuModuleGetFunction", self._functions[symbols[0]], symbols[0].encode())
                self._kernels.setdefault(name, Kernel(name, function, self._context))
        return self._kernels[name]
