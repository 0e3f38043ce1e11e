"""Keeps the local cache. An entry is a record and an output; a reader checks both, so writers need no lock.

objects/ab/<key>.json     the record, after a line with its checksum
objects/ab/<key>.cubin    the output, which `compile` points to
objects/ab/<digest>.deps  the larger part of some evidence, shared by many records
objects/ab/<recipe>.key   the key last built from a recipe
objects/ab/<key>.step     the result of one step, packed as for the shared cache
"""

from __future__ import annotations

import contextlib
import os
import re
import time
from collections import defaultdict
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

from kbuild.cache import item as items
from kbuild.cache.item import STEP, Item, Record
from kbuild.system import checksummed, files, tally
from kbuild.system.folders import cache_dir, make_cache_folder
from kbuild.system.limits import parse_size
from kbuild.system.locks import locked

DEFAULT_MAX_BYTES = 10 << 30
# The folders of the cache, each with the names of the files that kbuild writes there.
_FILE_PATTERNS = {
    "objects": re.compile(r"\.?[0-9a-f]{64}\.(?:json|cubin|ptx|o|deps|key|step)(?:\.[0-9a-f]{12}\.tmp)?"),
    "locks": re.compile(r"[0-9a-f]{64}"),
    **dict.fromkeys(
        ("check", "tools", "history", "links", "commands", "stats"),
        re.compile(r"\.?[0-9a-f]{32}(?:\.[0-9a-f]{12}\.tmp)?"),
    ),
}
_TALLY_FILE = ".kbuild-tally"
# A lock or a temporary file this old was left by a run that was killed.
_ABANDONED_AFTER_SECONDS = 3600
# A `.deps` file counts as this much newer. It must outlive the records that use it, which a run may touch later.
_DEPS_EXTRA_SECONDS = 86400
# The tally of the cache's size misses what killed runs and other releases write, so it is recounted this often.
_RECOUNT_AFTER_SECONDS = 86400
# A full cache is cut to this share of its limit, so that the next result does not fill it again.
_SHARE_AFTER_TRIMMING = 0.9


_File = tuple[str, os.stat_result]


class Usage(NamedTuple):
    """Counts the entries, files and bytes that a cache holds, or that were removed from it."""

    entries: int
    files: int
    size: int


def limit(configured: str | None = None) -> int:
    """Returns the cache's limit in bytes. The environment wins over the configuration."""
    size = os.environ.get("KBUILD_CACHE_MAX_SIZE") or configured
    return parse_size(size) if size else DEFAULT_MAX_BYTES


def _touch(path: str) -> None:
    with contextlib.suppress(OSError):
        os.utime(path)


def _total_size(cache_files: Collection[_File]) -> int:
    return sum(status.st_size for _, status in cache_files)


def _usage_of(cache_files: Collection[_File]) -> Usage:
    entries = sum(path.endswith(".json") for path, _ in cache_files)
    return Usage(entries, len(cache_files), _total_size(cache_files))


def _last_use(group: Collection[_File]) -> float:
    """Returns when any of an entry's files was last used."""
    return max(status.st_mtime + (_DEPS_EXTRA_SECONDS if path.endswith(".deps") else 0) for path, status in group)


def _matching_files(folder: Path, pattern: re.Pattern[str]) -> Iterator[_File]:
    """Yields the folder's regular files whose names match. Raises OSError if the folder cannot be listed."""
    for child in os.scandir(folder):
        if pattern.fullmatch(child.name) and child.is_file(follow_symlinks=False):
            with contextlib.suppress(OSError):
                yield child.path, child.stat()


class Store:
    """Reads, writes and evicts the entries in one cache folder."""

    def __init__(self, root: Path, max_bytes: int = DEFAULT_MAX_BYTES) -> None:
        self.root = root
        self.max_bytes = max_bytes
        self._listings: dict[str, bytes] = {}

    def path(self, name: str, suffix: str) -> str:
        return f"{self.root}/objects/{name[:2]}/{name}{suffix}"

    def _read(self, name: str, suffix: str) -> bytes:
        return files.read_file(self.path(name, suffix), limit=None)

    def get(self, key: str, *, touch: bool = True) -> Item | None:
        """Returns the entry, or None if it is absent or damaged. `touch` marks it as recently used."""
        try:
            record = Record.from_json(checksummed.read(self.path(key, ".json")))
            output = self._read(key, record.suffix)
        except (OSError, ValueError):
            return None
        system = self.packed_evidence(record.system)
        if system is None or record.key != key or files.digest(output) != record.output:
            return None
        if touch:
            _touch(self.path(key, ".json"))
        return Item(record, output, system)

    def packed_evidence(self, digest: str) -> bytes | None:
        """Returns the packed evidence that has this digest, or None if it is absent or damaged."""
        if digest not in self._listings:
            with contextlib.suppress(OSError, ValueError):
                listing = self._read(digest, ".deps")
                if files.digest(listing) == digest:
                    self._listings[digest] = listing
                    _touch(self.path(digest, ".deps"))
        return self._listings.get(digest)

    def key_of(self, recipe: str) -> str | None:
        """Returns the key that was last built from the recipe, or None."""
        try:
            key = self._read(recipe, ".key").decode("ascii")
        except (OSError, ValueError):
            return None
        return key if _FILE_PATTERNS["locks"].fullmatch(key) else None

    def write(self, name: str, suffix: str, content: bytes, *, sync: bool = True) -> str:
        """Writes a file unless it has this content already, and returns its path. Raises OSError."""
        path = self.path(name, suffix)
        if files.digest_of(path) == files.digest(content):
            _touch(path)
        else:
            tally.write(self.root, path, content, sync=sync)
        return path

    def put(self, item: Item, *, sync: bool = True) -> str:
        """Stores an entry, and returns the output's path. The record goes last, so it never names a missing file."""
        record = item.record
        self.write(record.system, ".deps", item.system, sync=sync)
        path = self.write(record.key, record.suffix, item.output, sync=sync)
        self.write(record.key, ".json", checksummed.dumps(record.to_json()), sync=sync)
        if record.ok:
            self.write(record.recipe, ".key", record.key.encode(), sync=False)
        return path

    def get_step(self, key: str) -> Item | None:
        """Returns a step's result, or None if it is absent or damaged."""
        try:
            item = items.unpack(self._read(key, STEP), None)
        except (OSError, ValueError):
            return None
        _touch(self.path(key, STEP))
        return item if item.record.key == key else None

    def put_step(self, item: Item) -> None:
        """Stores a step's result. Raises OSError.

        The file is not synced: it is checked when it is read and can be made again, so it need not survive a power cut.
        """
        self.write(item.record.key, STEP, items.pack(item, None), sync=False)

    def trim(self, spare: Collection[str] = ()) -> None:
        """Evicts entries if the cache is over its limit, except for the keys in `spare`.

        A tally of the bytes written saves looking at every file until the limit is reached.
        """
        if not (written := tally.take(self.root)):
            return
        path = self.root / _TALLY_FILE
        now = time.time()
        with locked(self.lock_path(files.digest(b"tally")), lambda: time.time() < now + 2):
            size, counted_at = checksummed.read(path) or (0, 0)
            size += written
            if size > self.max_bytes or abs(now - counted_at) > _RECOUNT_AFTER_SECONDS:
                with contextlib.suppress(OSError):
                    self.prune(int(self.max_bytes * _SHARE_AFTER_TRIMMING), spare=spare)
                size = self.usage().size
                counted_at = now
            # This write bypasses `tally.write`, or each trim would leave bytes for the next one to count.
            with contextlib.suppress(OSError):
                files.write_atomically(path, checksummed.dumps([size, counted_at]), sync=False)

    def lock_path(self, key: str) -> Path:
        with contextlib.suppress(OSError):
            make_cache_folder(self.root, "locks")
        return self.root / "locks" / key

    def _files(self) -> Iterator[_File]:
        """Yields only the files that kbuild made, since the folder may hold other things."""
        for name, pattern in _FILE_PATTERNS.items():
            top = self.root / name
            folders = sorted(top.glob("[0-9a-f][0-9a-f]")) if name == "objects" else [top]
            for folder in folders:
                with contextlib.suppress(OSError):
                    if not (folder.is_symlink() or top.is_symlink()):
                        yield from _matching_files(folder, pattern)

    def keys(self) -> list[str]:
        return sorted(Path(path).stem for path, _ in self._files() if path.endswith(".json"))

    def usage(self) -> Usage:
        return _usage_of(list(self._files()))

    def _remove(self, cache_files: Collection[_File]) -> Usage:
        """Removes the files, records first, so that no record names a missing file."""
        removed = []
        for path, status in sorted(cache_files, key=lambda file: not file[0].endswith(".json")):
            with contextlib.suppress(FileNotFoundError):
                os.unlink(path)
                removed.append((path, status))
        return _usage_of(removed)

    def prune(self, max_bytes: int, *, max_age: float | None = None, spare: Collection[str] = ()) -> Usage:
        """Removes the least recently used entries until the rest fit, and returns what was removed.

        It also removes the entries that were not used for `max_age` seconds, and the files that killed runs left
        behind. The keys in `spare` stay.
        """
        groups = defaultdict(list)
        to_remove = []
        now = time.time()
        for path, status in self._files():
            folder, name = os.path.split(path)
            if not name.endswith(".tmp") and not folder.endswith("locks"):
                groups[name.partition(".")[0]].append((path, status))
            elif now - status.st_mtime > _ABANDONED_AFTER_SECONDS:
                to_remove.append((path, status))

        size = sum(map(_total_size, groups.values()))
        for key in sorted(groups, key=lambda key: _last_use(groups[key])):
            if key in spare:
                continue
            group = groups[key]
            is_too_old = max_age is not None and now - _last_use(group) > max_age
            if size > max_bytes or is_too_old:
                to_remove += group
                size -= _total_size(group)
        return self._remove(to_remove)

    def clear(self) -> Usage:
        """Removes every file that kbuild made in the cache, and returns what was removed."""
        removed = self._remove(list(self._files()))
        if checksummed.read(self.root / _TALLY_FILE):
            (self.root / _TALLY_FILE).unlink(missing_ok=True)
        for folder in (*self.root.glob("objects/[0-9a-f][0-9a-f]"), *(self.root / name for name in _FILE_PATTERNS)):
            with contextlib.suppress(OSError):
                folder.rmdir()
        return removed

    def remove_damaged(self) -> list[str]:
        """Removes the entries that cannot be read back, and returns their keys."""
        damaged = {key for key in self.keys() if self.get(key, touch=False) is None}
        self._remove([(path, status) for path, status in self._files() if Path(path).stem in damaged])
        return sorted(damaged)


def keep_to_the_limit(configured: str | None = None) -> None:
    """Trims the cache after a command that wrote only notes to it. Notes are small, but many of them add up."""
    if tally.has_grown():
        Store(cache_dir(), limit(configured)).trim()
