"""The compilers that can run a job, and which of them a toolkit has in working order."""

from __future__ import annotations

import importlib.util
import os

from kbuild.nvcc.toolkits import discover
from kbuild.nvcc.toolkits.toolkit import Toolkit
from kbuild.system.enums import Word


class Engine(Word):
    NVCC = "nvcc"
    NVRTC = "nvrtc"
    PTXAS = "ptxas"
    HOST = "host"  # the host's C++ compiler, for sources that have no device code


CHOICES = ("auto", "nvcc", "nvrtc")


def wanted(name: str) -> Engine | None:
    """Reads one of `CHOICES`; None stands for "auto"."""
    return None if name == "auto" else Engine(name)


def has_bindings() -> bool:
    return importlib.util.find_spec("cuda") is not None and importlib.util.find_spec("cuda.bindings") is not None


def usable(toolkit: Toolkit) -> set[Engine]:
    # One that is named and missing is an error to report, and no reason to change the engine.
    has_host = bool(os.environ.get("NVCC_CCBIN") or discover.host_compiler())
    working = {
        Engine.NVCC: toolkit.nvcc and has_host,
        Engine.NVRTC: toolkit.nvrtc and has_bindings(),
        Engine.PTXAS: toolkit.ptxas,
        Engine.HOST: has_host,
    }
    return {engine for engine, works in working.items() if works}
