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
    names = (os.environ.get("MAMBA_EXE"), "micromamba", "mamba", os.environ.get("CONDA_EXE"), "conda")
    return next((found for name in names if name and (found := shutil.which(name))), None)


def run(command: list[str]) -> str | None:
    """Run an installer; on failure, return the end of what it said."""
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
    said = (done.stderr.strip() or done.stdout.strip()).splitlines()
    return None if done.returncode == 0 else "\n".join(said[-6:]) or f"exit status {done.returncode}"


def _pip_command() -> list[str]:
    install = ["install", "--quiet", "--no-compile", "--no-user"]
    if importlib.util.find_spec("pip"):
        return [sys.executable, "-m", "pip", *install]
    if uv := shutil.which("uv"):
        return [uv, "pip", "install", "--quiet", "--python", sys.executable]
    if pip := shutil.which("pip") or shutil.which("pip3"):
        return [pip, *install]  # NVIDIA's wheels are the same for every Python
    raise ToolchainError("installing a toolkit needs pip or uv; run `python -m ensurepip`")


def pip_install(folder: Path, wanted: Sequence[str]) -> str | None:
    return run([*_pip_command(), "--only-binary=:all:", "--target", str(folder), *wanted])


def conda_platform() -> str:
    return "linux-aarch64" if os.uname().machine == "aarch64" else "linux-64"


def conda_create(conda: str, folder: Path, packages: Sequence[str]) -> str | None:
    """Creates an environment from conda-forge alone.

    Other channels may have packages of the same names, or need a licence.
    """
    problem = run(
        [conda, "create", "--yes", "--prefix", str(folder), "--override-channels", "-c", "conda-forge", *packages]
    )
    if problem:
        shutil.rmtree(folder, ignore_errors=True)
    return problem
