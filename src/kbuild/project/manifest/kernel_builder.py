"""Reads the `build.toml` of Hugging Face's kernel-builder, with the defaults that the builder applies.

The builder leaves out a capability that a release does not have, so each entry's range is narrowed to match.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

from kbuild.cuda import gpus, releases
from kbuild.cuda.releases import Release, ReleaseSet
from kbuild.errors import near_misses
from kbuild.project.manifest import builder_capabilities
from kbuild.project.manifest.document import Document
from kbuild.project.manifest.model import Bound, Entry, Flags, Format, Incompatibility, Manifest, Source, as_path
from kbuild.project.manifest.spans import Pointer
from kbuild.project.manifest.validate import validate

_OLDEST_RELEASE = Release(12, 6)  # that kernel-builder builds with
_FLAGS_FOR_TORCH = (
    "-forward-unknown-to-host-compiler",
    "-DUSE_CUDA=1",
    "-DCUDA_KERNEL",
    "-DENABLE_FP8",
    "-DNDEBUG",
    # These two come with find_package(Torch).
    "--expt-relaxed-constexpr",
    "--expt-extended-lambda",
)
_FLAGS_FOR_TVM_FFI = ("-forward-unknown-to-host-compiler", "-DCUDA_KERNEL", "-DNDEBUG")
_DROPPED_BEFORE_12_8 = "-static-global-template-stub"
# Every source of a PyTorch extension has this folder on its include path.
_COMMON_FOLDER = "csrc"
_KEYS = ("backend", "cuda-capabilities", "cuda-flags", "cuda-minver", "cxx-flags", "depends", "include", "src")
_DEPENDENCY = re.compile(r"torch|cutlass_\d+_\d+|sycl_tla|metal-cpp")
_REJECTS = "builder-rejects"


def _general_bound(data: Mapping[str, Any], key: str) -> Bound | None:
    """Returns the package's `minver` or `maxver`, which is spelled `general.cuda-KEY` or `general.cuda.KEY`."""
    general = data["general"]
    if f"cuda-{key}" in general:
        return Bound.from_value(general[f"cuda-{key}"], ("general", f"cuda-{key}"))
    if key in general.get("cuda", {}):
        return Bound.from_value(general["cuda"][key], ("general", "cuda", key))
    return None


def _builders_flags(data: Mapping[str, Any]) -> list[str]:
    """Returns the flags that kernel-builder adds to every CUDA source of the package."""
    name = re.sub(r"\W", "_", data["general"].get("name", "kernel"))
    if "tvm-ffi" in data:
        return [*_FLAGS_FOR_TVM_FFI, f"-DTVM_FFI_EXTENSION_NAME=_{name}"]
    flags = [*_FLAGS_FOR_TORCH, f"-DTORCH_EXTENSION_NAME=_{name}"]
    stable_abi = data.get("torch", {}).get("stable-abi")
    if isinstance(stable_abi, dict):
        stable_abi = stable_abi.get("cuda")
    if abi := releases.parse(str(stable_abi)):
        flags.append(f"-DTORCH_TARGET_VERSION=0x{abi.major:02x}{abi.minor:02x}000000000000")
    return flags


class _Kernel:
    """Reads one `[kernel.NAME]` table for CUDA. The builder makes a single CMake target of all such tables."""

    def __init__(self, document: Document, name: str) -> None:
        self._document = document
        self._name = name
        self._at: Pointer = ("kernel", name)
        self._table = document.data["kernel"][name]
        self._capabilities = self._table.get("cuda-capabilities", ())
        self._built_on = builder_capabilities.built_on(self._capabilities)
        self._floor = self._read_floor()
        self._ceiling = _general_bound(document.data, "maxver")

    def _read_floor(self) -> Bound:
        """Returns the higher of the package's floor and the kernel's."""
        package_floor = _general_bound(self._document.data, "minver")
        if "cuda-minver" not in self._table:
            return package_floor or Bound(str(_OLDEST_RELEASE), ("general", "cuda", "minver"))
        floor = Bound.from_value(self._table["cuda-minver"], (*self._at, "cuda-minver"))
        if package_floor and package_floor.release and floor.release and package_floor.release > floor.release:
            # The bound keeps pointing at the kernel's value, because that is the one that `--fix` raises.
            return floor._replace(text=package_floor.text)
        return floor

    @property
    def _declared_range(self) -> ReleaseSet | None:
        """Returns the declared releases, or None if a bound is invalid. That error is reported on the entries."""
        floor = self._floor.release
        if not floor or not releases.exists(floor):
            return None
        if self._ceiling is None:
            return releases.between(floor, None)
        return releases.between(floor, self._ceiling.release) if self._ceiling.release else None

    def _bounds(self, arch: str) -> tuple[Bound, Bound | None] | None:
        """Returns the target's floor and ceiling, or None if the builder builds it on no declared release."""
        floor = self._floor
        ceiling = self._ceiling
        declared = self._declared_range
        if declared is None or floor.release is None:
            return floor, ceiling
        built_on = self._built_on[arch] & declared
        if not built_on:
            return None
        if built_on.oldest > floor.release:
            floor = floor._replace(text=str(built_on.oldest))
        newest_declared = ceiling.release if ceiling and ceiling.release else releases.known()[-1]
        if built_on.newest < newest_declared:
            ceiling = Bound(str(built_on.newest), (*self._at, "cuda-capabilities"))
        return floor, ceiling

    def _flags(self) -> Flags:
        unconditional = _builders_flags(self._document.data)
        since_12_8 = []
        for flag in self._table.get("cuda-flags", ()):
            for word in flag.split(";"):
                if _DROPPED_BEFORE_12_8 in word:
                    since_12_8.append(word)
                else:
                    unconditional.append(word)
        return Flags().plus(unconditional, [{"cuda": ">=12.8", "flags": since_12_8}])

    def _depends(self) -> tuple[tuple[str, Pointer], ...]:
        return tuple((name, (*self._at, "depends", index)) for index, name in enumerate(self._table.get("depends", ())))

    def _shared_dependencies(self) -> tuple[str, ...]:
        """Returns the package's framework, and the kernel's CUTLASS. If it names none, it gets another kernel's."""
        data = self._document.data
        frameworks = sorted(data.keys() & {"torch", "tvm-ffi"})
        names: list[str] = []
        for table in (self._table, *data["kernel"].values()):
            names += table.get("depends", ())
        cutlass_names = [name for name in names if name.startswith("cutlass")]
        return (*frameworks, *cutlass_names[:1])

    def entries(self, common_dirs: tuple[str, ...]) -> Iterator[Entry]:
        """Yields an entry for each target that the builder builds, if the kernel has a `.cu` source."""
        sources = [
            Source(as_path(path), (*self._at, "src", index))
            for index, path in enumerate(self._table["src"])
            if path.lower().endswith(".cu")
        ]
        if not sources:
            return
        flags = self._flags()
        with_ptx = builder_capabilities.targets_with_ptx(self._capabilities)
        for arch in self._built_on:
            if bounds := self._bounds(arch):
                floor, ceiling = bounds
                yield Entry(
                    manifest=self._document.path,
                    name=f"{self._name}_{arch}",
                    arch=arch,
                    sources=tuple(sources),
                    flags=flags,
                    include_dirs=tuple(dict.fromkeys((*map(as_path, self._table.get("include", ())), *common_dirs))),
                    min_cuda=floor,
                    max_cuda=ceiling,
                    at=self._at,
                    library=f"aot/{self._name}_{arch}.so",
                    link_flags=("-lcudart",),
                    depends=self._depends(),
                    shared_dependencies=self._shared_dependencies(),
                    asks_for_ptx=arch in with_ptx,
                    has_complete_flags=True,
                )

    def _capability_problems(self) -> Iterator[Incompatibility]:
        """Yields misspelt capabilities, and the declared releases on which the builder has nothing to build."""
        at = (*self._at, "cuda-capabilities")
        for index, capability in enumerate(self._capabilities):
            if not builder_capabilities.SPELLING.fullmatch(capability):
                message = f"kernel-builder does not read {capability!r} as a capability"
                yield Incompatibility(_REJECTS, (*at, index), message, 'write one such as "9.0", "9.0a" or "9.0+PTX"')
        declared = self._declared_range
        if not declared:
            return
        working = declared & releases.union(self._built_on.values())
        failing = declared - working
        if not failing:
            return
        message = f"kernel-builder stops on CUDA {failing}, where it offers none of the capabilities of {self._name}"
        if working and working.oldest > failing.newest:
            fix = f'give the kernel cuda-minver = "{working.oldest}"'
        else:
            fix = "list one of " + ", ".join(
                map(gpus.format_capability, builder_capabilities.offered_gpus(failing.oldest))
            )
        yield Incompatibility(_REJECTS, at, message, fix)

    def _key_problems(self) -> Iterator[Incompatibility]:
        """Yields misspelt keys, missing keys and unknown dependencies.

        None is certain, because a project pins its own version of the builder, and a newer one may accept more.
        """
        for key in self._table.keys() - _KEYS:
            if suggestions := near_misses(key, _KEYS):
                message = f"kernel-builder refuses the key {key!r}"
                yield Incompatibility(_REJECTS, (*self._at, key), message, f"write {suggestions[0]}", is_certain=False)
        if "backends" in self._document.data["general"]:
            for key in ("backend", "depends"):
                if key not in self._table:
                    message = f"kernel-builder refuses a kernel without {key!r}"
                    yield Incompatibility(_REJECTS, self._at, message, "add it", is_certain=False)
        for index, name in enumerate(self._table.get("depends", ())):
            if not _DEPENDENCY.fullmatch(name):
                message = f"kernel-builder has no dependency {name!r}"
                fix = "write torch, or one such as cutlass_3_8"
                yield Incompatibility(_REJECTS, (*self._at, "depends", index), message, fix, is_certain=False)

    def incompatibilities(self) -> Iterator[Incompatibility]:
        yield from self._key_problems()
        yield from self._capability_problems()


def _cuda_kernels(document: Document) -> list[_Kernel]:
    tables = document.data.get("kernel", {})
    return [_Kernel(document, name) for name, table in tables.items() if table.get("backend", "cuda") == "cuda"]


def _incompatibilities(manifest: Manifest) -> Iterator[Incompatibility]:
    for kernel in _cuda_kernels(manifest.document):
        yield from kernel.incompatibilities()


FORMAT = Format(has_a_floor_for_each_target=False, find_incompatibilities=_incompatibilities)


def read(document: Document) -> Manifest:
    validate(document, "kernel-builder")
    common_folder = os.path.join(os.path.dirname(document.path), _COMMON_FOLDER)
    has_common_folder = "tvm-ffi" not in document.data and os.path.isdir(common_folder)
    common_dirs = (_COMMON_FOLDER,) if has_common_folder else ()
    entries = tuple(entry for kernel in _cuda_kernels(document) for entry in kernel.entries(common_dirs))
    return Manifest(document, entries, FORMAT, searched=(common_folder,))
