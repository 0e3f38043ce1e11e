"""Stores the results of single steps of a compile, in the local and the shared cache."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence

from kbuild.cache.item import STEP, Item, MultipartOutput, Record
from kbuild.cache.remote import Remote
from kbuild.cache.store import Store
from kbuild.system import files


def _as_item(key: str, stored: MultipartOutput) -> Item:
    output = stored.packed()
    record = Record(
        key=key,
        recipe=key,
        suffix=STEP,
        output=files.digest(output),
        ok=True,
        log="",
        inputs={},
        system=files.digest(b""),
        visible="",
    )
    return Item(record, output, b"")


class StepCache:
    """Reads and writes step results in both caches. Whatever goes wrong with either cache counts as a miss."""

    def __init__(self, store: Store, remote: Callable[[], Remote | None] = lambda: None) -> None:
        self._store = store
        self._remote = remote
        self.root = store.root

    def _store_locally(self, item: Item) -> None:
        with contextlib.suppress(OSError):
            self._store.put_step(item)

    def _find(self, keys: Sequence[str]) -> Item | None:
        for key in keys:
            if item := self._store.get_step(key):
                return item
        remote = self._remote()
        item = remote.find_step(keys) if remote else None
        if item:
            self._store_locally(item)
        return item

    def get(self, *keys: str) -> MultipartOutput | None:
        """Returns the result that is stored under any of the keys, trying the local cache first."""
        item = self._find(keys)
        if item is None:
            return None
        try:
            return MultipartOutput.unpacked(item.output)
        except (ValueError, TypeError):
            return None

    def put(self, key: str, stored: MultipartOutput) -> None:
        item = _as_item(key, stored)
        self._store_locally(item)
        if remote := self._remote():
            remote.upload(item)
