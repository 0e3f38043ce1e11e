"""Remembers which result a command got, and on what evidence, so that asking again needs no parsing or scanning."""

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
    key: str
    outputs: Sequence[str]  # the paths to write
    site: Site  # of the result's own evidence
    evidence: Evidence  # that the command still has this key: its tools, its variables and its files of options


def _notes() -> Notes:
    return Notes(cache_dir(), "commands")


def _subject(call: Call) -> str:
    return json.dumps([call.nvcc, call.arguments, call.cwd])


def remember(call: Call, known: KnownCommand) -> None:
    _notes().remember(
        _subject(call), [known.key, known.outputs, known.site.places, known.evidence.to_json()], versions.NOTES
    )


def _recall(call: Call) -> KnownCommand | None:
    if (note := _notes().recall(_subject(call), versions.NOTES)) is None:
        return None
    key, outputs, places, evidence = note
    return KnownCommand(key, outputs, Site(call.cwd, tuple(map(tuple, places))), Evidence.from_json(evidence))


def deliver(call: Call) -> bool:
    """Hands the build the result that this command got before, if all that it rests on still holds."""
    store, observer = Store(cache_dir()), Observer(call.environment)
    if (known := _recall(call)) is None or (item := store.get(known.key)) is None:
        return False
    if reason := observer.stored_stale_reason(item.evidence, known.site) or observer.stale_reason(
        known.evidence, known.site
    ):
        debug.log(f"not as remembered: {reason}")
        return False
    delivery.deliver(item.output, known.outputs)
    debug.log(f"hit by files, as remembered: {known.key}")
    stats.add(store.root, stats.Counts(hits={"files": 1}, seconds_saved=item.record.seconds))
    return True
