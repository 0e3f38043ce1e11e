"""What the generator needs beside the compilers: the libraries' headers, and real kernels to take `asm` from."""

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


def _downloaded(name: str, wanted: Sequence[str], unpack: Callable[[Path, Path], None]) -> Path:
    """A folder that `unpack` has filled from each file that pip downloads."""
    home = toolchain_dir() / "tablegen"
    home.mkdir(parents=True, exist_ok=True)
    with locked(home / f".{name}.lock"):
        if not (home / name).exists():
            with tempfile.TemporaryDirectory(dir=home) as scratch:
                archives, content = Path(scratch, "archives"), Path(scratch, "content")
                command = [sys.executable, "-m", "pip", "download", "-q", "--no-cache-dir", "--dest", str(archives)]
                done = subprocess.run([*command, *wanted], capture_output=True, text=True)
                if done.returncode:
                    raise ToolchainError(f"pip could not download {wanted[-1]}:\n{done.stderr[-1000:]}")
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
    """The include folder of a release's libraries. The wheels take about 1 GB, and their headers 10 MB."""
    wanted = ["--only-binary=:all:", f"cuda-toolkit[{_LIBRARIES}]=={release}.*"]
    return _downloaded(f"libraries-{release}", wanted, _unpack_headers)


def real_code() -> list[Path]:
    return [
        _downloaded("cutlass", ["--no-deps", _CUTLASS], _unpack_all),
        _downloaded("flashinfer", ["--no-deps", "--no-binary=flashinfer-python", _FLASHINFER], _unpack_all),
    ]
