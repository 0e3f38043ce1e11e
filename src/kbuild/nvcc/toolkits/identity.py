"""Identifies compilers by the content of their programs, so that an upgrade in place is another compiler."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from kbuild.errors import ToolchainError
from kbuild.nvcc.toolkits import variables
from kbuild.nvcc.toolkits.engines import Engine
from kbuild.nvcc.toolkits.toolkit import Toolkit, is_binary
from kbuild.system import files, memo, processes

_NVCC_PARTS = ("bin/nvcc", "bin/nvcc.profile", "bin/cudafe++", "bin/fatbinary", "nvvm/bin/cicc", "nvvm/libdevice/*.bc")
_LAUNCHERS = ("ccache", "sccache", "distcc")


def _content(path: Path) -> str:
    return memo.digest_of(path) or "absent"


def of_files(paths: Iterable[Path | None]) -> str:
    return files.digest(" ".join(_content(path) for path in paths if path).encode())


def parts_of_nvcc(toolkit: Toolkit) -> list[Path]:
    parts = [path for pattern in _NVCC_PARTS for path in sorted(toolkit.root.glob(pattern))]
    return [path for path in (toolkit.nvcc, toolkit.ptxas, *parts) if path]


def of_engine(toolkit: Toolkit, engine: Engine) -> str:
    """Identifies the toolkit's part in an engine; `host` identifies the rest."""
    if engine is Engine.NVCC:
        return of_files(parts_of_nvcc(toolkit))
    if engine is Engine.NVRTC:
        return of_files(nvrtc_libraries(toolkit))
    return of_files([toolkit.ptxas] if engine is Engine.PTXAS else [])


def nvrtc_libraries(toolkit: Toolkit) -> list[Path]:
    """Lists NVRTC's libraries in the order to load them."""
    if toolkit.nvrtc is None:
        return []
    return [*sorted(toolkit.nvrtc.parent.glob(f"libnvrtc-builtins.so.{toolkit.release}*"))[:1], toolkit.nvrtc]


class HostCompiler(NamedTuple):
    program: str
    identity: str
    include_dirs: tuple[str, ...]


def _ask(program: str) -> tuple[str, list[str], list[str]]:
    """Its version, the programs behind the driver, and where it looks for headers."""
    quiet = variables.accountable(os.environ)
    environment = {name: value for name, value in quiet.items() if not name.endswith(("CPATH", "INCLUDE_PATH"))}

    def said(*arguments: str) -> str:
        done = processes.ask([program, *arguments], environment=environment)
        return os.fsdecode(done.stdout + done.stderr)

    verbose = said("-E", "-v", "-x", "c++", os.devnull)
    folders = re.findall(r"^ (/.*)$", verbose.partition("search starts here")[2].partition("End of search")[0], re.M)
    parts = [shutil.which(said(f"-print-prog-name={name}").strip()) for name in ("cc1plus", "as", "ld")]
    version = "".join(re.findall(r"^.*(?:gcc|clang) version .*$", verbose, re.M))
    return version, [part for part in parts if part], list(map(os.path.normpath, folders))


def host(chosen: str | None, default: str) -> HostCompiler:
    """`chosen` is a `-ccbin` value: a program or a folder."""
    name = os.path.join(chosen, default) if chosen and os.path.isdir(chosen) else chosen or default
    program = shutil.which(name)
    if program is None:
        raise ToolchainError(f"the host compiler {name} was not found; install g++, or use --engine nvrtc")
    real = Path(os.path.realpath(program))
    try:
        # A script or a launcher stays the same while the compiler behind it changes.
        if is_binary(real) and real.name not in _LAUNCHERS:
            context = [os.environ.get(variable, "") for variable in ("PATH", "GCC_EXEC_PREFIX", "COMPILER_PATH")]
            version, parts, folders = memo.remembered("host", real, lambda: _ask(program), *context)
        else:
            version, parts, folders = _ask(program)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise ToolchainError(f"the host compiler {program} does not run: {error}") from None
    return HostCompiler(
        program, files.digest(f"{version} {of_files([real, *map(Path, parts)])}".encode()), tuple(folders)
    )
