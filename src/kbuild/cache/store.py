"""The local cache. An entry is a record and an output; a reader checks both, so writers need no lock.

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
from kbuild.errors import KbuildError
from kbuild.system import checksummed, files, tally
from kbuild.system.folders import cache_dir, make_cache_folder
from kbuild.system.locks import locked

DEFAULT_MAX_BYTES = 10 << 30
_OURS = {
    "objects": re.compile(r"\.?[0-9a-f]{64}\.(?:json|cubin|ptx|o|deps|key|step)(?:\.[0-9a-f]{12}\.tmp)?"),
    "locks": re.compile(r"[0-9a-f]{64}"),
    **dict.fromkeys(
        ("check", "tools", "history", "links", "commands", "stats"),
        re.compile(r"\.?[0-9a-f]{32}(?:\.[0-9a-f]{12}\.tmp)?"),
    ),
}
_TALLY = ".kbuild-tally"
_ABANDONED_AFTER = 3600
# A list of headers must outlive the records that use it, though they may be touched later in a run.
_SHARED_LEAD = 86400
# The tally of the cache's size misses what killed runs and other releases write, so it is taken anew this often.
_TALLY_LASTS = 86400
# A full cache is cut to this share of its limit, so that the next result does not fill it again.
_AFTER_TRIMMING = 0.9


class Usage(NamedTuple):
    entries: int
    files: int
    size: int


def parse_size(text: str) -> int:
    match = re.fullmatch(r"\s*(\d{1,15}(?:\.\d+)?)\s*([KMGT]?)(?:i?B)?\s*", text, re.I)
    if match is None:
        raise KbuildError(f"{text!r} is not a size; write one such as 500M or 5G")
    return int(float(match[1]) * 1024 ** " KMGT".index(match[2].upper() or " "))


def limit(configured: str | None = None) -> int:
    """Returns the cache's limit in bytes. The environment wins over the configuration."""
    size = os.environ.get("KBUILD_CACHE_MAX_SIZE") or configured
    return parse_size(size) if size else DEFAULT_MAX_BYTES


def _touch(path: str) -> None:
    with contextlib.suppress(OSError):
        os.utime(path)


class Store:
    def __init__(self, root: Path, max_bytes: int = DEFAULT_MAX_BYTES) -> None:
        self.root = root
        self.max_bytes = max_bytes
        self._systems: dict[str, bytes] = {}

    def path(self, name: str, suffix: str) -> str:
        return f"{self.root}/objects/{name[:2]}/{name}{suffix}"

    def _read(self, name: str, suffix: str) -> bytes:
        return files.read_file(self.path(name, suffix), limit=None)

    def get(self, key: str, *, touch: bool = True) -> Item | None:
        """Returns the entry, or None if it is absent or damaged."""
        try:
            record = Record.from_json(checksummed.read(self.path(key, ".json")))
            output = self._read(key, record.suffix)
        except (OSError, ValueError):
            return None
        system = self.system(record.system)
        if system is None or record.key != key or files.digest(output) != record.output:
            return None
        if touch:
            _touch(self.path(key, ".json"))
        return Item(record, output, system)

    def system(self, digest: str) -> bytes | None:
        if digest not in self._systems:
            with contextlib.suppress(OSError, ValueError):
                if files.digest(listing := self._read(digest, ".deps")) == digest:
                    self._systems[digest] = listing
                    _touch(self.path(digest, ".deps"))
        return self._systems.get(digest)

    def key_of(self, recipe: str) -> str | None:
        try:
            key = self._read(recipe, ".key").decode("ascii")
        except (OSError, ValueError):
            return None
        return key if _OURS["locks"].fullmatch(key) else None

    def write(self, name: str, suffix: str, content: bytes, *, sync: bool = True) -> str:
        """Raises OSError."""
        path = self.path(name, suffix)
        if files.digest_of(path) == files.digest(content):
            _touch(path)
        else:
            tally.write(self.root, path, content, sync=sync)
        return path

    def put(self, item: Item, *, sync: bool = True) -> str:
        """Returns the output's path. The record goes last, so that it never names what is not there."""
        record = item.record
        self.write(record.system, ".deps", item.system, sync=sync)
        path = self.write(record.key, record.suffix, item.output, sync=sync)
        self.write(record.key, ".json", checksummed.dumps(record.to_json()), sync=sync)
        if record.ok:
            self.write(record.recipe, ".key", record.key.encode(), sync=False)
        return path

    def get_step(self, key: str) -> Item | None:
        try:
            item = items.unpack(self._read(key, STEP), None)
        except (OSError, ValueError):
            return None
        _touch(self.path(key, STEP))
        return item if item.record.key == key else None

    def put_step(self, item: Item) -> None:
        """Raises OSError. It is checked when it is read and can be made again, so it need not survive a power cut."""
        self.write(item.record.key, STEP, items.pack(item, None), sync=False)

    def trim(self, spare: Collection[str] = ()) -> None:
        """Keeps to the limit. A tally of what has been written spares looking at every file until it is reached."""
        if not (written := tally.take(self.root)):
            return
        path, now = self.root / _TALLY, time.time()
        with locked(self.lock_path(files.digest(b"tally")), lambda: time.time() < now + 2):
            size, taken = checksummed.read(path) or (0, 0)
            size += written
            if size > self.max_bytes or abs(now - taken) > _TALLY_LASTS:
                with contextlib.suppress(OSError):
                    self.prune(int(self.max_bytes * _AFTER_TRIMMING), spare=spare)
                size, taken = self.usage().size, now
            # Written past the tally, or each trim would leave something for the next.
            with contextlib.suppress(OSError):
                files.write_atomically(path, checksummed.dumps([size, taken]), sync=False)

    def lock_path(self, key: str) -> Path:
        with contextlib.suppress(OSError):
            make_cache_folder(self.root, "locks")
        return self.root / "locks" / key

    def _files(self) -> Iterator[tuple[str, os.stat_result]]:
        """Only what kbuild made: the folder may hold other things."""
        for name, pattern in _OURS.items():
            top = self.root / name
            for folder in sorted(top.glob("[0-9a-f][0-9a-f]")) if name == "objects" else [top]:
                with contextlib.suppress(OSError):
                    if not (folder.is_symlink() or top.is_symlink()):
                        for child in os.scandir(folder):
                            if pattern.fullmatch(child.name) and child.is_file(follow_symlinks=False):
                                with contextlib.suppress(OSError):
                                    yield child.path, child.stat()

    def keys(self) -> list[str]:
        return sorted(Path(path).stem for path, _ in self._files() if path.endswith(".json"))

    def usage(self) -> Usage:
        found = list(self._files())
        return Usage(sum(path.endswith(".json") for path, _ in found), len(found), sum(s.st_size for _, s in found))

    def _remove(self, paths: Collection[tuple[str, os.stat_result]]) -> Usage:
        removed = []
        for path, status in sorted(paths, key=lambda item: not item[0].endswith(".json")):
            with contextlib.suppress(FileNotFoundError):
                os.unlink(path)
                removed.append((path, status))
        return Usage(
            sum(path.endswith(".json") for path, _ in removed), len(removed), sum(s.st_size for _, s in removed)
        )

    def prune(self, max_bytes: int, *, max_age: float | None = None, spare: Collection[str] = ()) -> Usage:
        """Remove the least recently used entries until the rest fit, and what killed runs left behind."""
        groups = defaultdict(list)
        doomed, now = [], time.time()
        for path, status in self._files():
            folder, name = os.path.split(path)
            if not name.endswith(".tmp") and not folder.endswith("locks"):
                groups[name.partition(".")[0]].append((path, status))
            elif now - status.st_mtime > _ABANDONED_AFTER:
                doomed.append((path, status))

        def last_use(name: str) -> float:
            return max(
                status.st_mtime + (_SHARED_LEAD if path.endswith(".deps") else 0) for path, status in groups[name]
            )

        size = sum(status.st_size for group in groups.values() for _, status in group)
        for name in sorted(groups, key=last_use):
            if name not in spare and (size > max_bytes or (max_age is not None and now - last_use(name) > max_age)):
                doomed += groups[name]
                size -= sum(status.st_size for _, status in groups[name])
        return self._remove(doomed)

    def clear(self) -> Usage:
        removed = self._remove(list(self._files()))
        if checksummed.read(self.root / _TALLY):
            (self.root / _TALLY).unlink(missing_ok=True)
        for folder in (*self.root.glob("objects/[0-9a-f][0-9a-f]"), *(self.root / name for name in _OURS)):
            with contextlib.suppress(OSError):
                folder.rmdir()
        return removed

    def remove_damaged(self) -> list[str]:
        damaged = {key for key in self.keys() if self.get(key, touch=False) is None}
        self._remove([item for item in self._files() if Path(item[0]).stem in damaged])
        return sorted(damaged)


def keep_to_the_limit(configured: str | None = None) -> None:
    """Trims the cache after a command that wrote only notes to it. Those are small, but a run of them adds up."""
    if tally.has_grown():
        Store(cache_dir(), limit(configured)).trim()
