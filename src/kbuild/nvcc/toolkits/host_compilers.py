"""Gets a g++ from conda-forge for an nvcc that cannot work with this machine's."""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Callable

from kbuild.cuda.releases import Release
from kbuild.errors import ToolchainError
from kbuild.nvcc.toolkits.installers import conda_create, conda_platform, conda_program
from kbuild.nvcc.toolkits.toolkit import Toolkit
from kbuild.system.folders import toolchain_dir
from kbuild.system.locks import locked


def installed_for(release: Release) -> str | None:
    """Returns the path of the g++ that kbuild installed for the release, or None."""
    link = toolchain_dir() / "hosts" / str(release)
    return next((str(program) for program in link.resolve().glob("bin/*-conda-linux-gnu-g++")), None)


def _newest_supported_gcc(toolkit: Toolkit) -> int:
    for header in (folder / "crt/host_config.h" for folder in toolkit.include_dirs):
        if header.is_file() and (limit := re.search(rb"#if __GNUC__ > (\d+)", header.read_bytes())):
            return int(limit[1])
    raise ToolchainError(f"{toolkit} does not say which g++ it needs; set NVCC_CCBIN to an older one")


def install(toolkit: Toolkit, log: Callable[[str], object]) -> None:
    """Installs the newest g++ that the toolkit supports. Releases that support the same g++ share one copy."""
    if (conda := conda_program()) is None:
        raise ToolchainError(f"CUDA {toolkit.release} needs an older g++; install micromamba, or set NVCC_CCBIN")
    version = _newest_supported_gcc(toolkit)
    home = toolchain_dir() / "hosts"
    folder = home / f"g++-{version}"
    link = home / str(toolkit.release)
    with locked(home / ".lock"):
        # A conda environment cannot be moved, so a release's link to it marks it as complete.
        if not any(path.resolve() == folder.resolve() for path in home.glob("*.*") if path.is_symlink()):
            log(f"installing g++ {version} for CUDA {toolkit.release} with {os.path.basename(conda)}")
            shutil.rmtree(folder, ignore_errors=True)
            if problem := conda_create(conda, folder, [f"gxx_impl_{conda_platform()}={version}"]):
                raise ToolchainError(f"conda-forge gave no g++ {version}:\n{problem}")
        link.unlink(missing_ok=True)
        link.symlink_to(folder.name)
