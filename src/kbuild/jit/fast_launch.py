"""The usual launch, as straight-line code for one list of argument types.

A loop over the arguments costs as much as the driver's own work. Whatever this code is unsure of, it leaves to the
general way in `kernel`, which also words the errors.

kbuild's only generated code and only change of an object's class are here. `benchmarks/bench_launch.py` measures what
they gain, and `Kernel` is right without them.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from kbuild.jit import arrays, driver
from kbuild.jit.packing import Frame, Plan

Launch = Callable[..., None]  # as a `Kernel` is called
_SOURCE = """
def launch(grid, block, *args, shared=0, stream=None, **options):
    status = None
    try:
        {names}, = args
        if {tests} and not options and (not shared or shared <= shared_allowed()):
            x, y, z = (grid, 1, 1) if type(grid) is int else grid + ones[len(grid)]
            u, v, w = (block, 1, 1) if type(block) is int else block + ones[len(block)]
            on = {stream} if stream is None else stream_handle(stream)
            frame = idle.pop()
            pack_into(frame.memory, 0, x, y, z, u, v, w, shared, on, 0, 0, {values})
            status = frame.launch()
            idle.append(frame)
            if not status:
                return
    except (ValueError, TypeError, LookupError, OverflowError, struct.error):
        pass
    if status and status not in driver.OUT_OF_CONTEXT:
        raise driver.failure(f"launching {{name}}", status)
    general(grid, block, *args, shared=shared, stream=stream, **options)
"""


class Owner(NamedTuple):
    """What a fast launch uses of its kernel."""

    name: str
    device: int
    idle: list[Frame]
    shared_allowed: Callable[[], int]
    general: Launch


def make_room(kernel: object) -> None:
    """Gives the kernel a class of its own, whose `__call__` can be replaced. A method in between would add a tenth."""
    kind = type(kernel)
    kernel.__class__ = type(kind.__name__, (kind,), {"__module__": kind.__module__})


def install(kernel: object, launch: Launch) -> None:
    if type(kernel).__call__ is not launch:
        type(kernel).__call__ = staticmethod(launch)  # type: ignore[method-assign]


def of(plan: Plan, args: Sequence[Any], owner: Owner) -> Launch | None:
    """Makes a launch for checked arguments like these, if they are numbers and the arrays of one framework."""
    framework = plan.owners[0][1] if len(plan.owners) == 1 else None
    if not framework or not framework.inline or len(plan.converters) != len(plan.arrays):
        return None
    names = [f"a{index}" for index in range(len(args))]
    dtypes = {names[index]: args[index].dtype for index, parameter in plan.arrays.items() if parameter.elements}
    tests = [f"type({name}) is type_of_{name}" for name in names]
    tests += (framework.inline.is_plain.format(names[index]) for index in plan.arrays)
    tests += (f"{name}.dtype is dtype_of_{name}" for name in dtypes)
    if framework.exports_its_stream:
        tests.append("stream is None")
    values = (framework.inline.address.format(name) if n in plan.arrays else name for n, name in enumerate(names))
    scope: dict[str, Any] = {
        **{f"type_of_{name}": type(value) for name, value in zip(names, args, strict=True)},
        **{f"dtype_of_{name}": dtype for name, dtype in dtypes.items()},
        **owner._asdict(),
        "__name__": __name__,
        "current": framework.inline.current,
        "driver": driver,
        "ones": {1: (1, 1), 2: (1,), 3: ()},
        "pack_into": plan.pack_into,
        "stream_handle": arrays.stream_handle,
        "struct": struct,
    }
    parts = {"names": ", ".join(names), "tests": " and ".join(tests), "values": ", ".join(values)}
    exec(_SOURCE.format(**parts, stream=framework.inline.stream), scope)
    launch: Launch = scope["launch"]
    return launch
