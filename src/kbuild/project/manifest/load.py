"""Loads a manifest in any supported format, and recognises other tools' files that have a manifest's name."""

from __future__ import annotations

import os
import re

from kbuild.errors import ManifestError
from kbuild.project.dependencies.known import IMPLICIT, Resolver
from kbuild.project.manifest import cake, kernel_builder, native
from kbuild.project.manifest.document import Document
from kbuild.project.manifest.model import Manifest
from kbuild.system import files

FORMATS = {"cake-build/1": cake.read, "kbuild/1": native.read}
_LOOKS_LIKE_OURS = re.compile(r"cake-build/|kbuild/\d|min_cuda|arch_flags")
_LOOKS_LIKE_KERNEL_BUILDER = re.compile(r"^\[(?:kernel\.|torch(?:-noarch)?\]|general\.hub\])", re.M)


class ForeignFileError(ManifestError):
    """Reports a file that has a manifest's name, but belongs to some other tool."""


def _read(document: Document) -> Manifest:
    """Detects the document's format, and reads it."""
    formats = " or ".join(f'"{name}"' for name in FORMATS)
    if not document.text.strip("\0 \t\r\n"):
        raise ManifestError(f"{files.display_path(document.path)}: it is empty; restore it, or remove it")
    if not _LOOKS_LIKE_OURS.search(document.text):
        if document.is_toml and _LOOKS_LIKE_KERNEL_BUILDER.search(document.text):
            return kernel_builder.read(document)
        # No other tool has a file of kbuild's own name.
        error_type = ManifestError if os.path.basename(document.path) == "kbuild.toml" else ForeignFileError
        raise error_type(f'{files.display_path(document.path)}: not a manifest: it has no "schema" of {formats}')
    name = document.data.get("schema") if isinstance(document.data, dict) else None
    if isinstance(name, str) and name in FORMATS:
        return FORMATS[name](document)
    if isinstance(name, str) and re.fullmatch(r"(?:cake-build|kbuild)/\d{1,3}", name):
        raise document.error(("schema",), f"this kbuild reads {formats}, not {name}; upgrade kbuild")
    raise document.error(("schema",), f'"schema" must be {formats}')


def parse(document: Document, resolve: Resolver | None = None) -> Manifest:
    """Reads a document as a manifest, and resolves the dependencies of its entries."""
    manifest = _read(document)
    resolve = resolve or Resolver()
    dependencies_by_names = {}
    for names in {entry.dependency_names for entry in manifest.entries}:
        unique_names = dict.fromkeys([*names, IMPLICIT])
        dependencies_by_names[names] = tuple(filter(None, map(resolve, unique_names)))
    entries = (entry._replace(dependencies=dependencies_by_names[entry.dependency_names]) for entry in manifest.entries)
    return manifest._replace(entries=tuple(entries))


def load(path: str, resolve: Resolver | None = None) -> Manifest:
    return parse(Document.read(path), resolve)
