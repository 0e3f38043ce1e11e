"""Finds the nvcc that `compile` would use, for a build that has none of its own."""

from __future__ import annotations

import os

from kbuild.errors import ToolchainError
from kbuild.nvcc.toolkits.choose import choose
from kbuild.nvcc.toolkits.engines import Engine

# The search runs each nvcc that it meets, and one of those may be a link to the launcher.
_IS_SEARCHING = "_KBUILD_IS_SEARCHING"


def find() -> list[str]:
    """Returns a list with that nvcc's path. The list is empty if there is none, or if a search started this process."""
    if os.environ.get(_IS_SEARCHING):
        return []
    os.environ[_IS_SEARCHING] = "1"
    try:
        return [str(choose(Engine.NVCC, None, None).toolkit.nvcc)]
    except ToolchainError:
        return []
