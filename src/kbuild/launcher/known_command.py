"""Implements the launcher's fast path: it remembers each command's result, so a repeat needs no parsing or scanning."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import NamedTuple

from kbuild.cache import stats, versions
from kbuild.cache.evidence import Evidence, Observer, Site
from kbuild.cache.store import Store
from kbuild.launcher import delivery
from kbuild.launcher.call import Call
from kbuild.system import debug
from kbuild.system.checksummed import Notes
from kbuild.system.folders import cache_dir


class KnownCommand(NamedTuple):
    """Records the cache key that a command had, and the evidence that it still has that key."""

    key: str
    outputs: Sequence[str]  # the paths to write
    site: Site  # locates the paths in the result's own evidence
    evidence: Evidence  # the command's tools, environment variables and options files


def _notes() -> Notes:
    return Notes(cache_dir(), "commands")


def _subject(call: Call) -> str:
    return json.dumps([call.nvcc, call.arguments, call.cwd])


def remember(call: Call, command: KnownCommand) -> None:
    note = [command.key, command.outputs, command.site.places, command.evidence.to_json()]
    _notes().remember(_subject(call), note, versions.NOTES)


def _recall(call: Call) -> KnownCommand | None:
    if (note := _notes().recall(_subject(call), versions.NOTES)) is None:
        return None
    key, outputs, places, evidence = note
    return KnownCommand(key, outputs, Site(call.cwd, tuple(map(tuple, places))), Evidence.from_json(evidence))


def deliver(call: Call) -> bool:
    """Hands the build the command's earlier result if all of its evidence holds, and tells whether it did."""
    store = Store(cache_dir())
    command = _recall(call)
    if command is None:
        return False
    item = store.get(command.key)
    if item is None:
        return False
    observer = Observer(call.environment)
    reason = observer.stored_stale_reason(item.evidence, command.site)
    if not reason:
        reason = observer.stale_reason(command.evidence, command.site)
    if reason:
        debug.log(f"not as remembered: {reason}")
        return False
    delivery.deliver(item.output, command.outputs)
    debug.log(f"hit by files, as remembered: {command.key}")
    stats.add(store.root, stats.Counts(hits={"files": 1}, seconds_saved=item.record.seconds))
    return True
