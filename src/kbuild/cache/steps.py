"""The results of single steps of a compile, in the local and the shared cache."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from kbuild.cache.item import STEP, Item, Record
from kbuild.cache.remote import Remote
from kbuild.cache.store import Store
from kbuild.system import files


class Stored(NamedTuple):
    facts: dict[str, Any]  # as JSON
    parts: Sequence[bytes] = ()


def _as_item(key: str, stored: Stored) -> Item:
    header = json.dumps([stored.facts, [len(part) for part in stored.parts]]).encode()
    output = b"".join([header, b"\n", *stored.parts])
    return Item(Record(key, key, STEP, files.digest(output), True, "", {}, files.digest(b""), ""), output, b"")


def _of_item(item: Item) -> Stored | None:
    header, _, rest = item.output.partition(b"\n")
    with contextlib.suppress(ValueError, TypeError):
        facts, sizes = json.loads(header)
        parts, start = [], 0
        for size in sizes:
            parts.append(rest[start : (start := start + size)])
        return Stored(dict(facts), parts)
    return None


class StepCache:
    """Whatever goes wrong with either cache is a miss."""

    def __init__(self, store: Store, remote: Callable[[], Remote | None] = lambda: None) -> None:
        self._store = store
        self._remote = remote

    def _keep(self, item: Item) -> None:
        with contextlib.suppress(OSError):
            self._store.put_step(item)

    def get(self, *keys: str) -> Stored | None:
        """Under any of the keys."""
        item = next(filter(None, map(self._store.get_step, keys)), None)
        if item is None and (remote := self._remote()) and (item := remote.step(keys)):
            self._keep(item)
        return item and _of_item(item)

    def put(self, key: str, stored: Stored) -> None:
        self._keep(item := _as_item(key, stored))
        if remote := self._remote():
            remote.upload(item)
