"""The variables that let a build get to its compile commands on a machine with no GPU, or with no toolkit."""

from __future__ import annotations

import os
import shlex
import shutil
from collections.abc import Sequence
from pathlib import Path

from kbuild.cuda import releases
from kbuild.nvcc.toolkits import discover

_HOMES = ("CUDA_HOME", "CUDA_PATH", "CUDA_ROOT")


def of_arches(arches: Sequence[str]) -> dict[str, str]:
    """They take the place of the GPU that many builds ask about."""
    numbers = [arch.removeprefix("sm_") for arch in arches]
    dotted = (f"{digits[:-1]}.{digits[-1]}{name[len(digits) :]}" for name in numbers if (digits := name.rstrip("af")))
    return {"TORCH_CUDA_ARCH_LIST": ";".join(dotted), "CUDAARCHS": ";".join(numbers)} if arches else {}


def _users_nvcc() -> str | None:
    named = [*(os.path.join(os.environ[name], "bin/nvcc") for name in _HOMES if os.environ.get(name))]
    return next(filter(None, map(shutil.which, [*named, os.environ.get("CUDACXX", "nvcc"), "nvcc"])), None)


def _lay_out(home: Path) -> None:
    """A toolkit as builds expect one: whichever kbuild finds, or else an nvcc that only tells its version."""
    toolkit, release = next((one for one in discover.discover() if one.nvcc), None), releases.known()[-1]
    script = f"echo 'Cuda compilation tools, release {release}, V{release}.0'"
    (home / "bin").mkdir(parents=True)
    if toolkit:
        script = f'exec {shlex.quote(str(toolkit.nvcc))} "$@"'
        for runtime in [folder for folder in toolkit.include_dirs if (folder / "cuda_runtime.h").exists()][:1]:
            (home / "include").symlink_to(runtime)
        for folder in toolkit.library_dirs[:1]:
            (home / "lib").symlink_to(folder)
            (home / "lib64").symlink_to(folder)
    (home / "bin/nvcc").write_text(f"#!/bin/sh\n{script}\n")
    (home / "bin/nvcc").chmod(0o755)


def of_toolkit(placeholder: str) -> dict[str, str]:
    """Leads a build to the user's nvcc, or to one made at `placeholder`. Whatever the user has set stays."""
    nvcc = _users_nvcc()
    toolkit = discover.of_nvcc(Path(nvcc), "PATH") if nvcc else None
    home = toolkit.root if toolkit else Path(placeholder).parent.parent
    if not (nvcc and toolkit):
        _lay_out(home)
        nvcc = placeholder
    defaults = dict.fromkeys(_HOMES, str(home)) | dict.fromkeys(("CUDACXX", "NVCC"), nvcc)
    missing = {name: value for name, value in defaults.items() if not os.environ.get(name)}
    return missing | {"PATH": os.pathsep.join([*os.get_exec_path(), os.path.dirname(nvcc)])}
