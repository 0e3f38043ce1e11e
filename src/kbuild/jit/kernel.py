"""Launches a kernel. This is the general path, which checks every argument; `fast_launch` has the fast path."""

from __future__ import annotations

import functools
import itertools
import math
import struct
import threading
from collections.abc import Callable, Sequence
from typing import Any

from kbuild.errors import DriverError
from kbuild.jit import arrays, driver, fast_launch, packing
from kbuild.jit.fast_launch import Launch
from kbuild.jit.packing import Attributes, Dimensions, Frame, Plan
from kbuild.jit.parameters import Parameter

# Takes the sizes of a kernel's parameters and returns their types. It may compile, so it runs at the first launch.
Describe = Callable[[Sequence[int]], list[Parameter]]
_LARGEST_PORTABLE_CLUSTER = 8
_NO_ATTRIBUTES = Attributes()


def _describe_by_size(sizes: Sequence[int]) -> list[Parameter]:
    return list(map(Parameter.from_types, sizes))


def _parameter_sizes(function: Any) -> list[int]:
    """Asks the driver for the size of each parameter. The first index that it rejects ends the list."""
    sizes = []
    for index in itertools.count():
        status, _offset, size = driver.bindings().cuFuncGetParamInfo(function, index)
        if status:
            break
        sizes.append(size)
    return sizes


class Kernel:
    """A kernel that is loaded on a GPU. Get one by indexing a `Module`, and call it to launch it."""

    def __init__(
        self, name: str, function: Any, context: driver.InContext, describe: Describe = _describe_by_size
    ) -> None:
        self.name = name
        self._function = function
        self._context = context
        self._describe = describe
        self._sizes = _parameter_sizes(function)
        self._parameters: list[Parameter] = []
        self._shared_allowed = self._function_attribute("MAX_DYNAMIC_SHARED_SIZE_BYTES")
        self._lock = threading.Lock()
        self._plans: dict[tuple[type, ...], Plan] = {}
        self._fast_launches: dict[Plan, Launch | None] = {}
        fast_launch.give_private_class(self)
        # The driver copies a frame before the launch call returns, so a thread borrows a frame only for that call.
        self._idle_frames: list[Frame] = []

    def _function_attribute(self, name: str, value: int | None = None) -> int:
        """Returns one of the function's attributes, after setting it if `value` is given."""
        attribute = getattr(driver.bindings().CUfunction_attribute, f"CU_FUNC_ATTRIBUTE_{name}")
        with self._context:
            if value is not None:
                driver.call("cuFuncSetAttribute", self._function, attribute, value)
            return int(driver.call("cuFuncGetAttribute", attribute, self._function))

    def _allow_shared(self, shared: int) -> None:
        """Increases the kernel's limit of dynamic shared memory to at least `shared` bytes.

        The kernel's static shared memory counts against both the default limit and the GPU's.
        """
        attribute = driver.bindings().CUdevice_attribute.CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN
        static = self._function_attribute("SHARED_SIZE_BYTES")
        limit = driver.call("cuDeviceGetAttribute", attribute, self._context.ordinal)
        if static + shared > limit:
            raise DriverError(
                f"{self.name} has {static} bytes of static shared memory and wants {shared} more; the GPU has {limit}"
            )
        with self._lock:
            self._shared_allowed = self._function_attribute(
                "MAX_DYNAMIC_SHARED_SIZE_BYTES", max(shared, self._shared_allowed)
            )

    def _launch_attributes(self, cluster: Dimensions | None, cooperative: bool, programmatic: bool) -> Attributes:
        size = None if cluster is None else packing.three_dimensions(cluster)
        if size and math.prod(size) > _LARGEST_PORTABLE_CLUSTER:
            self._function_attribute("NON_PORTABLE_CLUSTER_SIZE_ALLOWED", 1)
        return packing.attributes(size, bool(cooperative), bool(programmatic))

    def _make_plan(self, args: Sequence[Any], *, quick: bool = True) -> Plan:
        if len(args) != len(self._sizes):
            raise TypeError(f"{self.name} takes {len(self._sizes)} arguments, not {len(args)}")
        with self._lock:
            if args and not self._parameters:
                self._parameters = self._describe(self._sizes)
        try:
            return Plan(self._parameters, args, quick=quick)
        except TypeError as error:
            raise TypeError(f"{self.name}: {error}") from None

    def _choose_streams(self, plan: Plan, args: Sequence[Any], stream: Any) -> tuple[int, set[int]]:
        """Returns the stream to launch on, and the other streams that may have work queued on the arguments."""
        device = self._context.ordinal
        array_streams = []
        for index, framework in plan.stream_sources:
            if stream is None or framework.exports_its_stream:
                handle = framework.stream(args[index], device)
                if handle is not None:
                    array_streams.append(handle)
        if stream is not None:
            launch_stream = arrays.stream_handle(stream)
        elif array_streams:
            # Prefer a stream other than the default: the caller chose it on purpose, and may be capturing a graph.
            non_default = (handle for handle in array_streams if handle not in driver.DEFAULT_STREAMS)
            launch_stream = next(non_default, array_streams[0])
        else:
            launch_stream = arrays.ambient_stream(device)
        return launch_stream, set(array_streams) - {launch_stream}

    def _pack(self, plan: Plan, frame: Frame, config: tuple[int, ...], args: Sequence[Any], stream: int) -> None:
        """Converts the arguments, and writes them into the frame after the launch configuration."""
        values = list(args)
        device = self._context.ordinal
        for index, convert in plan.converters:
            try:
                values[index] = convert(values[index], device, stream)
            except TypeError as error:
                raise TypeError(f"argument {index + 1} of {self.name}: {error}") from None
        plan.pack_into(frame.memory, 0, *config, *values)

    def _launch_in_order(self, frame: Frame, stream: int, other_streams: set[int], *, make_others_wait: bool) -> int:
        """Launches in the kernel's context, after the work on the other streams. Returns the driver's status."""
        with self._context:
            for other_stream in other_streams:
                driver.order_streams(other_stream, stream)
            status = frame.launch()
            if make_others_wait and not status:
                for other_stream in other_streams:
                    driver.order_streams(stream, other_stream)
        return status

    def _cached_plan(self, args: Sequence[Any]) -> Plan:
        types = tuple(map(type, args))
        if types not in self._plans:
            self._plans[types] = self._make_plan(args)
        return self._plans[types]

    def _install_fast_launch(self, plan: Plan, args: Sequence[Any]) -> None:
        """Makes the next launch try the fast path for arguments like `args`, which must have passed every check."""
        if plan not in self._fast_launches:
            state = fast_launch.KernelState(
                name=self.name,
                device=self._context.ordinal,
                idle_frames=self._idle_frames,
                shared_allowed=lambda: self._shared_allowed,
                general_launch=functools.partial(Kernel.__call__, self),
            )
            self._fast_launches[plan] = fast_launch.generate(plan, args, state)
        if launch := self._fast_launches[plan]:
            fast_launch.install(self, launch)

    def _launch(
        self, grid: Dimensions, block: Dimensions, shared: int, stream: Any, args: Sequence[Any], attributes: Attributes
    ) -> int:
        """Checks and packs the arguments, launches, and returns the driver's status."""
        plan = self._cached_plan(args)
        handle, other_streams = self._choose_streams(plan, args, stream)
        sizes = (*packing.three_dimensions(grid), *packing.three_dimensions(block), shared)
        config = (*sizes, handle, attributes.address, attributes.length)
        try:
            frame = self._idle_frames.pop()
        except IndexError:
            frame = Frame(self._parameters)
            frame.bind(int(self._function))
        try:
            self._pack(plan, frame, config, args, handle)
        except (struct.error, OverflowError):
            if not all(0 <= number < 1 << 32 for number in sizes):
                raise TypeError(f"{self.name} cannot be launched with {grid}, {block} and shared={shared}") from None
            # `struct` refused a number. The slower plan either converts that number or says what is wrong with it.
            self._pack(self._make_plan(args, quick=False), frame, config, args, handle)
        self._install_fast_launch(plan, args)
        # With one stream, skip the context switch unless the driver reports that this thread needs it.
        status = 0 if other_streams else frame.launch()
        if other_streams or status in driver.OUT_OF_CONTEXT:
            status = self._launch_in_order(frame, handle, other_streams, make_others_wait=stream is None)
        self._idle_frames.append(frame)
        return status

    def __call__(
        self,
        grid: Dimensions,
        block: Dimensions,
        *args: Any,
        shared: int = 0,
        stream: Any = None,
        cluster: Dimensions | None = None,
        cooperative: bool = False,
        programmatic: bool = False,
    ) -> None:
        """Launches the kernel, and returns without waiting for it.

        `shared` is the number of bytes of dynamic shared memory, and `cluster` the number of blocks in a cluster. With
        `programmatic`, the kernel may start before the previous kernel has ended. By default, `stream` is the stream
        that the array arguments' work is queued on.
        """
        if shared > self._shared_allowed:
            self._allow_shared(shared)
        is_plain = cluster is None and not cooperative and not programmatic
        attributes = _NO_ATTRIBUTES if is_plain else self._launch_attributes(cluster, cooperative, programmatic)
        if status := self._launch(grid, block, shared, stream, args, attributes):
            raise driver.status_error(f"launching {self.name}", status)
