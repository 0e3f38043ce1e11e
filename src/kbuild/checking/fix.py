"""`--fix`: from diagnostics to edits."""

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
    floors: dict[str, dict[str, Release]] = defaultdict(dict)
    stale: dict[str, set[str]] = defaultdict(set)
    for diagnostic in diagnostics:
        if diagnostic.needs:
            needs, known = diagnostic.needs, floors[diagnostic.manifest]
            if diagnostic.entry:
                known[diagnostic.entry] = max(needs, known.get(diagnostic.entry, needs))
        elif digests and diagnostic.code == "digest-mismatch" and diagnostic.entry:
            stale[diagnostic.manifest].add(diagnostic.entry)
    edits = []
    for path in sorted({*floors, *stale}):
        # Another run may be fixing other entries of the same file, so it is read and written under one lock.
        with folder_locked(os.path.dirname(os.path.realpath(path))):
            if (one := edit.plan(load(path), floors[path], frozenset(stale[path]))).changes:
                edits.append(one)
                if write:
                    one.write()
    return edits
