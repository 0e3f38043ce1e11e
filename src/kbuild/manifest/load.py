"""Tells the manifest formats apart, and ours from other tools' files of the same name."""

from __future__ import annotations

import re

from kbuild.errors import ManifestError
from kbuild.manifest import cake, native
from kbuild.manifest.document import Document
from kbuild.manifest.model import Manifest
from kbuild.system import files

FORMATS = {"cake-build/1": cake.read, "kbuild/1": native.read}
_LOOKS_LIKE_OURS = re.compile(r"cake-build/|kbuild/\d|min_cuda|arch_flags")


class ForeignFileError(ManifestError):
    """The file has a manifest's name, and belongs to some other tool."""


def parse(document: Document) -> Manifest:
    formats = " or ".join(f'"{name}"' for name in FORMATS)
    if not _LOOKS_LIKE_OURS.search(document.text):
        raise ForeignFileError(f'{files.shown(document.path)}: not a manifest: it has no "schema" of {formats}')
    name = document.data.get("schema") if isinstance(document.data, dict) else None
    if isinstance(name, str) and name in FORMATS:
        return FORMATS[name](document)
    if isinstance(name, str) and re.fullmatch(r"(?:cake-build|kbuild)/\d{1,3}", name):
        raise document.error(("schema",), f"this kbuild reads {formats}, not {name}; upgrade kbuild")
    raise document.error(("schema",), f'"schema" must be {formats}')


def load(path: str) -> Manifest:
    return parse(Document.read(path))
