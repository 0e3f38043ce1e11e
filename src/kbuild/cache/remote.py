"""The shared cache. Whatever goes wrong with it costs a few seconds and one warning.

Objects are only ever created. Each key has a few numbered slots, so that a damaged object, or one built
against other system headers, does not block a good one.
"""

from __future__ import annotations

import contextlib
import functools
import queue
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from concurrent.futures import TimeoutError as WaitTimeoutError
from typing import Any, TypeVar

from kbuild.cache import buckets
from kbuild.cache import item as items
from kbuild.cache.item import Item
from kbuild.errors import KbuildError

T = TypeVar("T")

SLOTS = 4
# What a build may lose to the store: waiting for lookups that come to nothing, and for the last uploads.
LOOKUP_PATIENCE = 4.0
UPLOAD_PATIENCE = 4.0
# Most lookups of a cold build are misses, so they may also take this share of its time.
_SHARE_FOR_MISSES = 0.1
_THREADS = 16
_SCHEMES = ("s3", "gs", "az", "file")


def printable(url: str) -> str:
    """The URL without credentials."""
    scheme, _, rest = url.partition("://")
    return f"{scheme}://{rest.rpartition('@')[2].partition('?')[0]}" if rest else "(not a URL)"


def _kind_of(error: Exception) -> str:
    """Names an error without its text, which may hold a signed URL."""
    return str(error) if isinstance(error, buckets.Unusable) else type(error).__name__


class _Workers:
    """A pool of daemon threads: the standard pool would hold up the exit for a stalled request."""

    def __init__(self) -> None:
        self._tasks: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = queue.SimpleQueue()
        self._count = 0

    def submit(self, task: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        self._tasks.put((future, task))
        if self._count < _THREADS:
            self._count += 1
            threading.Thread(target=self._work, daemon=True).start()
        return future

    def _work(self) -> None:
        for future, task in iter(self._tasks.get, None):
            try:
                future.set_result(task())
            except Exception as error:
                future.set_exception(error)

    def close(self) -> None:
        for _ in range(self._count):
            self._tasks.put(None)


class _WaitingTime:
    """Counts the time in which any thread waited for the store since the last hit."""

    def __init__(self) -> None:
        self._guard = threading.Lock()
        self._opened = self._counted_until = time.monotonic()
        self._waiters = 0
        self._wasted = 0.0

    def _count(self, change_in_waiters: int) -> float:
        """Brings the count up to date, and returns the seconds that may still be wasted."""
        with self._guard:
            now = time.monotonic()
            if self._waiters:
                self._wasted += now - self._counted_until
            self._counted_until = now
            self._waiters += change_in_waiters
            return max(LOOKUP_PATIENCE + _SHARE_FOR_MISSES * (now - self._opened) - self._wasted, 0.0)

    @contextlib.contextmanager
    def timed(self) -> Iterator[float]:
        try:
            yield self._count(+1)
        finally:
            self._count(-1)

    def forgive(self) -> None:
        """Resets the count, as a hit saves a compile."""
        with self._guard:
            self._wasted = 0.0


class Remote:
    def __init__(self, url: str, *, read_only: bool, secret: bytes | None, warn: Callable[[str], object]) -> None:
        if url.partition("://")[0] not in _SCHEMES:
            raise KbuildError(f"the remote cache must be an s3://, gs://, az:// or file:// URL, not {printable(url)}")
        self._url = url
        self._read_only = read_only
        self._secret = secret
        self._warn = warn
        self._lookups, self._uploaders = _Workers(), _Workers()
        self._uploads: list[Future[None]] = []
        self._warned = self._down = False
        self._guard = threading.Lock()
        self._waiting = _WaitingTime()
        try:
            self._store = buckets.at(url)
        except ImportError as error:
            self._give_up(f"needs {error.name}: pip install obstore boto3")
        except buckets.Unusable as error:
            self._give_up(f"cannot be opened: {error}")
        except Exception as error:
            self._give_up(f"cannot be opened: {type(error).__name__}")

    def _warn_once(self, problem: str) -> None:
        with self._guard:
            first, self._warned = not self._warned, True
        if first:
            self._warn(f"the remote cache {printable(self._url)} {problem}")

    def _give_up(self, problem: str) -> None:
        self._down = True
        self._warn_once(f"{problem}; building without it")

    def _get(self, name: str) -> bytes | None:
        if self._down:
            return None
        try:
            return self._store.get(f"v1/{name[:2]}/{name}")
        except Exception as error:
            self._give_up(f"cannot be read ({_kind_of(error)})")
            return None

    def candidates(self, key: str) -> Iterator[Item]:
        """The sound objects under this key."""
        for slot in range(SLOTS):
            packed = self._get(f"{key}.{slot}")
            if packed is None:
                return
            try:
                item = items.unpack(packed, self._secret)
                if item.record.key != key:
                    raise ValueError("filed under another key")
            except ValueError:
                self._warn_once("holds damaged or wrongly signed entries; they count as misses")
            else:
                yield item

    def keys_of(self, recipe: str) -> Iterator[str]:
        for slot in range(SLOTS):
            if (found := self._get(f"{recipe}.key{slot}")) is None:
                return
            if len(found) == 64 and found.isalnum():
                yield found.decode()

    def look_up(self, search: Callable[[], T | None]) -> Future[T | None]:
        return self._lookups.submit(search)

    def wait_for(self, lookup: Future[T | None]) -> T | None:
        """Returns what the lookup finds. If the misses so far have taken too long, it does not wait."""
        if self._down and not lookup.done():
            return None
        with self._waiting.timed() as seconds_left:
            try:
                found = lookup.result(min(seconds_left, LOOKUP_PATIENCE))
            except WaitTimeoutError:
                found = None
                if seconds_left >= LOOKUP_PATIENCE:
                    self._give_up("is too slow")
        if found:
            self._waiting.forgive()
        return found

    def step(self, keys: Sequence[str]) -> Item | None:
        """Looks a step up under all the keys at once, and returns the item of the first that has one."""

        def first(key: str) -> Item | None:
            return next(self.candidates(key), None)

        lookups = [self.look_up(functools.partial(first, key)) for key in keys]
        return next(filter(None, map(self.wait_for, lookups)), None)

    def _create(self, names: list[str], content: bytes, is_as_good: Callable[[bytes], bool]) -> None:
        for name in names:
            if self._store.create(f"v1/{name[:2]}/{name}", content) or is_as_good(self._get(name) or b""):
                return

    def _upload(self, item: Item) -> None:
        record = item.record

        def is_as_good(packed: bytes) -> bool:
            try:
                other = items.unpack(packed, self._secret).record
            except ValueError:
                return False
            return (other.key, other.inputs, other.system, other.visible) == (
                record.key,
                record.inputs,
                record.system,
                record.visible,
            )

        try:
            if not (self._down or self._read_only):
                self._create([f"{record.key}.{n}" for n in range(SLOTS)], items.pack(item, self._secret), is_as_good)
                pointers = [
                    f"{record.recipe}.key{n}" for n in range(SLOTS if record.ok and record.suffix != items.STEP else 0)
                ]
                self._create(pointers, record.key.encode(), record.key.encode().__eq__)
        except Exception as error:
            self._read_only = True
            self._warn_once(
                f"cannot be written ({_kind_of(error)}); if that is meant, set KBUILD_REMOTE_CACHE_READ_ONLY=1"
            )

    def upload(self, item: Item) -> None:
        if not (self._down or self._read_only):
            self._uploads.append(self._uploaders.submit(lambda: self._upload(item)))

    def abandon(self) -> None:
        self._down = True

    def close(self) -> None:
        deadline = time.monotonic() + UPLOAD_PATIENCE
        try:
            if not self._down:
                for upload in self._uploads:
                    upload.result(max(deadline - time.monotonic(), 0))
        except WaitTimeoutError:
            self._warn_once("is too slow; some results were not uploaded")
        self._down = True
        self._lookups.close()
        self._uploaders.close()
