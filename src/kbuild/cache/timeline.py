"""Records when each step ran and what it took, for `kbuild profile`."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from kbuild.system import files, tally
from kbuild.system.folders import make_cache_folder

_FOLDER = "stats"
# The records fill one file, which then replaces the older one. The names have the shape of the cache's other notes.
_NEWER, _OLDER = "1" * 32, "0" * 32
_MOST_BYTES = 8 << 20


class StepRecord(NamedTuple):
    """Describes one run of one tool."""

    source: str
    tool: str
    target: str  # such as sm_90; empty for a step that is for no one target
    started_at: float  # in seconds since the epoch
    wall_seconds: float
    cpu_seconds: float
    peak_bytes: int
    waited_seconds: float  # for memory, before it started
    is_remote: bool = False


def append(cache: Path, records: Iterable[StepRecord]) -> None:
    """Adds records in a single write, so that many processes can share the file. A failure is ignored."""
    lines = "".join(json.dumps(record) + "\n" for record in records).encode()
    with contextlib.suppress(OSError):
        path = make_cache_folder(cache, _FOLDER) / _NEWER
        with open(path, "ab", buffering=0) as stream:
            stream.write(lines)
            size = stream.tell()
        tally.add(cache, len(lines))
        if size > _MOST_BYTES:
            os.replace(path, path.with_name(_OLDER))


def read(cache: Path) -> list[StepRecord]:
    """Returns the records in the order in which their steps started. A damaged line is left out."""
    lines: list[bytes] = []
    for name in (_OLDER, _NEWER):
        with contextlib.suppress(OSError):
            lines += files.read_file(cache / _FOLDER / name).splitlines()
    records = []
    for line in lines:
        with contextlib.suppress(ValueError, TypeError):
            source, tool, target, *times, peak, waited, is_remote = json.loads(line)
            started_at, wall, cpu = map(float, times)
            names = (str(source), str(tool), str(target))
            records.append(StepRecord(*names, started_at, wall, cpu, int(peak), float(waited), bool(is_remote)))
    return sorted(records, key=lambda record: record.started_at)


def last_build(records: list[StepRecord], pause_seconds: float) -> list[StepRecord]:
    """Returns the records since the last time that no step ran for this long."""
    first = 0
    busy_until = 0.0
    for index, record in enumerate(records):
        if record.started_at - busy_until > pause_seconds:
            first = index
        busy_until = max(busy_until, record.started_at + record.wall_seconds)
    return records[first:]
