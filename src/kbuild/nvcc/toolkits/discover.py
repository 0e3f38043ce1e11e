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
    """CUDA 13 wheels share one folder; older ones have a folder each."""
    for folder in sorted((site / "nvidia").glob("cu[0-9][0-9]"), reverse=True):
        yield [folder]
    if parts := [site / "nvidia" / name for name in _SPLIT_WHEELS if (site / "nvidia" / name).is_dir()]:
        yield parts


def in_folder(folder: Path) -> Toolkit | None:
    """The toolkit in a folder that `install` filled."""
    roots = [folder / "conda"] if (folder / "conda").is_dir() else []
    roots += [root for group in _wheel_roots(folder / "wheels") for root in group]
    return assemble(roots, "kbuild") if roots else None


def installed() -> list[Toolkit]:
    """The toolkits in kbuild's own folder, newest first."""
    folders = [folder for folder in toolchain_dir().glob("*") if releases.parse(folder.name)]
    folders.sort(key=lambda folder: releases.named(folder.name), reverse=True)
    return [toolkit for folder in folders if (toolkit := in_folder(folder))]


def _behind_wrapper(script: Path) -> Path:
    """The folder of the real nvcc that a script or a launcher starts."""
    printed = processes.ask([str(script), "--dryrun", "-E", "-x", "cu", os.devnull]).stderr
    folder = dryrun.variables_in(printed).get("_HERE_")
    return Path(folder).resolve() if folder else script.parent


def of_nvcc(nvcc: Path, origin: str) -> Toolkit | None:
    real = nvcc.resolve()
    if is_binary(real) and real.name == "nvcc":
        # nvcc looks for its profile beside the path it was started by, so a link to it would not work.
        return assemble([real.parent.parent], origin, real)
    return assemble([_behind_wrapper(nvcc.absolute()).parent], origin, nvcc.absolute())


def _conda_environments() -> list[Path]:
    """Those that conda, mamba and micromamba have registered, and those under their usual roots."""
    found: list[Path] = []
    with contextlib.suppress(OSError):
        found += map(Path, os.fsdecode(files.read_file(os.path.expanduser("~/.conda/environments.txt"))).splitlines())
    roots = [
        Path(root) for name in ("MAMBA_ROOT_PREFIX", "CONDA_ROOT", "CONDA_PREFIX") if (root := os.environ.get(name))
    ]
    if program := os.environ.get("CONDA_EXE"):
        roots.append(Path(program).parent.parent)
    homes = [root.parent if root.parent.name == "envs" else root / "envs" for root in roots]
    homes += map(Path, filter(None, os.environ.get("CONDA_ENVS_PATH", "").split(os.pathsep)))
    found += [*roots, *(prefix for home in homes for prefix in sorted(home.glob("*")))]
    return [prefix for prefix in dict.fromkeys(found) if prefix.is_absolute()]


def candidates() -> Iterator[Toolkit | None]:
    """One toolkit may turn up several times, as when a wrapper on PATH starts its nvcc."""
    looks_around = not os.environ.get("KBUILD_NO_SYSTEM_TOOLKITS")
    for site in packages.sites():
        yield from (assemble(roots, "pip") for roots in _wheel_roots(Path(site)))
    for variable in ("CUDA_HOME", "CUDA_PATH"):
        if home := os.environ.get(variable):
            yield assemble([Path(home).absolute()], variable)
    on_path = [Path(nvcc) for folder in os.get_exec_path() if folder and (nvcc := shutil.which("nvcc", path=folder))]
    yield from (of_nvcc(nvcc, "PATH") for nvcc in on_path[:1])
    if prefix := os.environ.get("CONDA_PREFIX"):
        yield assemble([Path(prefix)], "conda")
    for pattern in _SYSTEM_PATTERNS if looks_around else ():
        yield from (assemble([root], "system") for root in sorted(Path("/").glob(pattern), reverse=True))
    yield from installed()
    # Nobody chose these, so they come last.
    yield from (of_nvcc(nvcc, "PATH") for nvcc in on_path[1:])
    environments = _conda_environments() if looks_around else ()
    yield from (assemble([prefix], "conda") for prefix in environments if (prefix / "bin/nvcc").exists())


def discover() -> Iterator[Toolkit]:
    """Lazy, so that a caller who takes the first pays for no others."""
    seen = set()
    for toolkit in candidates():
        if toolkit and toolkit.root.resolve() not in seen:
            seen.add(toolkit.root.resolve())
            yield toolkit


def given_nvcc(path: str) -> Toolkit:
    nvcc = Path(shutil.which(path) or path)
    toolkit = of_nvcc(nvcc, "--nvcc") if nvcc.is_file() else None
    if toolkit is None:
        raise ToolchainError(f"--nvcc {path}: not a working nvcc; give the path of the nvcc program itself")
    return toolkit


def host_compiler() -> str | None:
    """The C++ compiler that nvcc would use by default, if there is one."""
    if chosen := os.environ.get("NVCC_CCBIN"):
        return shutil.which(os.path.join(chosen, "g++") if os.path.isdir(chosen) else chosen)
    return shutil.which("g++") if shutil.which("gcc") else None
