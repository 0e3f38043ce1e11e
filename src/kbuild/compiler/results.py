"""What a build yields."""

from __future__ import annotations

import re
from typing import NamedTuple

from kbuild.manifest.model import Entry

_ERROR_LINE = re.compile(r"^.*\b(?:error|fatal)\b\s*(?:#\S+)?\s*:.*$", re.M | re.I)


class Kernel(NamedTuple):
    """The resources that one kernel uses. Sizes are in bytes."""

    name: str
    registers: int
    spill_stores: int
    spill_loads: int
    stack: int
    shared: int


class Built(NamedTuple):
    entry: Entry
    status: str  # "compiled", "cached", "skipped" or "failed"
    engine: str
    cuda: str
    outputs: tuple[str, ...] = ()
    reason: str = ""
    log: str = ""
    why: str = ""  # what changed since it was last built
    kernels: tuple[Kernel, ...] | None = None


def first_error(log: str) -> str:
    line = _ERROR_LINE.search(log)
    return " ".join((line[0] if line else log.strip().partition("\n")[0]).split())[:400]


def kernels_in(log: str) -> list[Kernel]:
    """From what `ptxas -v` says."""
    found = []
    for name, report in re.findall(r"Compiling entry function '([^']+)'(.*?Used \d+ registers[^\n]*)", log, re.S):
        own = report.partition(f"Function properties for {name}")[2] or report
        units = (r"registers", "bytes spill stores", "bytes spill loads", "bytes stack frame", "bytes smem")
        found.append(
            Kernel(name, *(int(match[1]) if (match := re.search(rf"(\d+) {unit}", own)) else 0 for unit in units))
        )
    return found
