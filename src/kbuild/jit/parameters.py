"""Converts Python values other than device arrays to the bytes of a kernel's parameters."""

from __future__ import annotations

import ctypes
import enum
import math
import numbers
import re
import struct
from typing import Any, NamedTuple

from kbuild.cuda import signatures

# `struct`'s format codes, by size in bytes.
_FLOAT_CODES = {2: "e", 4: "f", 8: "d"}
_INTEGER_CODES = {1: "b", 2: "h", 4: "i", 8: "q"}
_INTEGER_TYPE = re.compile(r"(?:(?:un)?signed |long )*(?:bool|char|short|int|long|__int128)")
_POINTER = re.compile(r"(.*?)(?: const| volatile)*[*&](?: ?(?:const|restrict))*")
_HALF_TYPES = ("__half", "c10::Half", "cutlass::half_t")
_BFLOAT_TYPES = ("__nv_bfloat16", "c10::BFloat16", "cutlass::bfloat16_t")
# Maps a plain C++ type to the array element types that a pointer to it accepts. `char*`, like `void*`, accepts any.
_ELEMENT_TYPES = {
    "bool": ("bool",),
    "signed char": ("int8",),
    "unsigned char": ("uint8", "bool"),
    "short": ("int16",),
    "unsigned short": ("uint16",),
    "int": ("int32",),
    "unsigned int": ("uint32",),
    **dict.fromkeys(("long", "long long"), ("int64",)),
    **dict.fromkeys(("unsigned long", "unsigned long long"), ("uint64",)),
    **dict.fromkeys(_HALF_TYPES, ("float16",)),
    **dict.fromkeys(_BFLOAT_TYPES, ("bfloat16",)),
    "float": ("float32",),
    "double": ("float64",),
    "__nv_fp8_e4m3": ("float8_e4m3fn",),
    "__nv_fp8_e5m2": ("float8_e5m2",),
}
_CTYPES = (ctypes.Structure, ctypes.Union, ctypes.Array, ctypes._SimpleCData)


class ParameterKind(enum.Enum):
    """Classifies a parameter's type. The values appear in error messages."""

    INTEGER = "an integer"
    POINTER = "a pointer"
    FLOAT = "a floating-point number"
    BFLOAT = "a bfloat16"
    STRUCT = "a struct"
    UNKNOWN = "of a type that was not recorded"


def _classify(ptx: str | None, cpp: str | None, size: int) -> ParameterKind:
    """Classifies a parameter by its PTX type and its C++ type, either of which may be unknown."""
    ptx = ptx or ""
    cpp = cpp or ""
    if cpp in (*_HALF_TYPES, "float", "double") or ptx.startswith("f"):
        return ParameterKind.FLOAT
    if cpp in _BFLOAT_TYPES:
        return ParameterKind.BFLOAT
    if _POINTER.fullmatch(cpp):
        return ParameterKind.POINTER
    if _INTEGER_TYPE.fullmatch(cpp) or ptx.startswith(("s", "u")):
        return ParameterKind.INTEGER
    # PTX declares a half, a bfloat16 and a 128-bit integer as bytes, as it does a struct.
    may_be_a_number = not cpp and size in (2, 16)
    if ptx == signatures.AGGREGATE and not may_be_a_number:
        return ParameterKind.STRUCT
    return ParameterKind.UNKNOWN


def _pack_bfloat16(value: float) -> bytes:
    """Packs the nearest bfloat16, with ties rounded to even."""
    if math.isfinite(value) and value:
        step = 2.0 ** (max(math.frexp(value)[1], -125) - 8)
        value = math.copysign(round(value / step) * step, value)
    return struct.pack("=f", value)[2:]


def _as_number(value: Any) -> int | float | None:
    """Returns a Python, ctypes or NumPy scalar as a Python number, and None for any other value."""
    if isinstance(value, ctypes._SimpleCData):
        value = value.value
    elif hasattr(value, "dtype") and not value.ndim and value.dtype.names is None:
        value = value.item()
    return value if isinstance(value, int | float) else None


class Parameter(NamedTuple):
    """Describes a kernel's parameter: its kind, its size in bytes, and its C++ type if that is known."""

    kind: ParameterKind
    size: int
    cpp: str | None = None

    @classmethod
    def from_types(cls, size: int, ptx: str | None = None, cpp: str | None = None) -> Parameter:
        """Describes a parameter by its type in PTX and in C++, as far as these are known."""
        return cls(_classify(ptx, cpp, size), size, cpp)

    @property
    def takes_an_address(self) -> bool:
        return self.size == 8 and self.kind is not ParameterKind.FLOAT and not _INTEGER_TYPE.fullmatch(self.cpp or "")

    @property
    def element_types(self) -> tuple[str, ...]:
        """Returns the element types that an array argument may have. It is empty unless this points to a plain type."""
        pointer = _POINTER.fullmatch(self.cpp or "")
        return _ELEMENT_TYPES.get(pointer[1], ()) if pointer else ()

    @property
    def _is_signed(self) -> bool | None:
        """Tells whether the type is signed, or returns None if that is not known.

        PTX does not record the sign, and the C++ name does not show it for `char` or an enum.
        """
        if self.kind is ParameterKind.POINTER:
            return False
        if self.cpp is None or self.cpp == "char" or not _INTEGER_TYPE.fullmatch(self.cpp):
            return None
        return not self.cpp.startswith(("unsigned", "bool"))

    def struct_code(self, value_type: type) -> str | None:
        """Returns the `struct` format code for values of this type, or None if they have to go through `packed`.

        With that code, `struct` either gives the same bytes as `packed` or raises.
        """
        if self.cpp == "bool":
            return "?" if value_type is bool else None
        if self.kind is ParameterKind.FLOAT and issubclass(value_type, numbers.Real):
            return _FLOAT_CODES.get(self.size)
        if self.kind in (ParameterKind.INTEGER, ParameterKind.POINTER) and issubclass(value_type, numbers.Integral):
            code = _INTEGER_CODES.get(self.size)
            return code.upper() if code and self._is_signed is False else code
        return None

    def _pack_integer(self, number: int) -> bytes:
        if self.cpp == "bool" and number not in (0, 1):
            raise TypeError(f"{number!r} is not a bool")
        is_signed = self._is_signed
        bits = 8 * self.size
        if is_signed is None and (1 << (bits - 1)) <= number < (1 << bits):
            raise TypeError(f"{number!r} fits only if the parameter has no sign, which is not known; pass its bytes")
        return number.to_bytes(self.size, "little", signed=is_signed is not False)

    def _pack_number(self, number: int | float) -> bytes:
        if self.kind is ParameterKind.UNKNOWN:
            raise TypeError(f"the parameter's type is not known; pass {number!r} as a NumPy or ctypes number")
        if self.kind is ParameterKind.BFLOAT:
            return _pack_bfloat16(number)
        if self.kind is ParameterKind.FLOAT and self.size in _FLOAT_CODES:
            return struct.pack(f"={_FLOAT_CODES[self.size]}", number)
        is_integral = isinstance(number, int) or (self.kind is ParameterKind.INTEGER and number.is_integer())
        if self.kind is ParameterKind.STRUCT or not is_integral:
            raise TypeError(f"{number!r} cannot be converted to {self.kind.value}")
        return self._pack_integer(int(number))

    def packed(self, value: Any) -> bytes:
        """Returns the value as the parameter's bytes, or raises TypeError.

        A NumPy or ctypes value is converted if the parameter is a number. Otherwise its bytes are copied.
        """
        is_typed = isinstance(value, _CTYPES) or (hasattr(value, "dtype") and hasattr(value, "tobytes"))
        number = _as_number(value)
        must_copy_bytes = is_typed and self.kind in (ParameterKind.STRUCT, ParameterKind.UNKNOWN)
        if number is not None and not must_copy_bytes:
            try:
                return self._pack_number(number)
            except (OverflowError, struct.error):
                type_name = self.cpp or f"{self.size} bytes"
                raise TypeError(f"{number!r} does not fit in {type_name}") from None
        if value is None and self.takes_an_address:
            return bytes(8)
        if isinstance(value, (bytes, *_CTYPES)):
            data = bytes(value)
        elif not is_typed:
            raise TypeError(f"a {type(value).__name__} cannot be converted to {self.kind.value}")
        elif value.ndim and value.dtype.names is None:
            raise TypeError("it is an array on the host; copy it to the GPU")
        else:
            data = value.tobytes()
        if len(data) != self.size:
            raise TypeError(f"it has {len(data)} bytes, and the parameter has {self.size}")
        return data
