"""Asks the NVIDIA driver what there is, without cuda-python."""

from __future__ import annotations

import ctypes
from typing import NamedTuple

from kbuild.cuda.releases import Release

_MAJOR, _MINOR = 75, 76  # CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_*


class Gpu(NamedTuple):
    name: str
    capability: int


class Driver(NamedTuple):
    release: Release  # the newest CUDA that it fully supports
    gpus: list[Gpu]


def probe() -> Driver | None:
    try:
        library = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None

    def asked(function: str, *arguments: int) -> int:
        answer = ctypes.c_int()
        getattr(library, function)(ctypes.byref(answer), *arguments)
        return answer.value

    version, gpus = asked("cuDriverGetVersion"), []
    for ordinal in range(asked("cuDeviceGetCount") if library.cuInit(0) == 0 else 0):
        device, name = asked("cuDeviceGet", ordinal), ctypes.create_string_buffer(256)
        library.cuDeviceGetName(name, len(name), device)
        capability = asked("cuDeviceGetAttribute", _MAJOR, device) * 10 + asked("cuDeviceGetAttribute", _MINOR, device)
        gpus.append(Gpu(name.value.decode(errors="replace"), capability))
    return Driver(Release(version // 1000, version % 1000 // 10), gpus) if version else None
