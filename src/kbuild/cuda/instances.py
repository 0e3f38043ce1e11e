"""Makes a compiler instantiate kernel templates, and record in the cubin which kernel each expression names."""

from __future__ import annotations

from collections.abc import Sequence

MARKER = "kbuild_instance"


def source(expressions: Sequence[str]) -> str:
    """Returns the text to append to a source so that it instantiates the expressions.

    Each expression gets an empty marker kernel, whose symbol holds the real kernel's name and parameter types.
    """
    lines = ["", '#line 1 "instantiations"', f"template <int, class T, T> __global__ void {MARKER}() {{}}"]
    lines += (
        f"template __global__ void {MARKER}<{index}, decltype(&{expression}), &{expression}>();"
        for index, expression in enumerate(expressions)
    )
    return "\n".join(lines) + "\n"
