"""Python values other than arrays, as the bytes of a kernel's parameters."""

from __future__ import annotations

import ctypes
import enum
import math
import numbers
import re
import struct
from typing import Any, NamedTuple

from kbuild.cuda import signatures

_FLOATS = {2: "e", 4: "f", 8: "d"}
_INTEGERS = {1: "b", 2: "h", 4: "i", 8: "q"}
_INTEGER_TYPE = re.compile(r"(?:(?:un)?signed |long )*(?:bool|char|short|int|long|__int128)")
_POINTER = re.compile(r"(.*?)(?: const| volatile)*[*&](?: ?(?:const|restrict))*")
# For each plain type, the element types of the arrays that a pointer to it takes. `char*`, like `void*`, takes any.
_ELEMENTS = {
    "bool": ("bool",),
    "signed char": ("int8",),
    "unsigned char": ("uint8", "bool"),
    "short": ("int16",),
    "unsigned short": ("uint16",),
    "int": ("int32",),
    "unsigned int": ("uint32",),
    **dict.fromkeys(("long", "long long"), ("int64",)),
    **dict.fromkeys(("unsigned long", "unsigned long long"), ("uint64",)),
    **dict.fromkeys(("__half", "c10::Half", "cutlass::half_t"), ("float16",)),
    **dict.fromkeys(("__nv_bfloat16", "c10::BFloat16", "cutlass::bfloat16_t"), ("bfloat16",)),
    "float": ("float32",),
    "double": ("float64",),
    "__nv_fp8_e4m3": ("float8_e4m3fn",),
    "__nv_fp8_e5m2": ("float8_e5m2",),
}
_CTYPES = (ctypes.Structure, ctypes.Union, ctypes.Array, ctypes._SimpleCData)


class Kind(enum.Enum):
    INTEGER = "an integer"
    POINTER = "a pointer"
    FLOAT = "a floating-point number"
    BFLOAT = "a bfloat16"
    STRUCT = "a struct"
    UNKNOWN = "of a type that was not recorded"


def _kind(ptx: str | None, cpp: str | None, size: int) -> Kind:
    if cpp in ("__half", "c10::Half", "cutlass::half_t", "float", "double") or (ptx or "").startswith("f"):
        return Kind.FLOAT
    if cpp in ("__nv_bfloat16", "c10::BFloat16", "cutlass::bfloat16_t"):
        return Kind.BFLOAT
    if cpp and _POINTER.fullmatch(cpp):
        return Kind.POINTER
    if _INTEGER_TYPE.fullmatch(cpp or "") or (ptx or "").startswith(("s", "u")):
        return Kind.INTEGER
    # To PTX, a half, a bfloat16 and a 128-bit integer are bytes too.
    return Kind.STRUCT if ptx == signatures.AGGREGATE and (cpp or size not in (2, 16)) else Kind.UNKNOWN


def _bfloat16(value: float) -> bytes:
    """Rounded to the nearest, and a tie to even."""
    if math.isfinite(value) and value:
        step = 2.0 ** (max(math.frexp(value)[1], -125) - 8)
        value = math.copysign(round(value / step) * step, value)
    return struct.pack("=f", value)[2:]


def _number(value: Any) -> int | float | None:
    if isinstance(value, ctypes._SimpleCData):
        value = value.value
    elif hasattr(value, "dtype") and not value.ndim and value.dtype.names is None:
        value = value.item()
    return value if isinstance(value, int | float) else None


class Parameter(NamedTuple):
    kind: Kind
    size: int
    cpp: str | None = None

    @classmethod
    def of(cls, size: int, ptx: str | None = None, cpp: str | None = None) -> Parameter:
        """Describes a parameter by its type in PTX and in C++, as far as these are known."""
        return cls(_kind(ptx, cpp, size), size, cpp)

    @property
    def takes_an_address(self) -> bool:
        return self.size == 8 and self.kind is not Kind.FLOAT and not _INTEGER_TYPE.fullmatch(self.cpp or "")

    @property
    def elements(self) -> tuple[str, ...]:
        """The element types that an array for it may have; empty if it is no pointer to a plain type."""
        pointer = _POINTER.fullmatch(self.cpp or "")
        return _ELEMENTS.get(pointer[1], ()) if pointer else ()

    @property
    def _is_signed(self) -> bool | None:
        """None if that is not known: PTX does not say, and for `char` and an enum neither does the name."""
        if self.kind is Kind.POINTER:
            return False
        if self.cpp is None or self.cpp == "char" or not _INTEGER_TYPE.fullmatch(self.cpp):
            return None
        return not self.cpp.startswith(("unsigned", "bool"))

    def quick_code(self, kind: type) -> str | None:
        """Returns the code with which `struct` converts a value of that type as `packed` would, or else raises."""
        if self.cpp == "bool":
            return "?" if kind is bool else None
        if self.kind is Kind.FLOAT and issubclass(kind, numbers.Real):
            return _FLOATS.get(self.size)
        if self.kind in (Kind.INTEGER, Kind.POINTER) and issubclass(kind, numbers.Integral):
            code = _INTEGERS.get(self.size)
            return code.upper() if code and self._is_signed is False else code
        return None

    def _of_integer(self, number: int) -> bytes:
        if self.cpp == "bool" and number not in (0, 1):
            raise TypeError(f"{number!r} is not a bool")
        if self._is_signed is None and 1 << (8 * self.size - 1) <= number < 1 << (8 * self.size):
            raise TypeError(f"{number!r} fits only if the parameter has no sign, which is not known; pass its bytes")
        return number.to_bytes(self.size, "little", signed=self._is_signed is not False)

    def _of_number(self, number: int | float) -> bytes:
        if self.kind is Kind.UNKNOWN:
            raise TypeError(f"the parameter's type is not known; pass {number!r} as a NumPy or ctypes number")
        if self.kind is Kind.BFLOAT:
            return _bfloat16(number)
        if self.kind is Kind.FLOAT and self.size in _FLOATS:
            return struct.pack(f"={_FLOATS[self.size]}", number)
        is_whole = isinstance(number, int) or (self.kind is Kind.INTEGER and number.is_integer())
        if self.kind is Kind.STRUCT or not is_whole:
            raise TypeError(f"{number!r} cannot be converted to {self.kind.value}")
        return self._of_integer(int(number))

    def packed(self, value: Any) -> bytes:
        """Raises TypeError. A NumPy or ctypes value is converted if the parameter is a number, and else copied."""
        is_typed = isinstance(value, _CTYPES) or (hasattr(value, "dtype") and hasattr(value, "tobytes"))
        number = _number(value)
        if number is not None and not (is_typed and self.kind in (Kind.STRUCT, Kind.UNKNOWN)):
            try:
                return self._of_number(number)
            except (OverflowError, struct.error):
                raise TypeError(f"{number!r} does not fit in {self.cpp or f'{self.size} bytes'}") from None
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
