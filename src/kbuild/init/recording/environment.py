"""Chooses the variables that let a build get to its compile commands on a machine with no GPU, or with no toolkit."""

from __future__ import annotations

import os
import shlex
import shutil
from collections.abc import Sequence
from pathlib import Path

from kbuild.cuda import releases
from kbuild.nvcc.toolkits import discover

_HOME_VARIABLES = ("CUDA_HOME", "CUDA_PATH", "CUDA_ROOT")


def arch_variables(arches: Sequence[str]) -> dict[str, str]:
    """Returns the variables that name the targets. They take the place of the GPU that many builds ask about."""
    if not arches:
        return {}
    numbers = [arch.removeprefix("sm_") for arch in arches]
    dotted_numbers = []  # such as 9.0a for 90a
    for number in numbers:
        if digits := number.rstrip("af"):
            suffix = number[len(digits) :]
            dotted_numbers.append(f"{digits[:-1]}.{digits[-1]}{suffix}")
    return {"TORCH_CUDA_ARCH_LIST": ";".join(dotted_numbers), "CUDAARCHS": ";".join(numbers)}


def _users_nvcc() -> str | None:
    """Returns the nvcc that the user's variables or PATH lead to."""
    candidates = [os.path.join(os.environ[name], "bin/nvcc") for name in _HOME_VARIABLES if os.environ.get(name)]
    candidates += [os.environ.get("CUDACXX", "nvcc"), "nvcc"]
    return next(filter(None, map(shutil.which, candidates)), None)


def _make_placeholder_toolkit(home: Path) -> None:
    """Lays out a toolkit as builds expect one: whichever kbuild finds, or else an nvcc that only prints its version."""
    toolkit = next((toolkit for toolkit in discover.discover() if toolkit.nvcc), None)
    (home / "bin").mkdir(parents=True)
    if toolkit:
        script = f'exec {shlex.quote(str(toolkit.nvcc))} "$@"'
        runtime_dirs = [folder for folder in toolkit.include_dirs if (folder / "cuda_runtime.h").exists()]
        if runtime_dirs:
            (home / "include").symlink_to(runtime_dirs[0])
        if toolkit.library_dirs:
            (home / "lib").symlink_to(toolkit.library_dirs[0])
            (home / "lib64").symlink_to(toolkit.library_dirs[0])
    else:
        release = releases.known()[-1]
        script = f"echo 'Cuda compilation tools, release {release}, V{release}.0'"
    (home / "bin/nvcc").write_text(f"#!/bin/sh\n{script}\n")
    (home / "bin/nvcc").chmod(0o755)


def toolkit_variables(placeholder: str) -> dict[str, str]:
    """Returns the variables that lead a build to the user's nvcc, or else to one that this makes at `placeholder`.

    A variable that the user has set keeps its value.
    """
    nvcc = _users_nvcc()
    toolkit = discover.toolkit_of_nvcc(Path(nvcc), "PATH") if nvcc else None
    home = toolkit.root if toolkit else Path(placeholder).parent.parent
    if not (nvcc and toolkit):
        _make_placeholder_toolkit(home)
        nvcc = placeholder
    defaults = dict.fromkeys(_HOME_VARIABLES, str(home)) | dict.fromkeys(("CUDACXX", "NVCC"), nvcc)
    variables = {name: value for name, value in defaults.items() if not os.environ.get(name)}
    return variables | {"PATH": os.pathsep.join([*os.get_exec_path(), os.path.dirname(nvcc)])}
