"""Finds the CUDA libraries that binaries need, and that they neither come with nor require."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import NamedTuple

from kbuild.audit.model import Contents

# For each library, its package on PyPI less `nvidia-` and `-cu12`, and the extra of `cuda-toolkit` that brings that.
_PACKAGES = {
    "cudart": ("cuda-runtime", "cudart"),
    "cupti": ("cuda-cupti", "cupti"),
    "nvrtc": ("cuda-nvrtc", "nvrtc"),
    "nvToolsExt": ("nvtx", "nvtx"),
    "nvJitLink": ("nvjitlink", "nvjitlink"),
    "cusparseLt": ("cusparselt", None),
    **{name: (name, name) for name in ("cublas", "cufft", "cufile", "curand", "cusolver", "cusparse", "npp")},
    **{name: (name, name) for name in ("nvjpeg", "nvfatbin", "nvvm")},
    **{name: (name, None) for name in ("cudnn", "nccl", "nvshmem", "cudss")},
}
_LIBRARY = re.compile(rf"lib({'|'.join(_PACKAGES)})[\w-]*\.so(?:\.(\d{{1,3}}))?")
# The number in these libraries' names is CUDA's major version.
_NUMBERED_AS_CUDA = ("cudart", "cublas", "cupti", "nvrtc", "nvJitLink", "npp", "nvjpeg", "nvfatbin")
_REQUIREMENT = re.compile(r"([\w.-]+)\s*(?:\[([^\]]*)\])?\s*\(?(?:[=~]=\s*(\d{1,3}))?")
_FIRST_WITHOUT_SUFFIX = 13


class Missing(NamedTuple):
    library: str
    needed_by: list[str]
    required_instead: str  # the package that is required, and has another release's; empty if there is none


def _suppliers(library: str, requirements: list[str]) -> Iterator[tuple[str, int | None]]:
    """Yields the required packages that have some version of the library, each with its major version of CUDA."""
    package, extra = _PACKAGES[library]
    for requirement in filter(None, map(_REQUIREMENT.match, requirements)):
        name, extras = requirement[1].lower().replace("_", "-"), re.findall(r"[\w-]+", requirement[2] or "")
        if found := re.fullmatch(rf"nvidia-{package}(?:-cu(\d\d))?", name):
            yield name, int(found[1] or _FIRST_WITHOUT_SUFFIX)
        elif name == "cuda-toolkit" and (extra in extras or (extra and "all" in extras)):
            yield name, int(requirement[3]) if requirement[3] else None


def missing(contents: Contents) -> list[Missing]:
    found = []
    for name, needed_by in sorted(contents.needed.items()):
        library = _LIBRARY.match(name)
        if library is None or name in contents.held:
            continue
        major = int(library[2]) if library[2] and library[1] in _NUMBERED_AS_CUDA else None
        suppliers = dict(_suppliers(library[1], contents.requirements))
        if not any(major is None or supplied in (None, major) for supplied in suppliers.values()):
            found.append(Missing(name, needed_by, next(iter(suppliers), "")))
    return found
