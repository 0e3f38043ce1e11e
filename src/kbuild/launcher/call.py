"""Reads the launcher's command line and environment, and finds the nvcc that it stands for."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterator, Mapping
from typing import NamedTuple

# Matches an option or an input file, neither of which can be the compiler's name.
_NVCC_ARGUMENT = re.compile(r"^[-@]|\.(?:cu|c|cc|cpp|cxx|ptx|cubin|fatbin|o|a|so)(?:\.\d+)*$")


class Bypass(Exception):
    """The launcher must leave the command to nvcc. The message is the reason."""


class Call(NamedTuple):
    """Holds the nvcc command that the build asked for."""

    nvcc: str
    arguments: tuple[str, ...]
    cwd: str
    environment: Mapping[str, str]


def programs(name: str, environment: Mapping[str, str]) -> Iterator[str]:
    """Finds the programs that the name could start, in the shell's order."""
    folders = [""] if os.sep in name else [folder or os.curdir for folder in os.get_exec_path(environment)]
    paths = (os.path.join(folder, name) for folder in folders)
    return (path for path in paths if os.access(path, os.X_OK) and os.path.isfile(path))


def _original_environment() -> dict[str, str]:
    """Returns the environment as the build set it.

    In the C locale Python adds LC_CTYPE to `os.environ`, which would change the host compiler's messages.
    """
    try:
        with open("/proc/self/environ", "rb") as stream:
            pairs = (os.fsdecode(entry).partition("=") for entry in stream.read().split(b"\0"))
    except OSError:
        return dict(os.environ)
    return {name: value for name, equals, value in pairs if name and equals}


def _usual_nvccs(environment: Mapping[str, str]) -> Iterator[str]:
    """Yields the nvcc that the build would have used, and then the ones that it would fall back on."""
    in_cuda_homes: list[str] = []
    for variable in ("CUDA_HOME", "CUDA_PATH"):
        if home := environment.get(variable):
            in_cuda_homes += programs(os.path.join(home, "bin", "nvcc"), environment)
    on_path = programs("nvcc", environment)
    # A launcher that runs as a link named nvcc was itself found on PATH, so it stands for the next nvcc there.
    if os.path.basename(sys.argv[0]) == "nvcc":
        yield from on_path
        yield from in_cuda_homes
    else:
        yield from in_cuda_homes
        yield from on_path
    from kbuild.launcher import own_nvcc

    yield from own_nvcc.find()


def _is_launcher(path: str) -> bool:
    return os.path.realpath(path) == os.path.realpath(sys.argv[0])


def _nvcc_candidates(name: str, environment: Mapping[str, str]) -> Iterator[str]:
    """Yields the programs that a compiler's name leads to, most preferred first.

    The usual nvccs follow if the name is empty, is a bare "nvcc", or leads only to the launcher.
    """
    paths = list(programs(name, environment)) if name else []
    yield from paths
    leads_only_to_launcher = bool(paths) and all(map(_is_launcher, paths))
    if name in ("", "nvcc") or leads_only_to_launcher:
        configured_name = environment.get("KBUILD_NVCC", "")
        if configured_name and configured_name != name:
            yield from _nvcc_candidates(configured_name, environment)
        else:
            yield from _usual_nvccs(environment)


def _names_a_compiler(argument: str, environment: Mapping[str, str]) -> bool:
    if not argument or _NVCC_ARGUMENT.search(argument):
        return False
    return "nvcc" in os.path.basename(argument) or any(programs(argument, environment))


def parse_call() -> Call | None:
    """Returns the call that started this process, or None if there is no nvcc."""
    arguments = sys.argv[1:]
    environment = _original_environment()
    compiler_name = ""
    if arguments and _names_a_compiler(arguments[0], environment):
        compiler_name = arguments.pop(0)
    for nvcc in _nvcc_candidates(compiler_name, environment):
        if not _is_launcher(nvcc):
            return Call(nvcc, tuple(arguments), os.getcwd(), environment)
    return None
