"""Finds the `std::` names that a unit gets only because the toolkit's headers include them on some releases."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator

from kbuild.checking.analysis.findings import Cause, Requirement
from kbuild.checking.analysis.preprocess.directives import Pass
from kbuild.checking.analysis.preprocess.trace import Place
from kbuild.cuda import headers, releases, targets
from kbuild.cuda.releases import union
from kbuild.project.sources.text import SourceFile

_USE = re.compile(r"std::([a-z]\w*)")
_OTHER_NAMESPACE = re.compile(r"\w(?:::)?\Z")


def _uses(file: SourceFile) -> dict[str, list[int]]:
    """Returns the positions of each name that follows `std::`, except as in `cuda::std::`."""
    positions: dict[str, list[int]] = {}
    if "std" not in file.words:
        return positions
    for use in _USE.finditer(file.code):
        if not _OTHER_NAMESPACE.search(file.code, max(use.start() - 3, 0), use.start()):
            positions.setdefault(use[1], []).append(use.start())
    return positions


def _first_live(run: Pass, file: SourceFile, positions: Iterable[int]) -> int | None:
    chunks = [chunk for chunk in run.chunks if chunk.file is file]
    for position in positions:
        if any(chunk.start <= position < chunk.end for chunk in chunks):
            return position
    return None


def requirements(run: Pass) -> Iterator[Requirement]:
    """Yields a requirement for each such name.

    They are all doubtful, because the host compiler decides which standard headers include each other.
    """
    environment = run.environment
    included = environment.system_headers
    unread_on = environment.seen_headers.unread
    if environment.missing_headers or unread_on == releases.everything() or "bits/stdc++.h" in included:
        return
    available = targets.available(run.target)
    through_toolkit = environment.seen_headers.standard_headers
    for file in run.files.values():
        for word, positions in file.memo.once(_uses, file).items():
            declaring = headers.declaring(word)
            if not declaring.isdisjoint(included):
                continue
            visible_on = available & union(through_toolkit.get(header, releases.NONE) for header in declaring)
            lacking_on = run.releases - visible_on - unread_on
            # If no release declares the name, then the release makes no difference.
            if not visible_on or not lacking_on:
                continue
            start = _first_live(run, file, positions)
            if start is not None:
                name = f"std::{word}"
                reason = f"is declared through the toolkit's headers only in CUDA {visible_on}"
                location = Place(file, start, start + len(name)).location
                yield Requirement(Cause.NAME, name, reason, lacking_on, "its own header is not included", location)
