"""Turns diagnostics into edits of their manifests, for `--fix`."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Iterable

from kbuild.checking.rules.diagnostic import Diagnostic
from kbuild.cuda.releases import Release
from kbuild.project.manifest import edit
from kbuild.project.manifest.edit import Edit
from kbuild.project.manifest.load import load
from kbuild.system.locks import folder_locked


def plan(diagnostics: Iterable[Diagnostic], *, digests: bool = False, write: bool = False) -> list[Edit]:
    """Returns an edit for each manifest that can be fixed.

    `digests` also updates the stale digests of sources, and `write` applies the edits.
    """
    floors: dict[str, dict[str, Release]] = defaultdict(dict)
    ceilings: dict[str, dict[str, Release]] = defaultdict(dict)
    stale_digests: dict[str, set[str]] = defaultdict(set)
    for diagnostic in diagnostics:
        if needs := diagnostic.needs:
            # This lookup also adds the manifest when the diagnostic names no entry, so that it is edited too.
            entry_floors = floors[diagnostic.manifest]
            if diagnostic.entry:
                entry_floors[diagnostic.entry] = max(needs, entry_floors.get(diagnostic.entry, needs))
        elif diagnostic.allows and diagnostic.entry:
            ceilings[diagnostic.manifest][diagnostic.entry] = diagnostic.allows
        elif digests and diagnostic.code == "digest-mismatch" and diagnostic.entry:
            stale_digests[diagnostic.manifest].add(diagnostic.entry)
    edits = []
    for path in sorted({*floors, *ceilings, *stale_digests}):
        # Another run may be fixing other entries of the same file, so it is read and written under one lock.
        with folder_locked(os.path.dirname(os.path.realpath(path))):
            manifest_edit = edit.plan(load(path), floors[path], frozenset(stale_digests[path]), ceilings[path])
            if manifest_edit.changes:
                edits.append(manifest_edit)
                if write:
                    manifest_edit.write()
    return edits
