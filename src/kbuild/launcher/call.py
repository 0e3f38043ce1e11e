"""What the launcher was asked to do, and with which nvcc."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterator, Mapping
from typing import NamedTuple

_AN_INPUT = re.compile(r"^[-@]|\.(?:cu|c|cc|cpp|cxx|ptx|cubin|fatbin|o|a|so)(?:\.\d+)*$")


class Bypass(Exception):
    """nvcc has to do it. The message is the reason."""


class Call(NamedTuple):
    nvcc: str
    arguments: tuple[str, ...]
    cwd: str
    environment: Mapping[str, str]


def programs(name: str, environment: Mapping[str, str]) -> Iterator[str]:
    """Finds the programs that the name could start, in the shell's order."""
    folders = [""] if os.sep in name else [one or os.curdir for one in os.get_exec_path(environment)]
    paths = (os.path.join(folder, name) for folder in folders)
    return (path for path in paths if os.access(path, os.X_OK) and os.path.isfile(path))


def _environment() -> dict[str, str]:
    """As the build set it. Python adds LC_CTYPE in the C locale, which would change the host compiler's messages."""
    try:
        with open("/proc/self/environ", "rb") as stream:
            pairs = (os.fsdecode(one).partition("=") for one in stream.read().split(b"\0"))
    except OSError:
        return dict(os.environ)
    return {name: value for name, equals, value in pairs if name and equals}


def of_process() -> Call | None:
    """Reads this process's call; None if there is no nvcc. The launcher may itself be on PATH under that name."""
    arguments, environment = sys.argv[1:], _environment()
    name = environment.get("KBUILD_NVCC") or "nvcc"
    first = "" if not arguments or _AN_INPUT.search(arguments[0]) else arguments[0]
    if first and ("nvcc" in os.path.basename(first) or any(programs(first, environment))):
        name, arguments = first, arguments[1:]
    itself = os.path.realpath(sys.argv[0])
    found = list(programs(name, environment))
    if found and all(os.path.realpath(path) == itself for path in found):
        found = list(programs("nvcc", environment))
    nvcc = next((path for path in found if os.path.realpath(path) != itself), None)
    return Call(nvcc, tuple(arguments), os.getcwd(), environment) if nvcc else None
