"""Tells which of a project's new sources are old ones under another name."""

from __future__ import annotations

import difflib
import os
from collections.abc import Sequence

from kbuild.init import git
from kbuild.system import files

# git takes two files for a rename from the same similarity on.
_LEAST_SIMILARITY = 0.5


def _lines(path: str) -> list[str]:
    try:
        return os.fsdecode(files.read_file(path)).splitlines()
    except OSError:
        return []


def _similarity(old_lines: list[str], new_lines: list[str]) -> float:
    """Returns the share of lines in common, or 0 if a quick estimate shows it to be too low."""
    if not old_lines:
        return 0
    matcher = difflib.SequenceMatcher(None, old_lines, new_lines)
    return matcher.ratio() if matcher.quick_ratio() >= _LEAST_SIMILARITY else 0


def find(missing_paths: Sequence[str], new_paths: Sequence[str], project: str) -> dict[str, str]:
    """Returns the new path of each missing file that was renamed.

    A pair matches if the new file is like git's last text of the missing one, or is the only one with its file name.
    """
    if not missing_paths:
        return {}
    lines_by_path = {path: _lines(path) for path in new_paths}
    candidates = []
    for old_path in missing_paths:
        old_lines = git.last_text(project, files.portable(files.relative(old_path, project))).splitlines()
        namesakes = [path for path in new_paths if os.path.basename(path) == os.path.basename(old_path)]
        for new_path, new_lines in lines_by_path.items():
            score = _similarity(old_lines, new_lines)
            if namesakes == [new_path]:
                score = max(score, _LEAST_SIMILARITY)
            if score >= _LEAST_SIMILARITY:
                candidates.append((score, new_path in namesakes, old_path, new_path))
    renamed: dict[str, str] = {}
    for _, _, old_path, new_path in sorted(candidates, reverse=True):
        if old_path not in renamed and new_path not in renamed.values():
            renamed[old_path] = new_path
    return renamed
