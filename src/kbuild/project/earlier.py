"""Reads what a manifest said before a change, so that edited entries can be told from the rest."""

from __future__ import annotations

import contextlib
import os

from kbuild.errors import ManifestError
from kbuild.project.dependencies.known import Resolver
from kbuild.project.lock import fingerprint
from kbuild.project.manifest.document import Document
from kbuild.project.manifest.load import parse
from kbuild.project.manifest.model import Entry, Manifest
from kbuild.project.revisions import Revision


def manifest_at(revision: Revision, path: str, resolve: Resolver | None) -> Manifest | None:
    """Returns the manifest as the revision has it, or None if it was absent or invalid there."""
    with contextlib.suppress(ManifestError):
        if content := revision.content(os.path.realpath(path)):
            return parse(Document(path, content), resolve)
    return None


def entry_settings(entry: Entry) -> list[object]:
    """Returns every setting of the entry that a verdict depends on, for comparison."""
    depends = sorted(name for name, _ in entry.depends)
    settings = [entry.by_host, entry.command, entry.linked_into, entry.link_flags, entry.floor, entry.ceiling, depends]
    return [*fingerprint.compile_settings(entry), *settings]


def declarations(manifest: Manifest | None) -> dict[str, list[object]]:
    """Returns the settings of each of the manifest's entries, by name."""
    return {entry.name: entry_settings(entry) for entry in manifest.entries} if manifest else {}
