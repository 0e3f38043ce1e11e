"""Fetches the headers of the toolkit's libraries, such as cuBLAS, for one release when a source needs them."""

from __future__ import annotations

import itertools
import os
import tempfile
from collections.abc import Callable, Collection
from pathlib import Path

from kbuild.cuda.releases import Release
from kbuild.errors import ToolchainError
from kbuild.nvcc.toolkits.installers import pip_install
from kbuild.system.folders import toolchain_dir
from kbuild.system.locks import locked

# The extras of PyPI's cuda-toolkit, and what the names of their headers start with.
_LIBRARIES = {
    "cublas": ("cublas", "nvblas"),
    "cufft": ("cufft", "cudalibxt"),
    "curand": ("curand",),
    "cusolver": ("cusolver",),
    "cusparse": ("cusparse",),
    "npp": ("npp",),
    "nvjitlink": ("nvJitLink",),
    "nvjpeg": ("nvjpeg",),
    "nvml": ("nvml",),
    "nvrtc": ("nvrtc",),
    "nvtx": ("nvToolsExt", "nvtx3/", "nvtxw3/"),
    "profiler": ("cuda_profiler_api", "cudaProfiler"),
}
_PREFIXES = tuple(itertools.chain.from_iterable(_LIBRARIES.values()))


def library_of(header: str) -> str | None:
    """Returns the library that a header belongs to, or None."""
    if not header.startswith(_PREFIXES):
        return None
    return next(name for name, prefixes in _LIBRARIES.items() if header.startswith(prefixes))


def include_dir(release: Release) -> Path:
    return toolchain_dir() / "libraries" / str(release) / "include"


def has(release: Release, library: str) -> bool:
    """Tells whether the library's headers have been fetched for the release."""
    return (include_dir(release).parent / f"has-{library}").exists()


def install(release: Release, wanted: Collection[str], log: Callable[[str], object]) -> None:
    """Fetches the libraries that the release lacks. The wheels are large, so only their headers are kept."""
    folder = include_dir(release)
    folder.mkdir(parents=True, exist_ok=True)
    with locked(folder.parent / ".lock"):
        missing = sorted(library for library in wanted if not has(release, library))
        if not missing:
            return
        log(f"fetching the headers of {', '.join(missing)} for CUDA {release}")
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            if problem := pip_install(Path(scratch), [f"cuda-toolkit[{','.join(missing)}]=={release}.*"]):
                raise ToolchainError(f"pip could not fetch {', '.join(missing)} for CUDA {release}:\n{problem}")
            for include in Path(scratch).glob("nvidia/*/include"):
                for path in include.rglob("*"):
                    name = path.relative_to(include).as_posix()
                    if path.is_file() and library_of(name) in missing:
                        (folder / name).parent.mkdir(parents=True, exist_ok=True)
                        os.replace(path, folder / name)
        for library in missing:
            (folder.parent / f"has-{library}").touch()
