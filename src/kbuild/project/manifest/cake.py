"""Reads `cake-build/1`, the generated format of FlashInfer's packages."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from kbuild.cuda import targets
from kbuild.project.manifest.document import Document
from kbuild.project.manifest.model import Bound, Entry, Flags, Format, Incompatibility, Manifest, Source, as_path
from kbuild.project.manifest.spans import Pointer, Span
from kbuild.project.manifest.validate import validate


def _sources(library: Mapping[str, Any], at: Pointer) -> tuple[Source, ...]:
    """Returns a library's sources. The one that NVRTC compiles, if there is one, comes first."""
    digests = library.get("sha256", {})
    sources = [
        Source(as_path(path), (*at, "sources", index), digests.get(path), (*at, "sha256", path))
        for index, path in enumerate(library["sources"])
    ]
    if record := library.get("nvrtc"):
        at = (*at, "nvrtc")
        options = tuple(record.get("options", ()))
        path = as_path(record["source"])
        sources.insert(0, Source(path, (*at, "source"), record.get("sha256"), (*at, "sha256"), options))
    return tuple(sources)


def _incompatibilities(manifest: Manifest) -> Iterator[Incompatibility]:
    """Yields what kbuild accepts in the manifest but the package's own loader does not."""
    document = manifest.document
    code = "loader-rejects"
    if feature := document.nonstandard_json:
        yield Incompatibility(code, Span(0, 0), f"its loader cannot read {feature}", "save it as plain JSON in UTF-8")
    for entry, library in zip(manifest.entries, document.data["libraries"], strict=True):
        if library["arch"] != entry.arch:
            message = f"its loader takes {library['arch']!r} for another target than {entry.arch}"
            yield Incompatibility(code, (*entry.at, "arch"), message, f'write "{entry.arch}"', entry.name)
        for source in entry.sources:
            if source.sha256 is None:
                message = f"its loader compiles no source without a digest, and {source.path} has none"
                yield Incompatibility(code, source.at, message, "export the package again", entry.name)


FORMAT = Format(links_each_entry_alone=True, is_kept_by_hand=False, find_incompatibilities=_incompatibilities)


def read(document: Document) -> Manifest:
    validate(document, "cake-build-1")
    data = document.data
    common = data.get("common", {})
    requires = common.get("requires", {})
    flags = Flags().plus(common.get("nvcc_flags", ()), common.get("nvcc_flags_if", ()))
    include_dirs = tuple(map(as_path, common.get("include_dirs", ())))
    arch_flags = {
        targets.normalise(arch): (tuple(words), ("arch_flags", arch))
        for arch, words in data.get("arch_flags", {}).items()
    }
    entries = []
    for index, library in enumerate(data["libraries"]):
        at: Pointer = ("libraries", index)
        arch = targets.normalise(library["arch"])
        gencodes: list[tuple[tuple[str, ...], Pointer]] = [arch_flags[arch]] if arch in arch_flags else []
        if "gencode" in library:
            gencodes.append((tuple(library["gencode"].split()), (*at, "gencode")))
        entry = Entry(
            manifest=document.path,
            name=library["name"],
            arch=arch,
            sources=_sources(library, at),
            flags=flags.plus(library.get("nvcc_flags", ()), library.get("nvcc_flags_if", ())),
            include_dirs=include_dirs,
            min_cuda=Bound.from_value(library["min_cuda"], (*at, "min_cuda")),
            at=at,
            gencodes=tuple(gencodes),
            library=as_path(library.get("path", f"aot/{library['name']}.so")),
            link_flags=tuple(common.get("link_flags", ())),
            include_functions=tuple(requires.get("tvm_ffi", {}).get("include_dirs", ())),
        )
        entries.append(entry)
    minimum = requires.get("cuda_toolkit", {}).get("min")
    toolkit_min = None if minimum is None else Bound.from_value(minimum, ("common", "requires", "cuda_toolkit", "min"))
    return Manifest(document, tuple(entries), FORMAT, "generator" in data, toolkit_min)
