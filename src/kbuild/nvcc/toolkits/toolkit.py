"""One CUDA toolkit, or as much of one as is installed."""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from kbuild.cuda import releases
from kbuild.cuda.releases import Release
from kbuild.system import processes
from kbuild.system.memo import remembered


@dataclass(frozen=True)
class Toolkit:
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
        present = {"nvcc": self.nvcc, "ptxas": self.ptxas, "nvrtc": self.nvrtc}
        return [name for name, path in present.items() if path]

    @property
    def has_cccl(self) -> bool:
        """PyTorch's wheels bring NVRTC without it, and headers such as cuda_bf16.h need it."""
        return any((folder / "nv/target").exists() for folder in self.include_dirs)

    @functools.cached_property
    def cudart_version(self) -> int:
        """Returns the runtime's version as the toolkit's headers define it."""
        for folder in self.include_dirs:
            with contextlib.suppress(OSError):
                if found := re.search(rb"#define CUDART_VERSION\s+(\d+)", (folder / "cuda_runtime_api.h").read_bytes()):
                    return int(found[1])
        return self.release.major * 1000 + self.release.minor * 10

    @property
    def mismatch(self) -> str:
        """pip can leave the compiler of one release beside the headers of another. Empty if they agree."""
        headers = Release(self.cudart_version // 1000, self.cudart_version % 1000 // 10)
        if headers == self.release:
            return ""
        return (
            f"the compiler in {self.root} is of CUDA {self.release} and its headers are of {headers}; "
            f"`kbuild toolchain install {self.release}` gets a whole toolkit"
        )

    def __str__(self) -> str:
        return f"CUDA {self.version} ({self.origin}: {self.root})"


def tool_version(tool: Path) -> str | None:
    """What `nvcc` or `ptxas` says its version is; None if it does not run."""

    def ask() -> str | None:
        said = processes.ask([str(tool), "--version"]).stdout
        match = re.search(rb"release \d+\.\d+, V(\d+\.\d+\.\d+)", said)
        return match[1].decode() if match else None

    # A wrapper script can stay the same while the compiler behind it changes.
    return remembered("version", tool, ask) if is_binary(tool) else ask()


def is_binary(path: Path) -> bool:
    try:
        with open(path, "rb") as stream:
            return stream.read(4) == b"\x7fELF"
    except OSError:
        return False


def _first(roots: Iterable[Path], pattern: str) -> Path | None:
    return next((path for root in roots for path in sorted(root.glob(pattern)) if path.is_file()), None)


def assemble(roots: list[Path], origin: str, nvcc: Path | None = None) -> Toolkit | None:
    """The toolkit whose parts lie under `roots`: wheels and conda spread one over several folders."""
    roots = [part for root in roots for part in (root, *sorted(root.glob("targets/*-linux")))]
    nvcc = nvcc or _first(roots, "bin/nvcc")
    ptxas = _first(roots, "bin/ptxas")
    library_dirs = [folder for root in roots for folder in (root / "lib64", root / "lib") if folder.is_dir()]
    library_dirs += [folder for root in roots for folder in root.glob("lib/*-linux-gnu")]
    include_dirs = [folder for root in roots for folder in (root / "include", root / "include/cccl") if folder.is_dir()]
    version = tool_version(tool) if (tool := nvcc or ptxas) else None
    builtins = _first(library_dirs, "libnvrtc-builtins.so.*.*")
    nvrtc_version = ".".join(builtins.name.split(".")[2:4]) if builtins else None
    version = version if tool else nvrtc_version
    if version is None or releases.parse(version) is None:
        return None
    nvrtc = None
    # Wheels can mix releases in one folder, and an NVRTC of another release is not this toolkit's.
    if builtins and nvrtc_version and releases.parse(nvrtc_version) == releases.parse(version):
        nvrtc = _first([builtins.parent], "libnvrtc.so.*")
    return Toolkit(version, origin, roots[0], nvcc, ptxas, nvrtc, tuple(include_dirs), tuple(library_dirs))
