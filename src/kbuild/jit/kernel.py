"""Launches a kernel."""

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

# Given its parameters' sizes, it says what their types are. That may take a compile, so it waits for the first launch.
Describe = Callable[[Sequence[int]], list[Parameter]]
_LARGEST_PORTABLE_CLUSTER = 8
_NO_ATTRIBUTES = Attributes()


def _by_size(sizes: Sequence[int]) -> list[Parameter]:
    return list(map(Parameter.of, sizes))


class Kernel:
    """Get one from a `Module`."""

    def __init__(self, name: str, function: Any, context: driver.InContext, describe: Describe = _by_size) -> None:
        self.name = name
        self._function = function
        self._context = context
        self._describe = describe
        answers = (driver.bindings().cuFuncGetParamInfo(function, index) for index in itertools.count())
        self._sizes = [size for _, _, size in itertools.takewhile(lambda answer: not answer[0], answers)]
        self._parameters: list[Parameter] = []
        self._shared_allowed = self._attribute("MAX_DYNAMIC_SHARED_SIZE_BYTES")
        self._guard = threading.Lock()
        self._plans: dict[tuple[type, ...], Plan] = {}
        self._fast_launches: dict[Plan, Launch | None] = {}
        fast_launch.make_room(self)
        # The driver has copied a frame by the time it returns, so each thread needs one only for that long.
        self._idle: list[Frame] = []

    def _attribute(self, name: str, value: int | None = None) -> int:
        attribute = getattr(driver.bindings().CUfunction_attribute, f"CU_FUNC_ATTRIBUTE_{name}")
        with self._context:
            if value is not None:
                driver.call("cuFuncSetAttribute", self._function, attribute, value)
            return int(driver.call("cuFuncGetAttribute", attribute, self._function))

    def _allow_shared(self, shared: int) -> None:
        """The kernel's static share counts against both the default limit and the GPU's."""
        limit = driver.bindings().CUdevice_attribute.CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN
        static = self._attribute("SHARED_SIZE_BYTES")
        most = driver.call("cuDeviceGetAttribute", limit, self._context.ordinal)
        if static + shared > most:
            raise DriverError(
                f"{self.name} has {static} bytes of static shared memory and wants {shared} more; the GPU has {most}"
            )
        with self._guard:
            self._shared_allowed = self._attribute("MAX_DYNAMIC_SHARED_SIZE_BYTES", max(shared, self._shared_allowed))

    def _attributes(self, cluster: Dimensions | None, cooperative: bool, programmatic: bool) -> Attributes:
        size = None if cluster is None else packing.three(cluster)
        if size and math.prod(size) > _LARGEST_PORTABLE_CLUSTER:
            self._attribute("NON_PORTABLE_CLUSTER_SIZE_ALLOWED", 1)
        return packing.attributes(size, bool(cooperative), bool(programmatic))

    def _plan(self, args: Sequence[Any], *, quick: bool = True) -> Plan:
        if len(args) != len(self._sizes):
            raise TypeError(f"{self.name} takes {len(self._sizes)} arguments, not {len(args)}")
        with self._guard:
            if args and not self._parameters:
                self._parameters = self._describe(self._sizes)
        try:
            return Plan(self._parameters, args, quick=quick)
        except TypeError as error:
            raise TypeError(f"{self.name}: {error}") from None

    def _streams(self, plan: Plan, args: Sequence[Any], stream: Any) -> tuple[int, set[int]]:
        """The one to launch on, and the others that have work on the arguments."""
        device = self._context.ordinal
        asked = (
            one.stream(args[index], device) for index, one in plan.owners if stream is None or one.exports_its_stream
        )
        found = [handle for handle in asked if handle is not None]
        if stream is not None:
            chosen = arrays.stream_handle(stream)
        elif found:
            # Whoever has left the default stream has done so on purpose, and may be capturing a graph.
            chosen = next((handle for handle in found if handle not in driver.DEFAULT_STREAMS), found[0])
        else:
            chosen = arrays.ambient_stream(device)
        return chosen, set(found) - {chosen}

    def _pack(self, plan: Plan, frame: Frame, config: tuple[int, ...], args: Sequence[Any], stream: int) -> None:
        values, device = list(args), self._context.ordinal
        for index, convert in plan.converters:
            try:
                values[index] = convert(values[index], device, stream)
            except TypeError as error:
                raise TypeError(f"argument {index + 1} of {self.name}: {error}") from None
        plan.pack_into(frame.memory, 0, *config, *values)

    def _launch_in_order(self, frame: Frame, stream: int, others: set[int], *, they_wait: bool) -> int:
        with self._context:
            for other in others:
                driver.order(other, stream)
            status = frame.launch()
            if they_wait and not status:
                for other in others:
                    driver.order(stream, other)
        return status

    def _remembered_plan(self, args: Sequence[Any]) -> Plan:
        if (types := tuple(map(type, args))) not in self._plans:
            self._plans[types] = self._plan(args)
        return self._plans[types]

    def _speed_up(self, plan: Plan, args: Sequence[Any]) -> None:
        """Makes the next launch try the fast way for arguments like these first. They have passed every check."""
        if plan not in self._fast_launches:
            general = functools.partial(Kernel.__call__, self)
            owner = fast_launch.Owner(
                self.name, self._context.ordinal, self._idle, lambda: self._shared_allowed, general
            )
            self._fast_launches[plan] = fast_launch.of(plan, args, owner)
        if launch := self._fast_launches[plan]:
            fast_launch.install(self, launch)

    def _launch(
        self, grid: Dimensions, block: Dimensions, shared: int, stream: Any, args: Sequence[Any], attributes: Attributes
    ) -> int:
        plan = self._remembered_plan(args)
        handle, others = self._streams(plan, args, stream)
        sizes = (*packing.three(grid), *packing.three(block), shared)
        config = (*sizes, handle, attributes.address, attributes.number)
        try:
            frame = self._idle.pop()
        except IndexError:
            frame = Frame(self._parameters)
            frame.bind(int(self._function))
        try:
            self._pack(plan, frame, config, args, handle)
        except (struct.error, OverflowError):
            if not all(0 <= number < 1 << 32 for number in sizes):
                raise TypeError(f"{self.name} cannot be launched with {grid}, {block} and shared={shared}") from None
            self._pack(self._plan(args, quick=False), frame, config, args, handle)
        self._speed_up(plan, args)
        status = 0 if others else frame.launch()
        if others or status in driver.OUT_OF_CONTEXT:
            status = self._launch_in_order(frame, handle, others, they_wait=stream is None)
        self._idle.append(frame)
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
        """Launch, and return without waiting.

        `shared` is the bytes of dynamic shared memory, and `cluster` the blocks in a cluster. With `programmatic`,
        the kernel may start before the one ahead of it has ended. The default `stream` is the arguments' own.
        """
        if shared > self._shared_allowed:
            self._allow_shared(shared)
        is_plain = cluster is None and not cooperative and not programmatic
        attributes = _NO_ATTRIBUTES if is_plain else self._attributes(cluster, cooperative, programmatic)
        if status := self._launch(grid, block, shared, stream, args, attributes):
            raise driver.failure(f"launching {self.name}", status)
