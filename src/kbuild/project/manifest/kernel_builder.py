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
from kbuild.project.manifest.model import Bound, Entry, Flags, Format, Manifest, Objection, Source, as_path
from kbuild.project.manifest.spans import Pointer
from kbuild.project.manifest.validate import validate

_OLDEST = Release(12, 6)  # that it builds with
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


def _general(data: Mapping[str, Any], key: str) -> Bound | None:
    general = data["general"]
    if f"cuda-{key}" in general:
        return Bound.of(general[f"cuda-{key}"], ("general", f"cuda-{key}"))
    return Bound.of(general["cuda"][key], ("general", "cuda", key)) if key in general.get("cuda", {}) else None


def _builders_flags(data: Mapping[str, Any]) -> list[str]:
    name = re.sub(r"\W", "_", data["general"].get("name", "kernel"))
    if "tvm-ffi" in data:
        return [*_FLAGS_FOR_TVM_FFI, f"-DTVM_FFI_EXTENSION_NAME=_{name}"]
    flags = [*_FLAGS_FOR_TORCH, f"-DTORCH_EXTENSION_NAME=_{name}"]
    stable = data.get("torch", {}).get("stable-abi")
    if abi := releases.parse(str(stable.get("cuda") if isinstance(stable, dict) else stable)):
        flags.append(f"-DTORCH_TARGET_VERSION=0x{abi.major:02x}{abi.minor:02x}000000000000")
    return flags


class _Kernel:
    """One `[kernel.NAME]` table for CUDA. The builder makes a single CMake target of them all."""

    def __init__(self, document: Document, name: str) -> None:
        self._document = document
        self._name = name
        self._at: Pointer = ("kernel", name)
        self._table = document.data["kernel"][name]
        self._capabilities = self._table.get("cuda-capabilities", ())
        self._built_on = builder_capabilities.built_on(self._capabilities)
        self._floor, self._ceiling = self._lowest(), _general(document.data, "maxver")

    def _lowest(self) -> Bound:
        common = _general(self._document.data, "minver")
        if "cuda-minver" not in self._table:
            return common or Bound(str(_OLDEST), ("general", "cuda", "minver"))
        own = Bound.of(self._table["cuda-minver"], (*self._at, "cuda-minver"))
        # The higher of the two holds. It is the kernel's own that `--fix` raises.
        is_overruled = common and common.release and own.release and common.release > own.release
        return own._replace(text=common.text) if common and is_overruled else own

    @property
    def _range(self) -> ReleaseSet | None:
        """None if a bound is no release, which is reported of its entries."""
        floor, ceiling = self._floor.release, self._ceiling
        if floor and releases.exists(floor) and (ceiling is None or ceiling.release):
            return releases.between(floor, ceiling and ceiling.release)
        return None

    def _bounds(self, arch: str) -> tuple[Bound, Bound | None] | None:
        """None if the builder builds it on no release of the kernel's range."""
        floor, ceiling = self._floor, self._ceiling
        if (declared := self._range) is None or floor.release is None:
            return floor, ceiling
        if not (built := self._built_on[arch] & declared):
            return None
        if built.oldest > floor.release:
            floor = floor._replace(text=str(built.oldest))
        if built.newest < (ceiling.release if ceiling and ceiling.release else releases.known()[-1]):
            ceiling = Bound(str(built.newest), (*self._at, "cuda-capabilities"))
        return floor, ceiling

    def _flags(self) -> Flags:
        own = [word for flag in self._table.get("cuda-flags", ()) for word in flag.split(";")]
        newer = [word for word in own if _DROPPED_BEFORE_12_8 in word]
        always = [*_builders_flags(self._document.data), *(word for word in own if word not in newer)]
        return Flags().plus(always, [{"cuda": ">=12.8", "flags": newer}])

    def _depends(self) -> tuple[tuple[str, Pointer], ...]:
        return tuple((name, (*self._at, "depends", index)) for index, name in enumerate(self._table.get("depends", ())))

    def _shares(self) -> tuple[str, ...]:
        """The framework, and another kernel's CUTLASS if it names none."""
        data = self._document.data
        named = (name for table in (self._table, *data["kernel"].values()) for name in table.get("depends", ()))
        cutlass = [name for name in named if name.startswith("cutlass")][:1]
        return (*sorted(data.keys() & {"torch", "tvm-ffi"}), *cutlass)

    def entries(self, common_dirs: tuple[str, ...]) -> Iterator[Entry]:
        listed = enumerate(self._table["src"])
        sources = [Source(as_path(path), (*self._at, "src", n)) for n, path in listed if path.lower().endswith(".cu")]
        flags, with_ptx = self._flags(), builder_capabilities.embedding_ptx(self._capabilities)
        for arch in self._built_on if sources else ():
            if bounds := self._bounds(arch):
                yield Entry(
                    manifest=self._document.path,
                    name=f"{self._name}_{arch}",
                    arch=arch,
                    sources=tuple(sources),
                    flags=flags,
                    include_dirs=tuple(dict.fromkeys((*map(as_path, self._table.get("include", ())), *common_dirs))),
                    min_cuda=bounds[0],
                    max_cuda=bounds[1],
                    at=self._at,
                    library=f"aot/{self._name}_{arch}.so",
                    link_flags=("-lcudart",),
                    depends=self._depends(),
                    shares=self._shares(),
                    asks_for_ptx=arch in with_ptx,
                    has_its_builds_flags=True,
                )

    def _of_capabilities(self) -> Iterator[Objection]:
        at = (*self._at, "cuda-capabilities")
        for index, spelled in enumerate(self._capabilities):
            if not builder_capabilities.SPELLING.fullmatch(spelled):
                message = f"kernel-builder does not read {spelled!r} as a capability"
                yield Objection(_REJECTS, (*at, index), message, 'write one such as "9.0", "9.0a" or "9.0+PTX"')
        served = releases.union(self._built_on.values())
        if self._range and (empty := self._range - served):
            message = f"kernel-builder stops on CUDA {empty}, where it offers none of the capabilities of {self._name}"
            fix = "list one of " + ", ".join(map(gpus.spelled, builder_capabilities.offered(empty.oldest)))
            if (left := self._range & served) and left.oldest > empty.newest:
                fix = f'give the kernel cuda-minver = "{left.oldest}"'
            yield Objection(_REJECTS, at, message, fix)

    def _of_keys(self) -> Iterator[Objection]:
        """A project pins its builder, and a newer one may know more, so these are doubts."""
        for key in self._table.keys() - _KEYS:
            for meant in near_misses(key, _KEYS)[:1]:
                message = f"kernel-builder refuses the key {key!r}"
                yield Objection(_REJECTS, (*self._at, key), message, f"write {meant}", is_certain=False)
        for key in ("backend", "depends") if "backends" in self._document.data["general"] else ():
            if key not in self._table:
                message = f"kernel-builder refuses a kernel without {key!r}"
                yield Objection(_REJECTS, self._at, message, "add it", is_certain=False)
        for index, name in enumerate(self._table.get("depends", ())):
            if not _DEPENDENCY.fullmatch(name):
                message, fix = f"kernel-builder has no dependency {name!r}", "write torch, or one such as cutlass_3_8"
                yield Objection(_REJECTS, (*self._at, "depends", index), message, fix, is_certain=False)

    def objections(self) -> Iterator[Objection]:
        yield from self._of_keys()
        yield from self._of_capabilities()


def _kernels(document: Document) -> list[_Kernel]:
    tables = document.data.get("kernel", {})
    return [_Kernel(document, name) for name, table in tables.items() if table.get("backend", "cuda") == "cuda"]


def _objections(manifest: Manifest) -> Iterator[Objection]:
    return (objection for kernel in _kernels(manifest.document) for objection in kernel.objections())


FORMAT = Format(has_a_floor_for_each_target=False, objections=_objections)


def read(document: Document) -> Manifest:
    validate(document, "kernel-builder")
    common = os.path.join(os.path.dirname(document.path), _COMMON_FOLDER)
    common_dirs = (_COMMON_FOLDER,) if "tvm-ffi" not in document.data and os.path.isdir(common) else ()
    entries = tuple(entry for kernel in _kernels(document) for entry in kernel.entries(common_dirs))
    return Manifest(document, entries, FORMAT, searched=(common,))
