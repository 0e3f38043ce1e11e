"""Downloads what the generators need beside the compilers: the libraries' headers, and real code with inline `asm`."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
import zipfile
from collections.abc import Callable, Sequence
from pathlib import Path

from kbuild.cuda.releases import Release
from kbuild.errors import ToolchainError
from kbuild.system.folders import toolchain_dir
from kbuild.system.locks import locked

_LIBRARIES = "cublas,curand,cufft,cusparse,cusolver,nvtx,nvml,profiler,nvrtc"
_CUTLASS = "nvidia-cutlass==4.2.0.0"
_FLASHINFER = "flashinfer-python==0.7.4"


def _downloaded(name: str, pip_arguments: Sequence[str], unpack: Callable[[Path, Path], None]) -> Path:
    """Returns the folder `name`. If it is missing, pip downloads the files and `unpack` fills it from each."""
    home = toolchain_dir() / "tablegen"
    home.mkdir(parents=True, exist_ok=True)
    with locked(home / f".{name}.lock"):
        if not (home / name).exists():
            with tempfile.TemporaryDirectory(dir=home) as scratch:
                archives = Path(scratch, "archives")
                content = Path(scratch, "content")
                command = [sys.executable, "-m", "pip", "download", "-q", "--no-cache-dir", "--dest", str(archives)]
                process = subprocess.run([*command, *pip_arguments], capture_output=True, text=True)
                if process.returncode:
                    raise ToolchainError(f"pip could not download {pip_arguments[-1]}:\n{process.stderr[-1000:]}")
                for archive in sorted(archives.iterdir()):
                    unpack(archive, content)
                os.rename(content, home / name)
    return home / name


def _unpack_headers(wheel: Path, folder: Path) -> None:
    if re.match(r"nvidia_(?:cuda_(?:runtime|cccl|crt|nvcc)|nvvm)", wheel.name):
        return  # a library may depend on the toolkit itself
    with zipfile.ZipFile(wheel) as archive:
        for member in archive.namelist():
            name = member.partition("/include/")[2]
            if name and not name.endswith(("/", ".py")) and ".." not in name:
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (folder / name).write_bytes(archive.read(member))


def _unpack_all(archive: Path, folder: Path) -> None:
    if archive.suffix == ".whl":
        shutil.unpack_archive(archive, folder, "zip")
    else:
        with tarfile.open(archive) as opened:
            opened.extractall(folder, filter="data")


def library_headers(release: Release) -> Path:
    """Returns the include folder of a release's libraries. The wheels take about 1 GB, and their headers 10 MB."""
    pip_arguments = ["--only-binary=:all:", f"cuda-toolkit[{_LIBRARIES}]=={release}.*"]
    return _downloaded(f"libraries-{release}", pip_arguments, _unpack_headers)


def real_code() -> list[Path]:
    """Returns the folders of the pinned CUTLASS and FlashInfer sources."""
    return [
        _downloaded("cutlass", ["--no-deps", _CUTLASS], _unpack_all),
        _downloaded("flashinfer", ["--no-deps", "--no-binary=flashinfer-python", _FLASHINFER], _unpack_all),
    ]
