"""Names of the C++ library that a unit has only because some release's toolkit headers include theirs."""

from __future__ import annotations

import re
from collections.abc import Iterator

from kbuild.checking.analysis.findings import Cause, Requirement
from kbuild.checking.analysis.preprocess.directives import Pass
from kbuild.checking.analysis.preprocess.trace import Place
from kbuild.cuda import headers, releases, targets
from kbuild.cuda.releases import union
from kbuild.project.sources.text import SourceFile

_USE = re.compile(r"std::([a-z]\w*)")
_OTHER_NAMESPACE = re.compile(r"\w(?:::)?\Z")


def _uses(file: SourceFile) -> dict[str, list[int]]:
    found: dict[str, list[int]] = {}
    for use in _USE.finditer(file.code) if "std" in file.words else ():
        if not _OTHER_NAMESPACE.search(file.code, max(use.start() - 3, 0), use.start()):
            found.setdefault(use[1], []).append(use.start())
    return found


def requirements(run: Pass) -> Iterator[Requirement]:
    """Each is a doubt, since what one header of the library brings along is the host compiler's business."""
    environment, available = run.environment, targets.available(run.target)
    own = environment.system_headers
    if environment.missing or environment.seen_headers.unread == releases.everything() or "bits/stdc++.h" in own:
        return
    brought = environment.seen_headers.standard_headers
    for file in run.files.values():
        for word, positions in file.memo.once(_uses, file).items():
            homes = headers.declaring(word)
            if not homes.isdisjoint(own):
                continue
            visible = available & union(brought.get(home, releases.NONE) for home in homes)
            # A name that no release brings is no matter of releases.
            if not visible or not (lacking := run.releases - visible - environment.seen_headers.unread):
                continue
            chunks = [chunk for chunk in run.chunks if chunk.file is file]
            live = (at for at in positions if any(chunk.start <= at < chunk.end for chunk in chunks))
            if (start := next(live, None)) is not None:
                name = f"std::{word}"
                reason = f"is declared through the toolkit's headers only in CUDA {visible}"
                location = Place(file, start, start + len(name)).location
                yield Requirement(Cause.NAME, name, reason, lacking, "its own header is not included", location)
