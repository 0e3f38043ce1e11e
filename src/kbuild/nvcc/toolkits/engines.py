"""Lists the compilers that can run a job, and finds out which of them work in a toolkit."""

from __future__ import annotations

import importlib.util
import os

from kbuild.nvcc.toolkits import discover
from kbuild.nvcc.toolkits.toolkit import Toolkit
from kbuild.system.enums import StrEnum


class Engine(StrEnum):
    """Names a compiler that can run a job."""

    NVCC = "nvcc"
    NVRTC = "nvrtc"
    PTXAS = "ptxas"
    HOST = "host"  # the host's C++ compiler, for sources that have no device code


CHOICES = ("auto", "nvcc", "nvrtc")


def parse_engine(name: str) -> Engine | None:
    """Converts one of `CHOICES` to an engine, or to None for "auto"."""
    return None if name == "auto" else Engine(name)


def has_bindings() -> bool:
    """Tells whether cuda-python is installed, which NVRTC needs."""
    return importlib.util.find_spec("cuda") is not None and importlib.util.find_spec("cuda.bindings") is not None


def usable(toolkit: Toolkit) -> set[Engine]:
    """Returns the engines that can run with this toolkit on this machine."""
    # If NVCC_CCBIN names a missing compiler, that is an error to report, and no reason to change the engine.
    has_host = bool(os.environ.get("NVCC_CCBIN") or discover.host_compiler())
    working = {
        Engine.NVCC: toolkit.nvcc and has_host,
        Engine.NVRTC: toolkit.nvrtc and has_bindings(),
        Engine.PTXAS: toolkit.ptxas,
        Engine.HOST: has_host,
    }
    return {engine for engine, works in working.items() if works}
