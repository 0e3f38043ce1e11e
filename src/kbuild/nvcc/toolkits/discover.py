"""Finds the toolkits on this machine, most preferred first."""

from __future__ import annotations

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from kbuild.cuda import releases
from kbuild.errors import ToolchainError
from kbuild.nvcc import dryrun
from kbuild.nvcc.toolkits.toolkit import Toolkit, assemble, is_binary
from kbuild.project.dependencies import packages
from kbuild.system import files, processes
from kbuild.system.folders import toolchain_dir

_SYSTEM_PATTERNS = ("usr/local/cuda", "usr/local/cuda-*", "opt/cuda", "opt/nvidia/hpc_sdk/*/*/cuda/*")
_SPLIT_WHEELS = ("cuda_nvcc", "cuda_nvrtc", "cuda_runtime", "cuda_cccl")


def _wheel_roots(site: Path) -> Iterator[list[Path]]:
    """Yields the folders of each toolkit in a site-packages folder.

    CUDA 13 wheels share one folder, and older wheels have a folder each.
    """
    for folder in sorted((site / "nvidia").glob("cu[0-9][0-9]"), reverse=True):
        yield [folder]
    if parts := [site / "nvidia" / name for name in _SPLIT_WHEELS if (site / "nvidia" / name).is_dir()]:
        yield parts


def in_folder(folder: Path) -> Toolkit | None:
    """Returns the toolkit in a folder that `install` filled, or None."""
    roots = [folder / "conda"] if (folder / "conda").is_dir() else []
    for wheel_roots in _wheel_roots(folder / "wheels"):
        roots += wheel_roots
    return assemble(roots, "kbuild") if roots else None


def installed() -> list[Toolkit]:
    """Returns the toolkits in kbuild's own folder, newest first."""
    folders = [folder for folder in toolchain_dir().glob("*") if releases.parse(folder.name)]
    folders.sort(key=lambda folder: releases.named(folder.name), reverse=True)
    return [toolkit for folder in folders if (toolkit := in_folder(folder))]


def _bin_dir_behind_wrapper(script: Path) -> Path:
    """Returns the folder of the real nvcc that a script or a launcher starts."""
    printed = processes.run_quick_command([str(script), "--dryrun", "-E", "-x", "cu", os.devnull]).stderr
    folder = dryrun.variables_in(printed).get("_HERE_")
    return Path(folder).resolve() if folder else script.parent


def toolkit_of_nvcc(nvcc: Path, origin: str) -> Toolkit | None:
    """Returns the toolkit that an nvcc belongs to, or None if that nvcc does not work."""
    real = nvcc.resolve()
    if is_binary(real) and real.name == "nvcc":
        # nvcc looks for its profile beside the path it was started by, so a link to it would not work.
        return assemble([real.parent.parent], origin, real)
    return assemble([_bin_dir_behind_wrapper(nvcc.absolute()).parent], origin, nvcc.absolute())


def _conda_environments() -> list[Path]:
    """Returns the environments that conda, mamba and micromamba have registered, and those under their usual roots."""
    prefixes: list[Path] = []
    with contextlib.suppress(OSError):
        registry = files.read_file(os.path.expanduser("~/.conda/environments.txt"))
        prefixes += map(Path, os.fsdecode(registry).splitlines())
    roots = []
    for variable in ("MAMBA_ROOT_PREFIX", "CONDA_ROOT", "CONDA_PREFIX"):
        if value := os.environ.get(variable):
            roots.append(Path(value))
    if program := os.environ.get("CONDA_EXE"):
        roots.append(Path(program).parent.parent)
    prefixes += roots
    envs_dirs = [root.parent if root.parent.name == "envs" else root / "envs" for root in roots]
    envs_dirs += [Path(folder) for folder in os.environ.get("CONDA_ENVS_PATH", "").split(os.pathsep) if folder]
    for envs_dir in envs_dirs:
        prefixes += sorted(envs_dir.glob("*"))
    return [prefix for prefix in dict.fromkeys(prefixes) if prefix.is_absolute()]


def _nvccs_on_path() -> list[Path]:
    nvccs = []
    for folder in os.get_exec_path():
        if folder and (nvcc := shutil.which("nvcc", path=folder)):
            nvccs.append(Path(nvcc))
    return nvccs


def candidates() -> Iterator[Toolkit | None]:
    """Yields the toolkit in each place that may have one, or None where there is none, most preferred first.

    One toolkit may turn up several times, as when a wrapper on PATH starts its nvcc.
    """
    searches_the_system = not os.environ.get("KBUILD_NO_SYSTEM_TOOLKITS")
    for site in packages.sites():
        yield from (assemble(roots, "pip") for roots in _wheel_roots(Path(site)))
    for variable in ("CUDA_HOME", "CUDA_PATH"):
        if home := os.environ.get(variable):
            yield assemble([Path(home).absolute()], variable)
    on_path = _nvccs_on_path()
    if on_path:
        yield toolkit_of_nvcc(on_path[0], "PATH")
    if active_prefix := os.environ.get("CONDA_PREFIX"):
        yield assemble([Path(active_prefix)], "conda")
    if searches_the_system:
        for pattern in _SYSTEM_PATTERNS:
            yield from (assemble([root], "system") for root in sorted(Path("/").glob(pattern), reverse=True))
    yield from installed()
    # The user did not choose the remaining ones, so they come last.
    yield from (toolkit_of_nvcc(nvcc, "PATH") for nvcc in on_path[1:])
    if searches_the_system:
        for prefix in _conda_environments():
            if (prefix / "bin/nvcc").exists():
                yield assemble([prefix], "conda")


def discover() -> Iterator[Toolkit]:
    """Yields each toolkit once, most preferred first. It is lazy, so taking the first examines no others."""
    seen_roots = set()
    for toolkit in candidates():
        if toolkit and toolkit.root.resolve() not in seen_roots:
            seen_roots.add(toolkit.root.resolve())
            yield toolkit


def toolkit_from_nvcc_option(path: str) -> Toolkit:
    """Returns the toolkit of the nvcc that `--nvcc` names. Raises ToolchainError if that nvcc does not work."""
    nvcc = Path(shutil.which(path) or path)
    toolkit = toolkit_of_nvcc(nvcc, "--nvcc") if nvcc.is_file() else None
    if toolkit is None:
        raise ToolchainError(f"--nvcc {path}: not a working nvcc; give the path of the nvcc program itself")
    return toolkit


def host_compiler() -> str | None:
    """Returns the C++ compiler that nvcc would use by default, or None if there is none."""
    if ccbin := os.environ.get("NVCC_CCBIN"):
        return shutil.which(os.path.join(ccbin, "g++") if os.path.isdir(ccbin) else ccbin)
    return shutil.which("g++") if shutil.which("gcc") else None
