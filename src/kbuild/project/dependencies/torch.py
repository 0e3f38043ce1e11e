"""Finds PyTorch, and models the macros that an extension's CUDA sources use from it."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator, Sequence

from kbuild.project.dependencies import packages
from kbuild.project.dependencies.dependency import Dependency
from kbuild.project.dependencies.python import PYBIND11, python
from kbuild.system import files

MARKER = "ATen/ATen.h"
# torch.utils.cpp_extension passes these before a project's own flags, which may take them back with -U.
EXTENSION_MACROS = (
    "-D__CUDA_NO_HALF_OPERATORS__",
    "-D__CUDA_NO_HALF_CONVERSIONS__",
    "-D__CUDA_NO_BFLOAT16_CONVERSIONS__",
    "-D__CUDA_NO_HALF2_OPERATORS__",
)
_FLOATS = ("double", "float")
_INTEGERS = ("unsigned char", "signed char", "int", "long", "short")
_FAMILIES = {
    "FLOATING_TYPES": _FLOATS,
    "FLOATING_TYPES_AND_HALF": (*_FLOATS, "at::Half"),
    "REDUCED_FLOATING_TYPES": ("at::Half", "at::BFloat16"),
    "INTEGRAL_TYPES": _INTEGERS,
    "ALL_TYPES": (*_INTEGERS, *_FLOATS),
}


def _dispatch_models() -> Iterator[str]:
    """Yields simplified definitions of the `AT_DISPATCH_*` macros.

    Each macro runs its lambda once for each type. For a type that is named by an enumerator, `scalar_t` is unknown.
    """
    yield "AT_DISPATCH_SWITCH(type, name, ...) { __VA_ARGS__ }"
    yield "AT_DISPATCH_CASE(type, ...) { using scalar_t = c10::impl::ScalarTypeToCPPTypeT<type>; __VA_ARGS__(); }"
    indexes = " ".join(f"{{ using index_t = {type_name}; __VA_ARGS__(); }}" for type_name in ("int", "long"))
    yield f"AT_DISPATCH_INDEX_TYPES(type, name, ...) {{ {indexes} }}"
    for family, type_names in _FAMILIES.items():
        cases = " ".join(f"{{ using scalar_t = {type_name}; __VA_ARGS__(); }}" for type_name in type_names)
        for count, suffix in enumerate(("", "_AND", "_AND2", "_AND3", "_AND4")):
            extra_parameters = "".join(f"extra{n}, " for n in range(count))
            extra_cases = "".join(f" AT_DISPATCH_CASE(extra{n}, __VA_ARGS__)" for n in range(count))
            yield f"AT_DISPATCH_CASE_{family}{suffix}({extra_parameters}...) {cases}{extra_cases}"
            yield f"AT_DISPATCH_{family}{suffix}({extra_parameters}type, name, ...) {{ {cases}{extra_cases} }}"


TORCH = Dependency(
    "torch",
    True,
    ("torch/", "ATen/", "c10/", "THC/", "caffe2/", *PYBIND11.headers),
    ("TORCH_", "AT_", "C10_", *PYBIND11.macros),
    "pip install torch",
    models=(
        *PYBIND11.models,
        *_dispatch_models(),
        "C10_HOST_DEVICE __host__ __device__",
        "C10_DEVICE __device__",
        "C10_HOST __host__",
        "C10_ALWAYS_INLINE inline",
        "C10_LAUNCH_BOUNDS_0",
        "C10_LAUNCH_BOUNDS_1(threads)",
        "C10_LAUNCH_BOUNDS_2(threads, blocks)",
        *(
            f"{name}(space, ...) void {name}_init_##space(torch::Library&)"
            for name in ("TORCH_LIBRARY", "TORCH_LIBRARY_IMPL", "TORCH_LIBRARY_FRAGMENT")
        ),
    ),
    brings=tuple(
        (name, "cuda.h")
        for name in (
            "ATen/cuda/CUDAContext.h",
            "c10/cuda/CUDAException.h",
            "c10/cuda/CUDAGuard.h",
            "c10/cuda/CUDAStream.h",
        )
    ),
    flags=("--expt-relaxed-constexpr",),
)


def describe_folders(folders: Sequence[str]) -> Dependency:
    """Describes the PyTorch in these folders. It reads the version and the C++ standard from the first folder."""
    include_dir = folders[0]
    dialect = ""
    version = None
    with contextlib.suppress(OSError):
        if match := re.search(rb"#error C\+\+(\d\d)", files.read_file(os.path.join(include_dir, MARKER))):
            dialect = f"c++{match[1].decode()}"
    api = os.path.join(include_dir, "torch", "csrc", "api", "include")
    for header in (
        os.path.join(include_dir, "torch", "headeronly", "version.h"),
        os.path.join(api, "torch", "version.h"),
    ):
        with contextlib.suppress(OSError):
            parts = re.findall(rb"#define TORCH_VERSION_(?:MAJOR|MINOR|PATCH) (\d+)", files.read_file(header))
            version = version or b".".join(parts).decode() or None
    include_dirs = tuple(dict.fromkeys((*folders, api, *python().include_dirs)))
    usual_dialect = packages.dialect_named_in(os.path.join(os.path.dirname(include_dir), "utils", "cpp_extension.py"))
    return TORCH._replace(include_dirs=include_dirs, version=version, dialect=dialect, usual_dialect=usual_dialect)


def installed() -> Dependency:
    """Finds PyTorch in the user's Python environment."""
    package = packages.find("torch", f"torch/include/{MARKER}")
    if package is None:
        return TORCH
    site, _ = package
    return describe_folders([os.path.join(site, "torch", "include")])
