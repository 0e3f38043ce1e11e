"""Installs toolkits, without root, into kbuild's own folder, through the user's pip and conda."""

from __future__ import annotations

import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

from kbuild.cuda import releases
from kbuild.cuda.releases import Release
from kbuild.errors import ToolchainError
from kbuild.nvcc.toolkits import libraries
from kbuild.nvcc.toolkits.discover import host_compiler, in_folder
from kbuild.nvcc.toolkits.installers import conda_create, conda_platform, conda_program, pip_install, run
from kbuild.nvcc.toolkits.toolkit import Toolkit
from kbuild.system.folders import toolchain_dir
from kbuild.system.locks import locked

_CONDA_PACKAGES = ("cuda-nvcc-tools", "cuda-nvcc-dev_{platform}", "cuda-cudart-dev", "cuda-cccl", "cuda-driver-dev")
_FIRST_WITH_NVCC_WHEEL = 13

Log = Callable[[str], object]


def _install_wheels(release: Release, folder: Path) -> None:
    if release.major >= _FIRST_WITH_NVCC_WHEEL:
        pip_arguments = [f"cuda-toolkit[nvcc,cudart,cccl,nvrtc,crt,nvvm]=={release}.*"]
    else:
        parts = ("nvcc", "nvrtc", "runtime", "cccl")
        pip_arguments = ["--no-deps", *(f"nvidia-cuda-{part}-cu{release.major}=={release}.*" for part in parts)]
    if problem := pip_install(folder, pip_arguments):
        raise ToolchainError(f"pip could not install CUDA {release}:\n{problem}")


def _install_conda(conda: str, release: Release, folder: Path) -> str | None:
    """Installs nvcc from conda-forge. Returns the end of conda's output on failure, and None on success."""
    packages = [f"cuda-version={release}", *(name.format(platform=conda_platform()) for name in _CONDA_PACKAGES)]
    return conda_create(conda, folder, packages)


def _verify(toolkit: Toolkit | None, release: Release) -> None:
    """Raises ToolchainError unless the tools are of the right release and can build an empty kernel."""
    if toolkit is None or toolkit.ptxas is None or toolkit.release != release:
        raise ToolchainError(f"the download holds no working CUDA {release}; nothing was installed")
    with tempfile.TemporaryDirectory() as scratch:
        module, kernel, output = (os.path.join(scratch, name) for name in ("k.ptx", "k.cu", "k.cubin"))
        Path(module).write_text(".version 7.0\n.target sm_80\n.address_size 64\n.entry k() { ret; }\n")
        Path(kernel).write_text("__global__ void k() {}\n")
        problem = run([str(toolkit.ptxas), "-arch=sm_90", module, "-o", output])
        if not problem and toolkit.nvcc and host_compiler():
            # Preprocessing finds the headers without asking an old nvcc to parse a new libstdc++.
            problem = run([str(toolkit.nvcc), "-allow-unsupported-compiler", "-E", kernel, "-o", output])
    if problem:
        raise ToolchainError(f"CUDA {release} does not work here, so it was not installed:\n{problem}")


def _replace_folder(source: Path, destination: Path) -> None:
    shutil.rmtree(destination, ignore_errors=True)
    os.rename(source, destination)


def install(release: Release, log: Log, *, nvcc: bool = True) -> Toolkit:
    """Installs a release, or adds nvcc to a partial install. With `nvcc=False`, the wheels are enough."""
    if not releases.exists(release):
        raise ToolchainError(f"there is no CUDA {release}; the next is {releases.nearest_known(release)}")
    home = toolchain_dir()
    destination = home / str(release)
    staging = home / f".{release}.partial"
    home.mkdir(parents=True, exist_ok=True)
    conda = conda_program() if nvcc and release.major < _FIRST_WITH_NVCC_WHEEL else None
    with locked(home / f".{release}.lock"):
        existing = in_folder(destination)
        if existing and (existing.nvcc or not conda):
            return existing
        # Each attempt has its own folder: the installer of a killed attempt may still be writing.
        shutil.rmtree(staging, ignore_errors=True)
        staging.mkdir(exist_ok=True)
        attempt = Path(tempfile.mkdtemp(dir=staging)) / "toolkit"
        try:
            if not existing:
                log(f"installing CUDA {release} with pip")
                _install_wheels(release, attempt / "wheels")
            if conda:
                log(f"installing nvcc {release} with {os.path.basename(conda)}")
                if problem := _install_conda(conda, release, attempt / "conda"):
                    log(f"conda-forge gave no nvcc {release}: {problem.splitlines()[-1].strip()}")
                    if existing:
                        return existing
            _verify(in_folder(attempt), release)
            if existing:
                _replace_folder(attempt / "conda", destination / "conda")
            else:
                _replace_folder(attempt, destination)
        finally:
            shutil.rmtree(staging, ignore_errors=True)
        toolkit = in_folder(destination)
    if toolkit is None:
        raise ToolchainError(f"CUDA {release} stopped working when it was moved to {destination}")
    return toolkit


def remove(release: Release) -> None:
    """Removes a release that kbuild installed, with the library headers that were fetched for it."""
    home = toolchain_dir()
    if not (home / str(release)).is_dir():
        raise ToolchainError(f"kbuild has not installed CUDA {release}; see `kbuild toolchain list`")
    with locked(home / f".{release}.lock"):
        # Move it aside first, so that an interrupted removal leaves no half toolkit in view.
        staging = home / f".{release}.partial"
        staging.mkdir(exist_ok=True)
        os.rename(home / str(release), Path(tempfile.mkdtemp(dir=staging)) / "toolkit")
        shutil.rmtree(staging, ignore_errors=True)
        shutil.rmtree(libraries.include_dir(release).parent, ignore_errors=True)
