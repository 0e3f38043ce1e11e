"""What the launcher was asked to do, and with which nvcc."""

from __future__ import annotations

import itertools
import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping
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


def _usual_nvccs(environment: Mapping[str, str]) -> Iterator[str]:
    """Yields the nvcc that the build would have used, and then those that it would fall back on."""
    homes = (home for name in ("CUDA_HOME", "CUDA_PATH") if (home := environment.get(name)))
    in_homes = [path for home in homes for path in programs(os.path.join(home, "bin", "nvcc"), environment)]
    on_path = programs("nvcc", environment)
    # As a link named nvcc, the launcher was itself found on PATH, in the place of the next one there.
    is_a_stand_in = os.path.basename(sys.argv[0]) == "nvcc"
    yield from itertools.chain(on_path, in_homes) if is_a_stand_in else itertools.chain(in_homes, on_path)
    from kbuild.launcher import own_nvcc

    yield from own_nvcc.find()


def _nvccs(named: str, environment: Mapping[str, str], is_itself: Callable[[str], bool]) -> Iterator[str]:
    """Yields the programs that a name leads to. A bare nvcc that is not on PATH stands for the usual one."""
    found = list(programs(named, environment)) if named else []
    yield from found
    if named in ("", "nvcc") or (found and all(map(is_itself, found))):
        chosen = environment.get("KBUILD_NVCC", "")
        if chosen and chosen != named:
            yield from _nvccs(chosen, environment, is_itself)
        else:
            yield from _usual_nvccs(environment)


def of_process() -> Call | None:
    """Reads this process's call; None if there is no nvcc."""
    arguments, environment, named = sys.argv[1:], _environment(), ""
    first = "" if not arguments or _AN_INPUT.search(arguments[0]) else arguments[0]
    if first and ("nvcc" in os.path.basename(first) or any(programs(first, environment))):
        named, arguments = first, arguments[1:]

    def is_itself(path: str) -> bool:
        return os.path.realpath(path) == os.path.realpath(sys.argv[0])

    nvcc = next(itertools.filterfalse(is_itself, _nvccs(named, environment, is_itself)), None)
    return Call(nvcc, tuple(arguments), os.getcwd(), environment) if nvcc else None
