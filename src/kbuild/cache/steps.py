"""The results of single steps of a compile, in the local and the shared cache."""

from __future__ import annotations

import contextlib
from collections.abc import Callable

from kbuild.cache.item import STEP, Item, Record, Stored
from kbuild.cache.remote import Remote
from kbuild.cache.store import Store
from kbuild.system import files


def _as_item(key: str, stored: Stored) -> Item:
    output = stored.packed()
    return Item(Record(key, key, STEP, files.digest(output), True, "", {}, files.digest(b""), ""), output, b"")


class StepCache:
    """Whatever goes wrong with either cache is a miss."""

    def __init__(self, store: Store, remote: Callable[[], Remote | None] = lambda: None) -> None:
        self._store = store
        self._remote = remote

    def _keep(self, item: Item) -> None:
        with contextlib.suppress(OSError):
            self._store.put_step(item)

    def get(self, *keys: str) -> Stored | None:
        """Looks a step up under any of the keys."""
        item = next(filter(None, map(self._store.get_step, keys)), None)
        if item is None and (remote := self._remote()) and (item := remote.step(keys)):
            self._keep(item)
        with contextlib.suppress(ValueError, TypeError):
            return item and Stored.unpacked(item.output)
        return None

    def put(self, key: str, stored: Stored) -> None:
        self._keep(item := _as_item(key, stored))
        if remote := self._remote():
            remote.upload(item)
