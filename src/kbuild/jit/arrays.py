"""Gets the address of a framework's device array, and the stream that the array's work is queued on."""

from __future__ import annotations

import functools
import re
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from kbuild.jit import driver

_DLPACK_HOST = 1
_DLPACK_CUDA = 2
_HOST = -1  # the device number of an array in host memory
_ELEMENT_TYPE = re.compile(r"(?:u?int|b?float|complex)\d\w*|bool")
_TYPESTR_KINDS = {"i": "int", "u": "uint", "f": "float", "c": "complex"}


def _dtype_name(array: Any) -> str | None:
    """Returns NumPy's name for the array's `dtype`, or None if the array has no numeric one."""
    name = str(getattr(array, "dtype", "")).rpartition(".")[2]
    return name if _ELEMENT_TYPE.fullmatch(name) else None


class InlineCode(NamedTuple):
    """Holds a framework's accessors as Python source, for `fast_launch`. `{0}` stands for the array."""

    is_usable: str  # tests that the array is contiguous and on `device`
    address: str
    stream: str
    current_stream: Callable[[int], Any]  # the function that the `stream` expression calls


class Framework(NamedTuple):
    """Describes how to pass one framework's arrays to a kernel."""

    # Takes an array, and the launch's device and stream. Returns the array's address, or raises TypeError.
    address: Callable[[Any, int, int], int]
    # Takes an array and a device. Returns the stream of the array's work, or None if there is nothing to wait for.
    stream: Callable[[Any, int], int | None] = lambda _array, _device: None
    has_one_stream: bool = True  # whether all its arrays share a stream
    # Whether a launch on an explicit stream waits for the array's stream. If not, the caller orders the work.
    exports_its_stream: bool = True
    inline: InlineCode | None = None
    # Takes an array. Returns NumPy's name for its element type, or None if the array does not say.
    element_type: Callable[[Any], str | None] = _dtype_name


def _check_device(array_device: int | None, device: int) -> None:
    """Raises TypeError if the array is not on the kernel's device. An `array_device` of None always passes."""
    if array_device is not None and array_device != device:
        if array_device < 0:
            raise TypeError("it is on the host; move it to the GPU")
        raise TypeError(f"it is on GPU {array_device}, and the kernel was loaded on GPU {device}; see load(device=...)")


def check_layout(shape: Sequence[int], strides: Sequence[int] | None, element_stride: int) -> None:
    """Raises TypeError unless the array is contiguous and row-major, because a kernel gets only its address."""
    if strides is None or 0 in shape:
        return
    axes = [(stride, extent) for stride, extent in zip(strides, shape, strict=True) if extent > 1]
    expected_stride = element_stride
    for stride, extent in sorted(axes):
        if stride != expected_stride:
            raise TypeError("it is a view that is not contiguous; pass a contiguous copy, or else its address")
        expected_stride *= extent
    if axes != sorted(axes, reverse=True):
        raise TypeError("it is a transposed view; pass a contiguous copy, or else its address")


def _torch_address(tensor: Any, device: int, _stream: int) -> int:
    if tensor.get_device() != device:
        _check_device(tensor.get_device(), device)
    if not tensor.is_contiguous():
        check_layout(tensor.shape, tensor.stride(), 1)
    address: int = tensor.data_ptr()
    return address


@functools.cache
def _torch_framework(torch: Any) -> Framework:
    def public_current_stream(device: int) -> Any:
        return torch.cuda.current_stream(device).cuda_stream

    # The public API makes a Stream object, which takes as long as the launch.
    current_stream = getattr(torch._C, "_cuda_getCurrentRawStream", public_current_stream)
    inline = InlineCode(
        is_usable="{0}.get_device() == device and {0}.is_contiguous()",
        address="{0}.data_ptr()",
        stream="current_stream(device)",
        current_stream=current_stream,
    )
    return Framework(_torch_address, lambda _, device: current_stream(device), exports_its_stream=False, inline=inline)


def _cupy_address(array: Any, device: int, _stream: int) -> int:
    data = array.data
    if data.device_id != device and data.ptr:
        _check_device(data.device_id, device)
    if not array.flags.c_contiguous:
        check_layout(array.shape, array.strides, array.itemsize)
    address: int = data.ptr
    return address


@functools.cache
def _cupy_framework(cupy: Any) -> Framework:
    current_stream = cupy.cuda.get_current_stream
    # The private attribute is faster, because `flags` makes an object on each access.
    contiguous = "_c_contiguous" if hasattr(cupy.ndarray, "_c_contiguous") else "flags.c_contiguous"
    inline = InlineCode(
        is_usable="({0}_data := {0}.data).device_id == device and {0}." + contiguous,
        address="{0}_data.ptr",
        stream="current_stream(device).ptr",
        current_stream=current_stream,
    )
    return Framework(_cupy_address, lambda _, device: current_stream(device).ptr, inline=inline)


def _interface_address(array: Any, device: int, _stream: int) -> int:
    interface = array.__cuda_array_interface__
    if address := int(interface["data"][0] or 0):
        _check_device(driver.device_of(address), device)
    if interface.get("strides"):
        check_layout(interface["shape"], interface["strides"], int(interface["typestr"][2:]))
    return address


def _interface_element_type(array: Any) -> str | None:
    """Returns the element type. The array's `dtype` is preferred, because the interface cannot express bfloat16."""
    if name := _dtype_name(array):
        return name
    typestr = array.__cuda_array_interface__["typestr"]
    kind = typestr[1]
    if kind == "b":
        return "bool"
    if kind not in _TYPESTR_KINDS:
        return None
    return f"{_TYPESTR_KINDS[kind]}{8 * int(typestr[2:])}"


def _dlpack_element_type(array: Any) -> str | None:
    from cuda.core.utils import StridedMemoryView

    try:
        return _dtype_name(array) or _dtype_name(StridedMemoryView.from_dlpack(array, -1))
    except NotImplementedError:
        # cuda.core cannot name bfloat16 unless ml_dtypes is installed.
        return "bfloat16"


def _dlpack_address(array: Any, device: int, stream: int) -> int:
    if array.__dlpack_device__()[0] == _DLPACK_HOST:
        _check_device(_HOST, device)
    try:
        from cuda.core.utils import StridedMemoryView
    except ImportError:
        raise TypeError("an array that has only DLPack needs `pip install cuda-core`") from None
    # The array's framework makes this stream wait for the array. DLPack numbers the default stream 1.
    view = StridedMemoryView.from_dlpack(array, stream or 1)
    _check_device(view.device_id if view.is_device_accessible else _HOST, device)
    check_layout(view.shape, view.strides, 1)
    return int(view.ptr)


def _buffer_address(buffer: Any, device: int, _stream: int) -> int:
    if not buffer.is_host_accessible:
        _check_device(buffer.device_id, device)
    return int(buffer.handle)


@functools.cache
def _tvm_ffi_framework(tvm_ffi: Any) -> Framework:
    """Describes tvm-ffi's tensors. They cannot go through DLPack, because their `__dlpack__` makes no stream wait."""
    return Framework(_tvm_ffi_address, lambda tensor, _: tvm_ffi.get_raw_stream(tensor.device) or None)


def _tvm_ffi_address(tensor: Any, device: int, _stream: int) -> int:
    device_type, index = tensor.__dlpack_device__()
    if device_type == _DLPACK_HOST:
        _check_device(_HOST, device)
    elif device_type == _DLPACK_CUDA:
        _check_device(index, device)
    check_layout(tensor.shape, tensor.strides, 1)
    return int(tensor.data_ptr())


def _data_ptr_address(value: Any, device: int, _stream: int) -> int:
    """Returns the address of an object that has `data_ptr` but no array protocol. The driver tells its device."""
    if address := int(value.data_ptr()):
        array_device = driver.device_of(address) if getattr(value, "is_cuda", True) else _HOST
        _check_device(array_device, device)
    if callable(getattr(value, "stride", None)) and hasattr(value, "shape"):
        check_layout(value.shape, value.stride(), 1)
    return address


_CUDA_ARRAY_INTERFACE = Framework(
    _interface_address,
    lambda array, _: array.__cuda_array_interface__.get("stream"),
    has_one_stream=False,
    element_type=_interface_element_type,
)


def framework_of(value: Any) -> Framework | None:
    """Returns the framework that a device array belongs to, or None if the value is not a device array.

    No framework is imported here: if the value belongs to one, the caller has imported it already.
    """
    if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
        return _torch_framework(torch)
    if (cupy := sys.modules.get("cupy")) and isinstance(value, cupy.ndarray):
        return _cupy_framework(cupy)
    if (tvm_ffi := sys.modules.get("tvm_ffi")) and isinstance(value, tvm_ffi.Tensor):
        return _tvm_ffi_framework(tvm_ffi)
    if hasattr(value, "__cuda_array_interface__"):
        return _CUDA_ARRAY_INTERFACE
    if hasattr(value, "is_device_accessible") and hasattr(value, "handle"):  # a Buffer of cuda.core
        return Framework(_buffer_address)
    if hasattr(value, "__dlpack__") and not hasattr(value, "__array_interface__"):
        return Framework(_dlpack_address, element_type=_dlpack_element_type)
    if hasattr(value, "data_ptr"):
        return Framework(_data_ptr_address)
    return None


def ambient_stream(device: int) -> int:
    """Picks the stream for a launch whose arguments name none, such as a launch with raw addresses.

    It is PyTorch's current stream, else CuPy's, else the default stream.
    """
    stream = None
    torch = sys.modules.get("torch")
    if torch and torch.cuda.is_initialized():
        stream = _torch_framework(torch).stream(None, device)
    cupy = sys.modules.get("cupy")
    if cupy and not stream:
        stream = _cupy_framework(cupy).stream(None, device)
    return stream or 0


def stream_handle(stream: Any) -> int:
    """Returns the driver's handle for a stream object of any framework, or for a plain integer."""
    if hasattr(stream, "__cuda_stream__"):
        return int(stream.__cuda_stream__()[1])
    # PyTorch calls the handle `cuda_stream`, and CuPy calls it `ptr`.
    return int(getattr(stream, "cuda_stream", getattr(stream, "ptr", stream)) or 0)
