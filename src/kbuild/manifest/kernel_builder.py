"""Reads the `build.toml` of Hugging Face's kernel-builder, with the defaults that the builder applies.

The builder leaves out a capability that a release does not have, so each entry's range is narrowed to match.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import Any

from kbuild.cuda import releases, targets
from kbuild.cuda.releases import Release, ReleaseSet
from kbuild.manifest.document import Document
from kbuild.manifest.model import Bound, Entry, Flags, Format, Manifest, Source, as_path
from kbuild.manifest.spans import Pointer
from kbuild.manifest.validate import validate

# The oldest release that it builds with, and from which release on it builds for which capabilities.
_OLDEST = Release(12, 6)
_OFFERED = (
    (Release(0, 0), (70, 72, 75, 80, 86, 87, 89, 90)),
    (Release(12, 8), (70, 72, 75, 80, 86, 87, 89, 90, 100, 101, 120)),
    (Release(13, 0), (75, 80, 86, 87, 89, 90, 100, 110, 120, 121)),
)
_FLAGS = (
    "-forward-unknown-to-host-compiler",
    "-DUSE_CUDA=1",
    "-DCUDA_KERNEL",
    "-DENABLE_FP8",
    "-DNDEBUG",
    # These two come with find_package(Torch).
    "--expt-relaxed-constexpr",
    "--expt-extended-lambda",
)
_DROPPED_BEFORE_12_8 = "-static-global-template-stub"


def _built_on(arch: str, listed: list[str]) -> ReleaseSet:
    """A plain capability also serves the offered ones above it, up to the next that is listed in its generation."""
    target = targets.parse(arch)
    if target is None:
        return releases.everything()
    later = (
        other.number
        for other in map(targets.parse, listed)
        if other and not other.suffix and other.number > target.number
    )
    end = target.number + 1 if target.suffix else min([target.number // 10 * 10 + 10, *later])
    offered = {
        release: next(numbers for first, numbers in reversed(_OFFERED) if release >= first)
        for release in releases.known()
    }
    return releases.set_of(
        r for r, numbers in offered.items() if any(target.number <= number < end for number in numbers)
    )


def _general(data: Mapping[str, Any], key: str) -> Bound | None:
    general = data["general"]
    if f"cuda-{key}" in general:
        return Bound.of(general[f"cuda-{key}"], ("general", f"cuda-{key}"))
    return Bound.of(general["cuda"][key], ("general", "cuda", key)) if key in general.get("cuda", {}) else None


def _flags(data: Mapping[str, Any], kernel: Mapping[str, Any]) -> Flags:
    own = [word for flag in kernel.get("cuda-flags", ()) for word in flag.split(";")]
    name = re.sub(r"\W", "_", data["general"].get("name", "kernel"))
    macros = [f"-DTORCH_EXTENSION_NAME=_{name}"]
    stable = data.get("torch", {}).get("stable-abi")
    if abi := releases.parse(str(stable.get("cuda") if isinstance(stable, dict) else stable)):
        macros.append(f"-DTORCH_TARGET_VERSION=0x{abi.major:02x}{abi.minor:02x}000000000000")
    newer = [word for word in own if _DROPPED_BEFORE_12_8 in word]
    return Flags().plus(
        [*_FLAGS, *macros, *(word for word in own if word not in newer)], [{"cuda": ">=12.8", "flags": newer}]
    )


def _entries(document: Document, name: str) -> Iterator[Entry]:
    data, at = document.data, ("kernel", name)
    kernel = data["kernel"][name]
    sources = tuple(
        Source(as_path(path), (*at, "src", n)) for n, path in enumerate(kernel["src"]) if path.lower().endswith(".cu")
    )
    if kernel.get("backend", "cuda") != "cuda" or not sources:
        return
    floor, ceiling = _general(data, "minver"), _general(data, "maxver")
    if "cuda-minver" in kernel:
        own = Bound.of(kernel["cuda-minver"], (*at, "cuda-minver"))
        # The higher of the two holds. It is the kernel's own that `--fix` raises.
        floor = (
            own._replace(text=floor.text)
            if floor and floor.release and own.release and floor.release > own.release
            else own
        )
    floor = floor or Bound(str(_OLDEST), ("general", "cuda", "minver"))
    default = sorted({number for _, numbers in _OFFERED for number in numbers})
    arches = list(dict.fromkeys(map(targets.normalise, kernel.get("cuda-capabilities") or map(str, default))))
    depends: list[tuple[str, Pointer]] = [(one, (*at, "depends", n)) for n, one in enumerate(kernel.get("depends", ()))]
    for arch in arches:
        low, high = floor, ceiling
        if floor.release and releases.exists(floor.release) and (ceiling is None or ceiling.release):
            built = _built_on(arch, arches) & releases.between(floor.release, ceiling and ceiling.release)
            if not built:
                continue
            if built.oldest > floor.release:
                low = floor._replace(text=str(built.oldest))
            if built.newest < (ceiling.release if ceiling and ceiling.release else releases.known()[-1]):
                high = Bound(str(built.newest), (*at, "cuda-capabilities"))
        yield Entry(
            manifest=document.path,
            name=f"{name}_{arch}",
            arch=arch,
            sources=sources,
            flags=_flags(data, kernel),
            include_dirs=tuple(map(as_path, kernel.get("include", ()))),
            min_cuda=low,
            max_cuda=high,
            at=at,
            library=f"aot/{name}_{arch}.so",
            link_flags=("-lcudart",),
            depends=tuple(depends),
            asks_for_ptx=arch in targets.with_ptx(" ".join(kernel.get("cuda-capabilities", ()))),
        )


def read(document: Document) -> Manifest:
    validate(document, "kernel-builder")
    entries = tuple(entry for name in document.data.get("kernel", {}) for entry in _entries(document, name))
    return Manifest(document, entries, format=Format.KERNEL_BUILDER)
