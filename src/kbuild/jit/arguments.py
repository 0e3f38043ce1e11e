"""Python values as the bytes of kernel parameters."""

from __future__ import annotations

import ctypes
import struct
from typing import Any

_FLOATS = {2: "e", 4: "f", 8: "d"}


def _address(value: Any) -> int | None:
    if hasattr(value, "data_ptr"):
        if not getattr(value, "is_cuda", True):
            raise TypeError("it is a tensor on the host; move it to the GPU")
        return int(value.data_ptr())
    if interface := getattr(value, "__cuda_array_interface__", None):
        return int(interface["data"][0])
    if hasattr(value, "is_device_accessible"):  # a Buffer of cuda.core
        return int(value.handle)
    return None


def packed(value: Any, size: int) -> bytes:
    """Raises TypeError. A plain int or float takes the parameter's size; the cubin does not record its type."""
    if value is None:
        data = bytes(8)
    elif (address := _address(value)) is not None:
        data = address.to_bytes(8, "little")
    elif hasattr(value, "dtype") and hasattr(value, "tobytes"):
        if value.ndim and value.dtype.names is None:
            raise TypeError("it is an array on the host; copy it to the GPU")
        data = value.tobytes()
    elif isinstance(value, int):
        if not -(1 << 8 * size - 1) <= value < 1 << 8 * size:
            raise TypeError(f"{value} does not fit in {size} bytes")
        data = value.to_bytes(size, "little", signed=value < 0)
    elif isinstance(value, float) and size in _FLOATS:
        data = struct.pack(_FLOATS[size], value)
    elif isinstance(value, bytes | ctypes.Structure | ctypes.Array | ctypes._SimpleCData):
        data = bytes(value)
    else:
        raise TypeError(f"a {type(value).__name__} cannot be passed to a kernel")
    if len(data) != size:
        raise TypeError(f"it has {len(data)} bytes, and the parameter has {size}")
    return data


def stream_handle(stream: Any) -> int:
    if hasattr(stream, "__cuda_stream__"):
        return int(stream.__cuda_stream__()[1])
    return int(getattr(stream, "cuda_stream", getattr(stream, "ptr", stream)) or 0)
