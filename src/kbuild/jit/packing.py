"""Packs a launch into the memory layout that the driver takes. Work that depends only on argument types runs once."""

from __future__ import annotations

import ctypes
import functools
import itertools
import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from kbuild.jit import arrays, driver
from kbuild.jit.arrays import Framework
from kbuild.jit.parameters import Parameter

Dimensions = int | Sequence[int]
# CUlaunchConfig: the grid, the block, shared memory, the stream, and the attributes with their count.
_CONFIG = "=7I4xQQI4x"
# CUlaunchAttribute, and the ids of the three attributes that kbuild uses.
_ATTRIBUTE = struct.Struct("=I4x3I52x")
_COOPERATIVE = 2
_CLUSTER = 4
_PROGRAMMATIC = 6
# Takes an argument, and the launch's device and stream. Returns the value for `struct` to pack, or raises TypeError.
Converter = Callable[[Any, int, int], Any]


def three_dimensions(dimensions: Dimensions) -> tuple[int, ...]:
    """Pads the size of a grid, a block or a cluster with ones, to make it (x, y, z)."""
    # `tuple` comes first because it is much faster to test for than the abstract `Sequence`.
    extents = dimensions if isinstance(dimensions, tuple | Sequence) else (dimensions,)
    if not 1 <= len(extents) <= 3:
        raise TypeError(f"a grid, a block or a cluster has one to three dimensions, not {dimensions!r}")
    return (*map(int, extents), 1, 1)[:3]


class Attributes(NamedTuple):
    """Points to an array of CUlaunchAttribute."""

    address: int = 0
    length: int = 0
    memory: object = None  # keeps the array alive


@functools.cache
def attributes(cluster: tuple[int, ...] | None, cooperative: bool, programmatic: bool) -> Attributes:
    """Builds the array of launch attributes for these options."""
    records = []
    if cluster:
        records.append(_ATTRIBUTE.pack(_CLUSTER, *cluster))
    if cooperative:
        records.append(_ATTRIBUTE.pack(_COOPERATIVE, 1, 0, 0))
    if programmatic:
        records.append(_ATTRIBUTE.pack(_PROGRAMMATIC, 1, 0, 0))
    memory = ctypes.create_string_buffer(b"".join(records))
    return Attributes(ctypes.addressof(memory), len(records), memory)


class Frame:
    """Holds the memory of one launch: its configuration, its parameters, and a pointer to each parameter."""

    def __init__(self, parameters: Sequence[Parameter]) -> None:
        sizes = [parameter.size for parameter in parameters]
        *offsets, total_size = itertools.accumulate(sizes, initial=struct.calcsize(_CONFIG))
        self.memory = ctypes.create_string_buffer(total_size)
        start = ctypes.addressof(self.memory)
        self.pointers = (ctypes.c_void_p * len(offsets))(*(start + offset for offset in offsets))

    def bind(self, function: int) -> None:
        """Defines `launch()`, which launches `function` with the frame's contents and returns the driver's status."""
        handle = ctypes.c_void_p.from_param(function)
        self.launch = functools.partial(
            driver.launch_function(), ctypes.byref(self.memory), handle, ctypes.byref(self.pointers), None
        )


def _value_converter(parameter: Parameter) -> Converter:
    """Returns a converter from any value other than a device array to the parameter's bytes."""
    return lambda value, _device, _stream: parameter.packed(value)


def _array_converter(parameter: Parameter, framework: Framework) -> Converter:
    """Returns a converter from an array to its address. It checks the element type if the parameter limits that."""
    allowed_types = parameter.element_types
    if not allowed_types:
        return framework.address

    def checked_address(array: Any, device: int, stream: int) -> int:
        address = framework.address(array, device, stream)
        element_type = framework.element_type(array)
        if element_type is not None and element_type not in allowed_types:
            raise TypeError(
                f"it holds {element_type}, and the parameter is {parameter.cpp}; convert it, or pass its address"
            )
        return address

    return checked_address


class Plan:
    """Says how to pack a kernel's arguments, for one list of argument types."""

    def __init__(self, parameters: Sequence[Parameter], args: Sequence[Any], *, quick: bool = True) -> None:
        """Plans for arguments of the same types as `args`.

        A `quick` plan passes plain numbers straight to `struct`, which refuses some numbers that could be converted.
        """
        codes = []
        # Each of these three identifies an argument by its index.
        self.converters: list[tuple[int, Converter]] = []
        self.arrays: dict[int, Parameter] = {}
        self.stream_sources: list[tuple[int, Framework]] = []  # one array for each stream that may be involved
        for index, (parameter, value) in enumerate(zip(parameters, args, strict=True)):
            if framework := arrays.framework_of(value):
                self._add_array(index, parameter, framework)
                codes.append("Q")
            elif quick and (code := parameter.struct_code(type(value))):
                codes.append(code)
            else:
                codes.append(f"{parameter.size}s")
                self.converters.append((index, _value_converter(parameter)))
        self.pack_into = struct.Struct(_CONFIG + "".join(codes)).pack_into

    def _add_array(self, index: int, parameter: Parameter, framework: Framework) -> None:
        if not parameter.takes_an_address:
            raise TypeError(f"argument {index + 1} is an array, and its parameter is no pointer")
        self.converters.append((index, _array_converter(parameter, framework)))
        self.arrays[index] = parameter
        frameworks_so_far = [source for _, source in self.stream_sources]
        if not framework.has_one_stream or framework not in frameworks_so_far:
            self.stream_sources.append((index, framework))
