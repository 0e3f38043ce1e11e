"""Device arrays of each framework: their addresses, and the streams that their work is queued on."""

from __future__ import annotations

import functools
import re
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from kbuild.jit import driver

_DLPACK_HOST, _DLPACK_CUDA = 1, 2
_ELEMENT = re.compile(r"(?:u?int|b?float|complex)\d\w*|bool")
_TYPESTR_KINDS = {"i": "int", "u": "uint", "f": "float", "c": "complex"}


def _element_by_dtype(array: Any) -> str | None:
    name = str(getattr(array, "dtype", "")).rpartition(".")[2]
    return name if _ELEMENT.fullmatch(name) else None


class Inline(NamedTuple):
    """A framework's functions as expressions, for `fast_launch`. `{0}` is the array."""

    is_plain: str  # is it contiguous, and on `device`?
    address: str
    stream: str
    current: Callable[[int], Any]  # what `stream` calls


class Framework(NamedTuple):
    # Of an array, for a launch on that device and that stream. Raises TypeError.
    address: Callable[[Any, int, int], int]
    # Of an array and a device; None if there is nothing to wait for.
    stream: Callable[[Any, int], int | None] = lambda _array, _device: None
    has_one_stream: bool = True  # for all its arrays
    exports_its_stream: bool = True  # if not, a caller who names a stream orders the work too
    inline: Inline | None = None
    element: Callable[[Any], str | None] = _element_by_dtype  # as NumPy names it; None if the array does not say


def _check_device(found: int | None, device: int) -> None:
    if found is not None and found != device:
        if found < 0:
            raise TypeError("it is on the host; move it to the GPU")
        raise TypeError(f"it is on GPU {found}, and the kernel was loaded on GPU {device}; see load(device=...)")


def check_layout(shape: Sequence[int], strides: Sequence[int] | None, item: int) -> None:
    """A kernel gets only an address. `item` is the stride of one element."""
    if strides is None or 0 in shape:
        return
    axes = [(stride, extent) for stride, extent in zip(strides, shape, strict=True) if extent > 1]
    for stride, extent in sorted(axes):
        if stride != item:
            raise TypeError("it is a view that is not contiguous; pass a contiguous copy, or else its address")
        item *= extent
    if axes != sorted(axes, reverse=True):
        raise TypeError("it is a transposed view; pass a contiguous copy, or else its address")


def _of_tensor(tensor: Any, device: int, _stream: int) -> int:
    if tensor.get_device() != device:
        _check_device(tensor.get_device(), device)
    if not tensor.is_contiguous():
        check_layout(tensor.shape, tensor.stride(), 1)
    address: int = tensor.data_ptr()
    return address


@functools.cache
def _torch(torch: Any) -> Framework:
    # The public way makes a Stream object, which takes as long as the launch.
    raw = getattr(torch._C, "_cuda_getCurrentRawStream", lambda device: torch.cuda.current_stream(device).cuda_stream)
    inline = Inline("{0}.get_device() == device and {0}.is_contiguous()", "{0}.data_ptr()", "current(device)", raw)
    return Framework(_of_tensor, lambda _, device: raw(device), exports_its_stream=False, inline=inline)


def _of_cupy(array: Any, device: int, _stream: int) -> int:
    data = array.data
    if data.device_id != device and data.ptr:
        _check_device(data.device_id, device)
    if not array.flags.c_contiguous:
        check_layout(array.shape, array.strides, array.itemsize)
    address: int = data.ptr
    return address


@functools.cache
def _cupy(cupy: Any) -> Framework:
    current = cupy.cuda.get_current_stream
    # `flags` makes an object each time.
    contiguous = "_c_contiguous" if hasattr(cupy.ndarray, "_c_contiguous") else "flags.c_contiguous"
    is_plain = "({0}_data := {0}.data).device_id == device and {0}." + contiguous
    inline = Inline(is_plain, "{0}_data.ptr", "current(device).ptr", current)
    return Framework(_of_cupy, lambda _, device: current(device).ptr, inline=inline)


def _of_interface(array: Any, device: int, _stream: int) -> int:
    interface = array.__cuda_array_interface__
    if address := int(interface["data"][0] or 0):
        _check_device(driver.device_of(address), device)
    if interface.get("strides"):
        check_layout(interface["shape"], interface["strides"], int(interface["typestr"][2:]))
    return address


def _element_of_interface(array: Any) -> str | None:
    """Prefers the array's own `dtype`, since the interface has no word for bfloat16."""
    if named := _element_by_dtype(array):
        return named
    typestr = array.__cuda_array_interface__["typestr"]
    if typestr[1] == "b":
        return "bool"
    return f"{_TYPESTR_KINDS[typestr[1]]}{8 * int(typestr[2:])}" if typestr[1] in _TYPESTR_KINDS else None


def _element_of_dlpack(array: Any) -> str | None:
    from cuda.core.utils import StridedMemoryView

    try:
        return _element_by_dtype(array) or _element_by_dtype(StridedMemoryView.from_dlpack(array, -1))
    except NotImplementedError:
        # cuda.core has no name for it without ml_dtypes.
        return "bfloat16"


def _of_dlpack(array: Any, device: int, stream: int) -> int:
    if array.__dlpack_device__()[0] == _DLPACK_HOST:
        _check_device(-1, device)
    try:
        from cuda.core.utils import StridedMemoryView
    except ImportError:
        raise TypeError("an array that has only DLPack needs `pip install cuda-core`") from None
    # The array's owner makes this stream wait. To DLPack, the default stream is 1.
    view = StridedMemoryView.from_dlpack(array, stream or 1)
    _check_device(view.device_id if view.is_device_accessible else -1, device)
    check_layout(view.shape, view.strides, 1)
    return int(view.ptr)


def _of_buffer(buffer: Any, device: int, _stream: int) -> int:
    if not buffer.is_host_accessible:
        _check_device(buffer.device_id, device)
    return int(buffer.handle)


@functools.cache
def _tvm_ffi(tvm_ffi: Any) -> Framework:
    """Its `__dlpack__` makes no stream wait."""
    return Framework(_of_ffi_tensor, lambda tensor, _: tvm_ffi.get_raw_stream(tensor.device) or None)


def _of_ffi_tensor(tensor: Any, device: int, _stream: int) -> int:
    kind, index = tensor.__dlpack_device__()
    _check_device({_DLPACK_HOST: -1, _DLPACK_CUDA: index}.get(kind), device)
    check_layout(tensor.shape, tensor.strides, 1)
    return int(tensor.data_ptr())


def _of_pointer(value: Any, device: int, _stream: int) -> int:
    """Of something that speaks no protocol, the driver knows the device."""
    if address := int(value.data_ptr()):
        _check_device(driver.device_of(address) if getattr(value, "is_cuda", True) else -1, device)
    if callable(getattr(value, "stride", None)) and hasattr(value, "shape"):
        check_layout(value.shape, value.stride(), 1)
    return address


_INTERFACE = Framework(
    _of_interface,
    lambda array, _: array.__cuda_array_interface__.get("stream"),
    has_one_stream=False,
    element=_element_of_interface,
)


def framework_of(value: Any) -> Framework | None:
    """Tells whose device array the value is, if it is one.

    It imports no framework: the caller has, if the value is one's.
    """
    if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
        return _torch(torch)
    if (cupy := sys.modules.get("cupy")) and isinstance(value, cupy.ndarray):
        return _cupy(cupy)
    if (tvm_ffi := sys.modules.get("tvm_ffi")) and isinstance(value, tvm_ffi.Tensor):
        return _tvm_ffi(tvm_ffi)
    if hasattr(value, "__cuda_array_interface__"):
        return _INTERFACE
    if hasattr(value, "is_device_accessible") and hasattr(value, "handle"):  # a Buffer of cuda.core
        return Framework(_of_buffer)
    if hasattr(value, "__dlpack__") and not hasattr(value, "__array_interface__"):
        return Framework(_of_dlpack, element=_element_of_dlpack)
    return Framework(_of_pointer) if hasattr(value, "data_ptr") else None


def ambient_stream(device: int) -> int:
    """Picks the stream for a launch whose arguments name none, such as one that is given addresses."""
    torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
    found = _torch(torch).stream(None, device) if torch and torch.cuda.is_initialized() else None
    return found or (cupy and _cupy(cupy).stream(None, device)) or 0


def stream_handle(stream: Any) -> int:
    if hasattr(stream, "__cuda_stream__"):
        return int(stream.__cuda_stream__()[1])
    return int(getattr(stream, "cuda_stream", getattr(stream, "ptr", stream)) or 0)
