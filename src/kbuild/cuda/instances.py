"""Makes a compiler instantiate kernel templates, and say in the cubin which kernel each expression came to."""

from __future__ import annotations

from collections.abc import Sequence

MARKER = "kbuild_instance"


def source(expressions: Sequence[str]) -> str:
    """To follow the source. An empty kernel for each has, in its own name, the other's name and parameter types."""
    lines = ["", '#line 1 "instantiations"', f"template <int, class T, T> __global__ void {MARKER}() {{}}"]
    lines += (
        f"template __global__ void {MARKER}<{index}, decltype(&{expression}), &{expression}>();"
        for index, expression in enumerate(expressions)
    )
    return "\n".join(lines) + "\n"
