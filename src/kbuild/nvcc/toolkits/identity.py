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


def _content_digest(path: Path) -> str:
    return memo.digest_of(path) or "absent"


def _digest_files(paths: Iterable[Path | None]) -> str:
    return files.digest(" ".join(_content_digest(path) for path in paths if path).encode())


def _nvcc_files(toolkit: Toolkit) -> list[Path]:
    parts = []
    for pattern in _NVCC_PARTS:
        parts += sorted(toolkit.root.glob(pattern))
    return [path for path in (toolkit.nvcc, toolkit.ptxas, *parts) if path]


def engine_identity(toolkit: Toolkit, engine: Engine) -> str:
    """Returns a digest of the toolkit's files that an engine uses. The host compiler is not among them."""
    if engine is Engine.NVCC:
        return _digest_files(_nvcc_files(toolkit))
    if engine is Engine.NVRTC:
        return _digest_files(nvrtc_libraries(toolkit))
    return _digest_files([toolkit.ptxas] if engine is Engine.PTXAS else [])


def nvrtc_libraries(toolkit: Toolkit) -> list[Path]:
    """Lists NVRTC's libraries in the order to load them."""
    if toolkit.nvrtc is None:
        return []
    builtins = sorted(toolkit.nvrtc.parent.glob(f"libnvrtc-builtins.so.{toolkit.release}*"))
    return [*builtins[:1], toolkit.nvrtc]


class HostCompiler(NamedTuple):
    """Describes a host compiler: its path, a digest of its version and its programs, and its header folders."""

    program: str
    identity: str
    include_dirs: tuple[str, ...]


def _examine_host(program: str) -> tuple[str, list[str], list[str]]:
    """Returns the host compiler's version, the programs behind its driver, and where it looks for headers."""
    safe_environment = variables.without_unaccountable(os.environ)
    environment = {
        name: value for name, value in safe_environment.items() if not name.endswith(("CPATH", "INCLUDE_PATH"))
    }

    def output_of(*arguments: str) -> str:
        finished = processes.run_quick_command([program, *arguments], environment=environment)
        return os.fsdecode(finished.stdout + finished.stderr)

    verbose = output_of("-E", "-v", "-x", "c++", os.devnull)
    search_list = verbose.partition("search starts here")[2].partition("End of search")[0]
    folders = re.findall(r"^ (/.*)$", search_list, re.M)
    parts = [shutil.which(output_of(f"-print-prog-name={name}").strip()) for name in ("cc1plus", "as", "ld")]
    version = "".join(re.findall(r"^.*(?:gcc|clang) version .*$", verbose, re.M))
    return version, [part for part in parts if part], list(map(os.path.normpath, folders))


def identify_host_compiler(ccbin: str | None, default: str) -> HostCompiler:
    """Identifies the host compiler. `ccbin` is a `-ccbin` value, which is a program or a folder."""
    if not ccbin:
        name = default
    elif os.path.isdir(ccbin):
        name = os.path.join(ccbin, default)
    else:
        name = ccbin
    program = shutil.which(name)
    if program is None:
        raise ToolchainError(f"the host compiler {name} was not found; install g++, or use --engine nvrtc")
    real_path = Path(os.path.realpath(program))
    try:
        # A script or a launcher stays the same while the compiler behind it changes.
        if is_binary(real_path) and real_path.name not in _LAUNCHERS:
            context = [os.environ.get(variable, "") for variable in ("PATH", "GCC_EXEC_PREFIX", "COMPILER_PATH")]
            version, parts, folders = memo.remembered("host", real_path, lambda: _examine_host(program), *context)
        else:
            version, parts, folders = _examine_host(program)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise ToolchainError(f"the host compiler {program} does not run: {error}") from None
    programs_digest = _digest_files([real_path, *map(Path, parts)])
    return HostCompiler(program, files.digest(f"{version} {programs_digest}".encode()), tuple(folders))
