"""Implements the launcher's fast path: it remembers each command's result, so a repeat needs no parsing or scanning."""

from __future__ import annotations

import json
import os
import time
from collections.abc import Sequence
from typing import NamedTuple

from kbuild.cache import stats, versions
from kbuild.cache.evidence import Evidence, Observer, Site
from kbuild.cache.store import Store
from kbuild.launcher import delivery, paths
from kbuild.launcher.call import Call
from kbuild.launcher.delivery import Destination
from kbuild.system import debug
from kbuild.system.checksummed import Notes
from kbuild.system.folders import cache_dir


class KnownCommand(NamedTuple):
    """Records the cache key that a command had, and the evidence that it still has that key."""

    key: str
    destination: Destination
    places: Sequence[tuple[str, str]]  # they locate the paths in the result's own evidence
    evidence: Evidence  # the command's tools, environment variables and options files
    source: str  # as the key spells it
    real_source: str  # where that must lead; empty if the result does not depend on it


def _notes() -> Notes:
    return Notes(cache_dir(), "commands")


def _subject(call: Call, *, in_any_folder: bool) -> str:
    base_dir = paths.base_dir(call.environment)
    if not in_any_folder:
        return json.dumps([call.nvcc, call.arguments, call.cwd, base_dir])
    words = paths.made_relative(call.arguments, base_dir, call.cwd)
    return json.dumps([call.nvcc, paths.for_any_build_folder(words, call.cwd), bool(base_dir)])


def remember(call: Call, command: KnownCommand, *, in_any_folder: bool) -> None:
    """Remembers a command for this folder, or for every folder in which its evidence holds."""
    note = command._replace(evidence=command.evidence.to_json())  # type: ignore[arg-type]
    _notes().remember(_subject(call, in_any_folder=in_any_folder), note, versions.NOTES)


def _recall(call: Call, *, in_any_folder: bool) -> KnownCommand | None:
    if (note := _notes().recall(_subject(call, in_any_folder=in_any_folder), versions.NOTES)) is None:
        return None
    key, destination, places, evidence, source, real_source = note
    places = tuple(map(tuple, places))
    return KnownCommand(key, Destination(*destination), places, Evidence.from_json(evidence), source, real_source)


def _deliver_if_valid(call: Call, command: KnownCommand, observer: Observer) -> bool:
    store = Store(cache_dir())
    if command.real_source and os.path.realpath(command.source) != command.real_source:
        return False
    item = store.get(command.key)
    if item is None:
        return False
    site = Site(call.cwd, tuple(command.places))
    if observer.stored_stale_reason(item.evidence, site) or observer.stale_reason(command.evidence, site):
        return False
    delivery.deliver(item.output, command.destination, site)
    debug.log(f"{command.source}: hit by files, as remembered")
    stats.add(store.root, stats.Counts(hits={"files": 1}, seconds_saved=item.record.seconds - time.process_time()))
    return True


def deliver(call: Call) -> bool:
    """Hands the build the command's earlier result if all of its evidence holds, and tells whether it did."""
    observer = Observer(call.environment)
    for in_any_folder in (False, True):
        command = _recall(call, in_any_folder=in_any_folder)
        if command and _deliver_if_valid(call, command, observer):
            return True
    return False
