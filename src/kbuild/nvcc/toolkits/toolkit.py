"""Describes one CUDA toolkit, or as much of one as is installed."""

from __future__ import annotations

import contextlib
import itertools
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from kbuild.cuda import releases
from kbuild.cuda.releases import Release
from kbuild.system import processes
from kbuild.system.memo import remembered


class Toolkit(NamedTuple):
    """Holds the paths of a toolkit's tools, headers and libraries. A tool that is not installed is None."""

    version: str  # with the patch level where the tools report one: "13.4.92"
    origin: str  # where it was found: "pip", "CUDA_HOME", "PATH", "conda", "system" or "kbuild"
    root: Path
    nvcc: Path | None
    ptxas: Path | None
    nvrtc: Path | None
    include_dirs: tuple[Path, ...]
    library_dirs: tuple[Path, ...]

    @property
    def release(self) -> Release:
        return releases.named(self.version)

    @property
    def tools(self) -> list[str]:
        """Returns the names of the tools that are installed."""
        present = {"nvcc": self.nvcc, "ptxas": self.ptxas, "nvrtc": self.nvrtc}
        return [name for name, path in present.items() if path]

    @property
    def has_cccl(self) -> bool:
        """Tells whether CCCL is there. PyTorch's wheels bring NVRTC without it, and cuda_bf16.h and others need it."""
        return any((folder / "nv/target").exists() for folder in self.include_dirs)

    @property
    def cudart_version(self) -> int:
        """Returns the runtime's version as the toolkit's headers define it."""
        for folder in self.include_dirs:
            with contextlib.suppress(OSError):
                header = (folder / "cuda_runtime_api.h").read_bytes()
                if match := re.search(rb"#define CUDART_VERSION\s+(\d+)", header):
                    return int(match[1])
        return self.release.major * 1000 + self.release.minor * 10

    @property
    def mismatch(self) -> str:
        """Returns a message if the compiler and the headers are of different releases, as pip can leave them.

        It is empty if they agree.
        """
        major, rest = divmod(self.cudart_version, 1000)
        headers = Release(major, rest // 10)
        if headers == self.release:
            return ""
        return (
            f"the compiler in {self.root} is of CUDA {self.release} and its headers are of {headers}; "
            f"`kbuild toolchain install {self.release}` gets a whole toolkit"
        )

    def __str__(self) -> str:
        return f"CUDA {self.version} ({self.origin}: {self.root})"


def tool_version(tool: Path) -> str | None:
    """Returns the version that `nvcc` or `ptxas` reports, or None if the tool does not run."""

    def ask() -> str | None:
        stdout = processes.run_quick_command([str(tool), "--version"]).stdout
        match = re.search(rb"release \d+\.\d+, V(\d+\.\d+\.\d+)", stdout)
        return match[1].decode() if match else None

    # A wrapper script can stay the same while the compiler behind it changes.
    return remembered("version", tool, ask) if is_binary(tool) else ask()


def is_binary(path: Path) -> bool:
    try:
        with open(path, "rb") as stream:
            return stream.read(4) == b"\x7fELF"
    except OSError:
        return False


def _first_file(roots: Iterable[Path], pattern: str) -> Path | None:
    for root in roots:
        for path in sorted(root.glob(pattern)):
            if path.is_file():
                return path
    return None


def _existing_dirs(roots: Iterable[Path], *names: str) -> list[Path]:
    folders = (root / name for root, name in itertools.product(roots, names))
    return [folder for folder in folders if folder.is_dir()]


def _with_target_dirs(roots: Iterable[Path]) -> list[Path]:
    folders = []
    for root in roots:
        folders += [root, *sorted(root.glob("targets/*-linux"))]
    return folders


def assemble(roots: list[Path], origin: str, nvcc: Path | None = None) -> Toolkit | None:
    """Returns the toolkit whose parts lie under `roots`, or None if no tool there reports a version.

    Wheels and conda spread one toolkit over several folders.
    """
    roots = _with_target_dirs(roots)
    nvcc = nvcc or _first_file(roots, "bin/nvcc")
    ptxas = _first_file(roots, "bin/ptxas")
    library_dirs = _existing_dirs(roots, "lib64", "lib")
    for root in roots:
        library_dirs += root.glob("lib/*-linux-gnu")
    include_dirs = _existing_dirs(roots, "include", "include/cccl")
    builtins = _first_file(library_dirs, "libnvrtc-builtins.so.*.*")
    nvrtc_version = ".".join(builtins.name.split(".")[2:4]) if builtins else None
    tool = nvcc or ptxas
    version = tool_version(tool) if tool else nvrtc_version
    if version is None or releases.parse(version) is None:
        return None
    nvrtc = None
    # Wheels can mix releases in one folder, and an NVRTC of another release is not this toolkit's.
    if builtins and nvrtc_version and releases.parse(nvrtc_version) == releases.parse(version):
        nvrtc = _first_file([builtins.parent], "libnvrtc.so.*")
    return Toolkit(version, origin, roots[0], nvcc, ptxas, nvrtc, tuple(include_dirs), tuple(library_dirs))
