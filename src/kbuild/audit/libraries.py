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
# From this major version of CUDA on, packages have no suffix such as `-cu12`.
_FIRST_WITHOUT_SUFFIX = 13


class MissingLibrary(NamedTuple):
    """Names a CUDA library that some files need, and that nothing supplies."""

    library: str
    needed_by: list[str]
    required_instead: str  # a required package that has the library of another release; empty if there is none


def _suppliers(library: str, requirements: list[str]) -> Iterator[tuple[str, int | None]]:
    """Yields the required packages that have some version of the library, each with its major version of CUDA."""
    package, extra = _PACKAGES[library]
    for requirement in filter(None, map(_REQUIREMENT.match, requirements)):
        name = requirement[1].lower().replace("_", "-")
        if match := re.fullmatch(rf"nvidia-{package}(?:-cu(\d\d))?", name):
            yield name, int(match[1] or _FIRST_WITHOUT_SUFFIX)
        elif name == "cuda-toolkit" and extra:
            extras = re.findall(r"[\w-]+", requirement[2] or "")
            if extra in extras or "all" in extras:
                yield name, int(requirement[3]) if requirement[3] else None


def missing(contents: Contents) -> list[MissingLibrary]:
    """Returns the CUDA libraries that are needed, and that neither a file nor a required package supplies."""
    missing_libraries = []
    for file_name, needed_by in sorted(contents.needed_libraries.items()):
        match = _LIBRARY.match(file_name)
        if match is None or file_name in contents.file_names:
            continue
        library, number = match.groups()
        needed_major = int(number) if number and library in _NUMBERED_AS_CUDA else None
        major_by_package = dict(_suppliers(library, contents.requirements))
        # A version that is not known, on either side, matches any.
        is_supplied = any(needed_major is None or major in (None, needed_major) for major in major_by_package.values())
        if not is_supplied:
            missing_libraries.append(MissingLibrary(file_name, needed_by, next(iter(major_by_package), "")))
    return missing_libraries
