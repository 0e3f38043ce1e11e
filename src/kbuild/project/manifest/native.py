"""Reads `kbuild/1`, the format for people who write manifests by hand."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from kbuild.cuda import commandline, gencode, releases, targets
from kbuild.cuda.releases import ReleaseSet
from kbuild.errors import did_you_mean
from kbuild.project.dependencies import torch
from kbuild.project.manifest import build_folder
from kbuild.project.manifest.document import Document
from kbuild.project.manifest.globs import Globber
from kbuild.project.manifest.model import Bound, Entry, Flags, Format, Manifest, Source, as_path
from kbuild.project.manifest.spans import Pointer
from kbuild.project.manifest.validate import validate

FORMAT = Format()
# A kernel takes these from the top level, unless it has a value of its own.
DEFAULTED_KEYS = ("targets", "min_cuda", "max_cuda", "linked_into")


def _arches(kernel: Mapping[str, Any]) -> list[str]:
    """Returns the kernel's targets, with lists, `all` and `all-major` expanded."""
    arches: list[str] = []
    for spelling in kernel["targets"]:
        arches += targets.meant_by(spelling) if spelling in targets.ALL else targets.expand(spelling)
    return arches


def _wildcard_targets(kernel: Mapping[str, Any]) -> dict[str, ReleaseSet]:
    """Returns the targets that `all` or `all-major` stands for, each with the releases on which it does."""
    wildcard_targets: dict[str, ReleaseSet] = {}
    for spelling in kernel["targets"]:
        if spelling in targets.ALL:
            wildcard_targets.update(targets.meant_by(spelling))
    return wildcard_targets


def _narrow_range(entry: Entry, allowed: ReleaseSet) -> Entry | None:
    """Returns the entry with its declared range cut down to the allowed releases, or None if no release is left."""
    if entry.min_cuda is None:
        return None
    remaining = allowed & entry.declared_range
    if not remaining:
        return None
    if entry.floor and entry.floor < remaining.oldest:
        entry = entry._replace(min_cuda=Bound.from_value(str(remaining.oldest), entry.min_cuda.at))
    if remaining.newest < entry.declared_range.newest and entry.min_cuda:
        entry = entry._replace(max_cuda=Bound.from_value(str(remaining.newest), (entry.max_cuda or entry.min_cuda).at))
    return entry._replace(left_out_on=releases.everything() - allowed)


def _depends(table: Mapping[str, Any], at: Pointer) -> list[tuple[str, Pointer]]:
    return [(name, (*at, "depends", n)) for n, name in enumerate(table.get("depends", ()))]


def _is_recorded(top: Mapping[str, Any], kernel: Mapping[str, Any]) -> bool:
    """Tells whether the kernel's flags were recorded from the project's build, and so are complete."""
    return bool(top.get("recorded") or kernel.get("recorded"))


def _flags(top: Mapping[str, Any], kernel: Mapping[str, Any]) -> Flags:
    """Returns the manifest's common flags followed by the kernel's own."""
    if kernel.get("host"):
        common = Flags().plus(top.get("host_flags", ()))
    else:
        uses_torch = "torch" in (*top.get("depends", ()), *kernel.get("depends", ()))
        common = Flags().plus(torch.EXTENSION_MACROS if uses_torch and not _is_recorded(top, kernel) else ())
        common = common.plus(top.get("flags", ()), top.get("flags_if", ()))
    return common.plus(kernel.get("flags", ()), kernel.get("flags_if", ()))


def place_of(document: Document, kernel_at: Pointer, key: str) -> Pointer:
    """Returns where a kernel's value of one of the `DEFAULTED_KEYS` stands: in its own table, or at the top."""
    return (*kernel_at, key) if key in document.data["kernels"][kernel_at[1]] else (key,)


def _with_defaults(document: Document, index: int) -> dict[str, Any]:
    """Returns a kernel's table, with the values that it takes from the top level."""
    top = document.data
    kernel: dict[str, Any] = {key: top[key] for key in DEFAULTED_KEYS if key in top} | top["kernels"][index]
    for key in ("targets", "min_cuda"):
        if key not in kernel:
            raise document.error(("kernels", index), f'"{key}" is missing; add it here, or once at the top')
    return kernel


def _check_targets_of_bound(document: Document, at: Pointer, bound: object, arches: list[str]) -> None:
    for arch in bound if isinstance(bound, dict) else ():
        if targets.normalise(arch) not in arches:
            hint = did_you_mean(arch, arches) or "; add it to targets, or remove it"
            raise document.error((*at, arch), f"{at[-1]} names {arch}, which is not among the targets{hint}")


def _check_top_level_bounds(document: Document) -> None:
    """Raises an error if a bound at the top names a target that nothing in the manifest has."""
    top = document.data
    for key in ("min_cuda", "max_cuda"):
        if isinstance(top.get(key), dict) and top["kernels"]:
            arches = [arch for table in (top, *top["kernels"]) if "targets" in table for arch in _arches(table)]
            _check_targets_of_bound(document, (key,), top[key], arches)


def _bounds(document: Document, kernel: Mapping[str, Any], kernel_at: Pointer, key: str) -> dict[str, Bound]:
    """Returns the value of `min_cuda` or `max_cuda` for each target that has one."""
    arches = _arches(kernel)
    value = kernel.get(key, {})
    at = place_of(document, kernel_at, key)
    if not isinstance(value, dict):
        return dict.fromkeys(arches, Bound.from_value(value, at))
    if at != (key,):
        _check_targets_of_bound(document, at, value, arches)
    return {targets.normalise(arch): Bound.from_value(release, (*at, arch)) for arch, release in value.items()}


def _with_command(entry: Entry, document: Document, arches: list[str]) -> Entry:
    """Returns the entry with the target flags of the first `gencode` command that builds its target.

    A kernel's own `gencode` replaces the common one. A target that no command builds is built alone.
    """
    kernel = document.data["kernels"][entry.at[1]]
    at: Pointer = (*entry.at, "gencode") if kernel.get("gencode") else ("gencode",)
    for index, words in enumerate(kernel.get("gencode") or document.data.get("gencode", ())):
        line = commandline.parse(tuple(words))
        if line.without(*commandline.TARGET_OPTIONS).words or not line.targets:
            example = '["-gencode=arch=compute_80,code=sm_86", "-arch=sm_90a"]'
            raise document.error((*at, index), f"a command in gencode lists target flags alone, such as {example}")
        if entry.arch in line.targets and not entry.by_host:
            target_flags = gencode.flags_for_target(line.words, entry.arch)
            command = gencode.restricted(gencode.canonical_flags(line, embeds=True), arches)
            gencodes = ((target_flags, (*at, index)),) if target_flags else ()
            return entry._replace(gencodes=gencodes, command=command)
    return entry


def _expanded(patterns: Iterable[Source], globber: Globber) -> tuple[Source, ...]:
    """Returns the distinct sources that the paths and globs stand for."""
    sources: dict[str, Source] = {}
    for pattern in patterns:
        for path in globber.expand(pattern.path):
            sources.setdefault(path, Source(path, pattern.at))
    return tuple(sources.values())


def _kernel_entries(document: Document, index: int, globber: Globber) -> Iterator[Entry]:
    """Yields an entry for each target of the kernel at this index."""
    data = document.data
    at: Pointer = ("kernels", index)
    kernel = _with_defaults(document, index)
    floors = _bounds(document, kernel, at, "min_cuda")
    ceilings = _bounds(document, kernel, at, "max_cuda")
    include_dirs = (*data.get("include_dirs", ()), *kernel.get("include_dirs", ()))
    template = Entry(
        manifest=document.path,
        name="",
        arch="",
        sources=tuple(Source(as_path(pattern), (*at, "sources", n)) for n, pattern in enumerate(kernel["sources"])),
        flags=_flags(data, kernel),
        include_dirs=tuple(map(as_path, include_dirs)),
        min_cuda=None,
        at=at,
        link_flags=tuple(data.get("link_flags", ("-lcudart",))),
        depends=(*_depends(data, ()), *_depends(kernel, at)),
        ignore=tuple(kernel.get("ignore", ())),
        by_host=kernel.get("host", False),
        linked_into=tuple(kernel.get("linked_into", ())),
        generated=tuple(map(as_path, data.get("generated", ()))),
        has_complete_flags=_is_recorded(data, kernel),
    )
    if folder := build_folder.chosen(template.root):
        template = build_folder.moved(template, folder)
    template = template._replace(sources=_expanded(template.sources, globber))
    arches = _arches(kernel)
    with_ptx = targets.with_ptx(" ".join(kernel["targets"]))
    wildcard_targets = _wildcard_targets(kernel)
    for arch in arches:
        if arch not in floors:
            # A target that `all` no longer covers on the newest release may go without a floor.
            if arch in wildcard_targets and releases.known()[-1] not in wildcard_targets[arch]:
                continue
            raise document.error(place_of(document, at, "min_cuda"), f"min_cuda has no value for {arch}; add one")
        name = f"{kernel['name']}_{arch}"
        entry = _with_command(template._replace(name=name, arch=arch, library=f"aot/{name}.so"), document, arches)
        entry = entry._replace(min_cuda=floors[arch], max_cuda=ceilings.get(arch), asks_for_ptx=arch in with_ptx)
        if entry.by_host:
            # Host code has targets only in name, so a release that lacks one is no obstacle.
            entry = entry._replace(left_out_on=releases.everything() - targets.available(arch))
        if arch not in wildcard_targets:
            yield entry
        elif narrowed := _narrow_range(entry, wildcard_targets[arch]):
            yield narrowed


def read(document: Document) -> Manifest:
    validate(document, "kbuild-1")
    data = document.data
    globber = Globber(os.path.dirname(document.path))
    entries: list[Entry] = []
    for index in range(len(data["kernels"])):
        entries += _kernel_entries(document, index, globber)
    _check_top_level_bounds(document)
    return Manifest(
        document,
        tuple(entries),
        FORMAT,
        searched=tuple(globber.searched),
        links=data.get("links", {}),
        generated_by=data.get("generated_by", ""),
    )
