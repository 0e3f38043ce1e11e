"""Asks the NVIDIA driver for its version and its GPUs, without cuda-python."""

from __future__ import annotations

import ctypes
from typing import NamedTuple

from kbuild.cuda.releases import Release

_CAPABILITY_MAJOR = 75  # CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR
_CAPABILITY_MINOR = 76  # CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR


class Gpu(NamedTuple):
    """Describes one GPU. `capability` is its compute capability, such as 90 for 9.0."""

    name: str
    capability: int


class Driver(NamedTuple):
    """Describes the installed driver."""

    release: Release  # the newest CUDA that it fully supports
    gpus: list[Gpu]


def probe() -> Driver | None:
    """Returns the installed driver, or None if there is none."""
    try:
        library = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None

    def query_int(function: str, *arguments: int) -> int:
        answer = ctypes.c_int()
        getattr(library, function)(ctypes.byref(answer), *arguments)
        return answer.value

    version = query_int("cuDriverGetVersion")
    gpu_count = query_int("cuDeviceGetCount") if library.cuInit(0) == 0 else 0
    gpus = []
    for ordinal in range(gpu_count):
        device = query_int("cuDeviceGet", ordinal)
        name = ctypes.create_string_buffer(256)
        library.cuDeviceGetName(name, len(name), device)
        major = query_int("cuDeviceGetAttribute", _CAPABILITY_MAJOR, device)
        minor = query_int("cuDeviceGetAttribute", _CAPABILITY_MINOR, device)
        gpus.append(Gpu(name.value.decode(errors="replace"), major * 10 + minor))
    return Driver(Release(version // 1000, version % 1000 // 10), gpus) if version else None
