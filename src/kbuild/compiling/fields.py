"""Turns the results of a build into the fields that the JSON output and the Python API share."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from kbuild.compiling.results import BuildResult, Status
from kbuild.system import files


def build_fields(results: Sequence[BuildResult], why: bool) -> dict[str, Any]:
    """Returns the fields for a build's results. With `why`, each entry also says why it was rebuilt."""
    shown = functools.cache(files.display_path)
    entries = []
    for built in results:
        entry = built.entry
        item: dict[str, Any] = {"manifest": shown(entry.manifest), "name": entry.name, "arch": entry.arch}
        item |= {"status": str(built.status), "engine": str(built.engine or "auto"), "cuda": str(built.cuda or "")}
        item["outputs"] = list(map(files.display_path, built.outputs))
        if built.status in (Status.SKIPPED, Status.FAILED):
            item["reason"] = built.reason
        if built.status is Status.FAILED and built.log:
            item["log"] = built.log
        if built.rung:
            item["rung"] = built.rung
        if why and built.why:
            item["why"] = built.why
        if built.kernels is not None:
            item["kernels"] = [kernel._asdict() for kernel in built.kernels]
        entries.append(item)
    return {"entries": entries}
