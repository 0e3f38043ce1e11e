"""Remembers which result a command got, and on what evidence, so that asking again needs no parsing or scanning."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from kbuild.cache import stats
from kbuild.cache.store import Store
from kbuild.launcher import delivery
from kbuild.launcher.call import Call, programs
from kbuild.sources.shadowing import Search, Shadowing
from kbuild.system import debug, files
from kbuild.system.checksummed import Notes
from kbuild.system.folders import cache_dir
from kbuild.version import VERSION

# They differ from one run of a build to the next, and no compiler reads them.
_PASSING = ("_", "OLDPWD", "SHLVL", "MAKEFLAGS", "MFLAGS", "MAKELEVEL", "KBUILD_LOG")


class KnownCommand(NamedTuple):
    key: str
    output: str  # the digest of the result
    outputs: Sequence[str]  # the paths to write
    contents: Mapping[str, Sequence[str | None]]  # of every input and tool: its stamp, and its digest
    host_name: str  # of the host compiler
    host_program: str  # that this name led to
    search: Search
    system_dirs: Sequence[str]
    system_names: Sequence[str]


def _notes() -> Notes:
    return Notes(cache_dir(), "commands")


def _subject(call: Call) -> str:
    return json.dumps([call.nvcc, call.arguments, call.cwd])


def _context(call: Call) -> str:
    """Nearly the whole environment, since knowing which variables count would take the slow way's imports."""
    return json.dumps([VERSION, sorted(pair for pair in call.environment.items() if pair[0] not in _PASSING)])


def remember(call: Call, known: KnownCommand) -> None:
    _notes().remember(_subject(call), known, _context(call))


def _is_unchanged(path: str, stamp: str | None, digest: str | None) -> bool:
    return (stamp is not None and files.stamp(path) == stamp) or (
        digest is not None and files.digest_of(path) == digest
    )


def deliver(call: Call) -> bool:
    if (recalled := _notes().recall(_subject(call), _context(call))) is None:
        return False
    known, store = KnownCommand(*recalled), Store(cache_dir())
    if next(programs(known.host_name, call.environment), None) != known.host_program:
        return False
    if not all(_is_unchanged(os.path.join(call.cwd, path), *seen) for path, seen in known.contents.items()):
        return False
    visible = Shadowing().digest(Search(*known.search), known.system_dirs, tuple(known.system_names))
    item = store.get(known.key)
    if item is None or (item.record.output, item.record.visible) != (known.output, visible):
        return False
    delivery.deliver(item.output, known.outputs)
    debug.log(f"hit by files, as remembered: {known.key}")
    stats.add(store.root, stats.Counts(hits={"files": 1}, seconds_saved=item.record.seconds))
    return True
