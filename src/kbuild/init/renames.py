"""Tells which of a project's new sources are old ones under another name."""

from __future__ import annotations

import difflib
import os
from collections.abc import Sequence

from kbuild.init import git
from kbuild.system import files

# Alike enough, as it is for git.
_LEAST_SIMILARITY = 0.5


def _lines(path: str) -> list[str]:
    try:
        return os.fsdecode(files.read_file(path)).splitlines()
    except OSError:
        return []


def among(gone: Sequence[str], new: Sequence[str], project: str) -> dict[str, str]:
    """Pairs the paths by what git last had of each that is gone, or else by a file name that only one pair has."""
    scores, texts = [], {path: _lines(path) for path in new if gone}
    for old in gone:
        before = git.last_text(project, files.portable(files.relative(old, project))).splitlines()
        namesakes = [path for path in new if os.path.basename(path) == os.path.basename(old)]
        for path, now in texts.items():
            matcher = difflib.SequenceMatcher(None, before, now)
            score = matcher.ratio() if before and matcher.quick_ratio() >= _LEAST_SIMILARITY else 0
            scores.append((max(score, _LEAST_SIMILARITY * ([path] == namesakes)), path in namesakes, old, path))
    found: dict[str, str] = {}
    for score, _, old, path in sorted(scores, reverse=True):
        if score >= _LEAST_SIMILARITY and old not in found and path not in found.values():
            found[old] = path
    return found
