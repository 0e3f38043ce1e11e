"""A launch as the driver takes it. What depends only on the arguments' types is worked out once."""

from __future__ import annotations

import ctypes
import functools
import itertools
import operator
import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from kbuild.jit import arrays, driver
from kbuild.jit.arrays import Framework
from kbuild.jit.parameters import Parameter

Dimensions = int | Sequence[int]
# CUlaunchConfig: the grid, the block, shared memory, the stream, and the attributes with their count.
_CONFIG = "=7I4xQQI4x"
# CUlaunchAttribute, and the numbers of the three that are used.
_ATTRIBUTE = struct.Struct("=I4x3I52x")
_COOPERATIVE, _CLUSTER, _PROGRAMMATIC = 2, 4, 6
Converter = Callable[[Any, int, int], Any]  # as `Framework.address`


def three(dimensions: Dimensions) -> tuple[int, ...]:
    listed = dimensions if isinstance(dimensions, tuple | Sequence) else (dimensions,)
    if not 1 <= len(listed) <= 3:
        raise TypeError(f"a grid, a block or a cluster has one to three dimensions, not {dimensions!r}")
    return (*map(int, listed), 1, 1)[:3]


class Attributes(NamedTuple):
    address: int = 0
    number: int = 0
    memory: object = None


@functools.cache
def attributes(cluster: tuple[int, ...] | None, cooperative: bool, programmatic: bool) -> Attributes:
    listed = [_ATTRIBUTE.pack(_CLUSTER, *cluster)] if cluster else []
    flags = ((_COOPERATIVE, cooperative), (_PROGRAMMATIC, programmatic))
    listed += (_ATTRIBUTE.pack(number, 1, 0, 0) for number, is_set in flags if is_set)
    memory = ctypes.create_string_buffer(b"".join(listed))
    return Attributes(ctypes.addressof(memory), len(listed), memory)


class Frame:
    """The memory of one launch: its configuration, its parameters, and a pointer to each of these."""

    def __init__(self, parameters: Sequence[Parameter]) -> None:
        *offsets, size = itertools.accumulate([struct.calcsize(_CONFIG), *(one.size for one in parameters)])
        self.memory = ctypes.create_string_buffer(size)
        start = ctypes.addressof(self.memory)
        self.pointers = (ctypes.c_void_p * len(offsets))(*(start + offset for offset in offsets))

    def bind(self, function: int) -> None:
        """Then `launch()` launches what is in the frame, and returns the driver's status."""
        handle = ctypes.c_void_p.from_param(function)
        self.launch = functools.partial(
            driver.launcher(), ctypes.byref(self.memory), handle, ctypes.byref(self.pointers), None
        )


def _in_general(parameter: Parameter) -> Converter:
    return lambda value, _device, _stream: parameter.packed(value)


def _of_array(parameter: Parameter, framework: Framework) -> Converter:
    elements = parameter.elements

    def checked(array: Any, device: int, stream: int) -> int:
        address = framework.address(array, device, stream)
        if (element := framework.element(array)) not in (None, *elements):
            raise TypeError(
                f"it holds {element}, and the parameter is {parameter.cpp}; convert it, or pass its address"
            )
        return address

    return checked if elements else framework.address


class Plan:
    """For arguments of the types of these."""

    def __init__(self, parameters: Sequence[Parameter], args: Sequence[Any], *, quick: bool = True) -> None:
        """A `quick` plan leaves plain numbers to `struct`, which refuses some that could be converted."""
        codes = []
        self.converters: list[tuple[int, Converter]] = []
        self.arrays: dict[int, Parameter] = {}  # by the index of the argument
        self.owners: list[tuple[int, Framework]] = []  # an argument for each stream that may be involved
        for index, (parameter, value) in enumerate(zip(parameters, args, strict=True)):
            if framework := arrays.framework_of(value):
                if not parameter.takes_an_address:
                    raise TypeError(f"argument {index + 1} is an array, and its parameter is no pointer")
                codes.append("Q")
                self.converters.append((index, _of_array(parameter, framework)))
                self.arrays[index] = parameter
                if not framework.has_one_stream or framework not in map(operator.itemgetter(1), self.owners):
                    self.owners.append((index, framework))
            elif quick and (code := parameter.quick_code(type(value))):
                codes.append(code)
            else:
                codes.append(f"{parameter.size}s")
                self.converters.append((index, _in_general(parameter)))
        self.pack_into = struct.Struct(_CONFIG + "".join(codes)).pack_into
