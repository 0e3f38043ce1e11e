"""Runs the user's pip and conda, with the user's own settings."""

from __future__ import annotations

import importlib.util
import os
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from kbuild.errors import ToolchainError


def conda_program() -> str | None:
    """Returns the path of micromamba, mamba or conda, or None if none of them is installed."""
    for name in (os.environ.get("MAMBA_EXE"), "micromamba", "mamba", os.environ.get("CONDA_EXE"), "conda"):
        if name and (path := shutil.which(name)):
            return path
    return None


def run(command: list[str]) -> str | None:
    """Runs an installer. Returns the last lines of its output on failure, and None on success."""
    process = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
    if process.returncode == 0:
        return None
    lines = (process.stderr.strip() or process.stdout.strip()).splitlines()
    return "\n".join(lines[-6:]) or f"exit status {process.returncode}"


def _pip_command() -> list[str]:
    install = ["install", "--quiet", "--no-compile", "--no-user"]
    if importlib.util.find_spec("pip"):
        return [sys.executable, "-m", "pip", *install]
    if uv := shutil.which("uv"):
        return [uv, "pip", "install", "--quiet", "--python", sys.executable]
    if pip := shutil.which("pip") or shutil.which("pip3"):
        return [pip, *install]  # NVIDIA's wheels are the same for every Python
    raise ToolchainError("installing a toolkit needs pip or uv; run `python -m ensurepip`")


def pip_install(folder: Path, arguments: Sequence[str]) -> str | None:
    """Installs wheels into the folder. Returns the end of pip's output on failure, and None on success."""
    return run([*_pip_command(), "--only-binary=:all:", "--target", str(folder), *arguments])


def conda_platform() -> str:
    return "linux-aarch64" if os.uname().machine == "aarch64" else "linux-64"


def conda_create(conda: str, folder: Path, packages: Sequence[str]) -> str | None:
    """Creates an environment. Returns the end of conda's output on failure, and None on success.

    It uses conda-forge alone, since other channels may have packages of the same names, or need a licence.
    """
    problem = run(
        [conda, "create", "--yes", "--prefix", str(folder), "--override-channels", "-c", "conda-forge", *packages]
    )
    if problem:
        shutil.rmtree(folder, ignore_errors=True)
    return problem
