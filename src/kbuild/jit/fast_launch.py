"""Generates the fast path of a launch: straight-line code for one list of argument types.

A loop over the arguments costs as much as the driver's own work. In any case that the generated code is unsure of, it
falls back to the general path in `kernel`, which also writes the error messages.

This is the only place where kbuild generates Python code or changes an object's class. `benchmarks/bench_launch.py`
measures the gain, and `Kernel` is correct without this module.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from kbuild.jit import arrays, driver
from kbuild.jit.packing import Frame, Plan

Launch = Callable[..., None]  # has the signature of `Kernel.__call__`
# The ten values before `{values}` are the CUlaunchConfig, with no attributes.
_TEMPLATE = """
def launch(grid, block, *args, shared=0, stream=None, **options):
    status = None
    try:
        {names}, = args
        if {guards} and not options and (not shared or shared <= shared_allowed()):
            grid_x, grid_y, grid_z = (grid, 1, 1) if type(grid) is int else grid + padding[len(grid)]
            block_x, block_y, block_z = (block, 1, 1) if type(block) is int else block + padding[len(block)]
            handle = {stream} if stream is None else stream_handle(stream)
            frame = idle_frames.pop()
            pack_into(
                frame.memory, 0, grid_x, grid_y, grid_z, block_x, block_y, block_z, shared, handle, 0, 0, {values}
            )
            status = frame.launch()
            idle_frames.append(frame)
            if not status:
                return
    except (ValueError, TypeError, LookupError, OverflowError, struct.error):
        pass
    if status and status not in driver.OUT_OF_CONTEXT:
        raise driver.status_error(f"launching {{name}}", status)
    general_launch(grid, block, *args, shared=shared, stream=stream, **options)
"""


class KernelState(NamedTuple):
    """Holds the parts of a `Kernel` that the generated code uses. Each field is a global in `_TEMPLATE`."""

    name: str
    device: int
    idle_frames: list[Frame]
    shared_allowed: Callable[[], int]
    general_launch: Launch


def give_private_class(kernel: object) -> None:
    """Moves the kernel to a subclass of its own, so that `install` can replace `__call__` for this kernel alone.

    A method that forwarded the call would make each launch a tenth slower.
    """
    base = type(kernel)
    kernel.__class__ = type(base.__name__, (base,), {"__module__": base.__module__})


def install(kernel: object, launch: Launch) -> None:
    """Makes `launch` the kernel's `__call__`."""
    if type(kernel).__call__ is not launch:
        type(kernel).__call__ = staticmethod(launch)  # type: ignore[method-assign]


def generate(plan: Plan, args: Sequence[Any], kernel: KernelState) -> Launch | None:
    """Generates a launch function for arguments of the same types as `args`, which have passed every check.

    Returns None unless the arguments are plain numbers and the arrays of one framework that has inline code.
    """
    if len(plan.stream_sources) != 1:
        return None
    _, framework = plan.stream_sources[0]
    inline = framework.inline
    only_arrays_need_converting = len(plan.converters) == len(plan.arrays)
    if not inline or not only_arrays_need_converting:
        return None

    names = [f"a{index}" for index in range(len(args))]
    dtypes = {names[index]: args[index].dtype for index, parameter in plan.arrays.items() if parameter.element_types}
    guards = [f"type({name}) is type_of_{name}" for name in names]
    guards += [inline.is_usable.format(names[index]) for index in plan.arrays]
    guards += [f"{name}.dtype is dtype_of_{name}" for name in dtypes]
    if framework.exports_its_stream:
        # An explicit stream has to wait for the arrays' stream, which only the general path arranges.
        guards.append("stream is None")
    values = list(names)
    for index in plan.arrays:
        values[index] = inline.address.format(names[index])

    scope: dict[str, Any] = {
        **{f"type_of_{name}": type(value) for name, value in zip(names, args, strict=True)},
        **{f"dtype_of_{name}": dtype for name, dtype in dtypes.items()},
        **kernel._asdict(),
        "__name__": __name__,
        "current_stream": inline.current_stream,
        "driver": driver,
        "padding": {1: (1, 1), 2: (1,), 3: ()},
        "pack_into": plan.pack_into,
        "stream_handle": arrays.stream_handle,
        "struct": struct,
    }
    source = _TEMPLATE.format(
        names=", ".join(names), guards=" and ".join(guards), values=", ".join(values), stream=inline.stream
    )
    exec(source, scope)
    launch: Launch = scope["launch"]
    return launch
