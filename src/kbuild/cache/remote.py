"""Reads and writes the shared cache. Whatever goes wrong with it costs a few seconds and one warning.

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
from kbuild.cache.item import Item, Record
from kbuild.errors import KbuildError

T = TypeVar("T")

SLOTS = 4
# How long a build may wait for lookups that miss, and for its last uploads.
_LOOKUP_SECONDS = 4.0
_UPLOAD_SECONDS = 4.0
# Most lookups of a cold build are misses, so they may also take this share of its time.
_SHARE_FOR_MISSES = 0.1
_THREADS = 16
_SCHEMES = ("s3", "gs", "az", "file")


def url_without_credentials(url: str) -> str:
    """Returns the URL without its credentials and its query."""
    scheme, _, rest = url.partition("://")
    return f"{scheme}://{rest.rpartition('@')[2].partition('?')[0]}" if rest else "(not a URL)"


def _describe_error(error: Exception) -> str:
    """Describes an error by its type, since its text may hold a signed URL. Only a BucketError's text is safe."""
    return str(error) if isinstance(error, buckets.BucketError) else type(error).__name__


class _Workers:
    """Runs tasks on daemon threads. The standard pool would hold up the exit for a stalled request."""

    def __init__(self) -> None:
        self._tasks: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = queue.SimpleQueue()
        self._thread_count = 0

    def submit(self, task: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        self._tasks.put((future, task))
        if self._thread_count < _THREADS:
            self._thread_count += 1
            threading.Thread(target=self._work, daemon=True).start()
        return future

    def _work(self) -> None:
        for future, task in iter(self._tasks.get, None):
            try:
                future.set_result(task())
            except Exception as error:
                future.set_exception(error)

    def close(self) -> None:
        for _ in range(self._thread_count):
            self._tasks.put(None)


class _WaitingTime:
    """Counts the time in which any thread waited for the store since the last hit."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._opened_at = self._counted_until = time.monotonic()
        self._waiters = 0
        self._wasted_seconds = 0.0

    def _update(self, change_in_waiters: int) -> float:
        """Brings the count up to date, and returns the seconds that may still be wasted."""
        with self._lock:
            now = time.monotonic()
            if self._waiters:
                self._wasted_seconds += now - self._counted_until
            self._counted_until = now
            self._waiters += change_in_waiters
            return max(_LOOKUP_SECONDS + _SHARE_FOR_MISSES * (now - self._opened_at) - self._wasted_seconds, 0.0)

    @contextlib.contextmanager
    def waiting(self) -> Iterator[float]:
        """Counts the block as time spent waiting, and yields the seconds that may still be wasted."""
        try:
            yield self._update(+1)
        finally:
            self._update(-1)

    def reset(self) -> None:
        """Resets the count after a hit, since a hit saves a compile."""
        with self._lock:
            self._wasted_seconds = 0.0


def _object_path(name: str) -> str:
    return f"v1/{name[:2]}/{name}"


def _key_and_evidence(record: Record) -> tuple[object, ...]:
    return record.key, record.inputs, record.system, record.visible


class Remote:
    """Looks up and uploads entries in background threads, and stops using the shared cache once it fails."""

    def __init__(self, url: str, *, read_only: bool, secret: bytes | None, warn: Callable[[str], object]) -> None:
        if url.partition("://")[0] not in _SCHEMES:
            raise KbuildError(
                f"the remote cache must be an s3://, gs://, az:// or file:// URL, not {url_without_credentials(url)}"
            )
        self._url = url
        self._read_only = read_only
        self._secret = secret
        self._warn = warn
        self._lookups = _Workers()
        self._uploaders = _Workers()
        self._uploads: list[Future[None]] = []
        self._has_warned = False
        self._is_down = False
        self._lock = threading.Lock()
        self._waiting_time = _WaitingTime()
        try:
            self._bucket = buckets.open_bucket(url)
        except ImportError as error:
            self._give_up(f"needs {error.name}: pip install obstore boto3")
        except buckets.BucketError as error:
            self._give_up(f"cannot be opened: {error}")
        except Exception as error:
            self._give_up(f"cannot be opened: {type(error).__name__}")

    def _warn_once(self, problem: str) -> None:
        with self._lock:
            is_first = not self._has_warned
            self._has_warned = True
        if is_first:
            self._warn(f"the remote cache {url_without_credentials(self._url)} {problem}")

    def _give_up(self, problem: str) -> None:
        self._is_down = True
        self._warn_once(f"{problem}; building without it")

    def _get(self, name: str) -> bytes | None:
        if self._is_down:
            return None
        try:
            return self._bucket.get(_object_path(name))
        except Exception as error:
            self._give_up(f"cannot be read ({_describe_error(error)})")
            return None

    def candidates(self, key: str) -> Iterator[Item]:
        """Yields the intact items that are stored under the key."""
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
        """Yields the keys that have been built from the recipe."""
        for slot in range(SLOTS):
            key = self._get(f"{recipe}.key{slot}")
            if key is None:
                return
            if len(key) == 64 and key.isalnum():
                yield key.decode()

    def look_up(self, search: Callable[[], T | None]) -> Future[T | None]:
        """Starts a search in the background. Pass the returned future to `wait_for`."""
        return self._lookups.submit(search)

    def wait_for(self, lookup: Future[T | None]) -> T | None:
        """Returns what the lookup finds. If the misses so far have taken too long, it does not wait."""
        if self._is_down and not lookup.done():
            return None
        with self._waiting_time.waiting() as seconds_left:
            try:
                result = lookup.result(min(seconds_left, _LOOKUP_SECONDS))
            except WaitTimeoutError:
                result = None
                if seconds_left >= _LOOKUP_SECONDS:
                    self._give_up("is too slow")
        if result:
            self._waiting_time.reset()
        return result

    def find_step(self, keys: Sequence[str]) -> Item | None:
        """Looks a step up under all the keys at once, and returns the item of the first key that has one."""

        def first_candidate(key: str) -> Item | None:
            return next(self.candidates(key), None)

        lookups = [self.look_up(functools.partial(first_candidate, key)) for key in keys]
        for lookup in lookups:
            if item := self.wait_for(lookup):
                return item
        return None

    def _create(self, names: list[str], content: bytes, is_equivalent: Callable[[bytes], bool]) -> None:
        """Writes the content to the first free slot, unless an earlier slot holds an equivalent object."""
        for name in names:
            if self._bucket.create(_object_path(name), content) or is_equivalent(self._get(name) or b""):
                return

    def _upload(self, item: Item) -> None:
        """Uploads the item. For a successful compile, it also points the recipe at the item's key."""
        if self._is_down or self._read_only:
            return
        record = item.record

        def is_equivalent(packed: bytes) -> bool:
            try:
                stored_record = items.unpack(packed, self._secret).record
            except ValueError:
                return False
            return _key_and_evidence(stored_record) == _key_and_evidence(record)

        try:
            slots = [f"{record.key}.{slot}" for slot in range(SLOTS)]
            self._create(slots, items.pack(item, self._secret), is_equivalent)
            if record.ok and record.suffix != items.STEP:
                key = record.key.encode()
                pointer_slots = [f"{record.recipe}.key{slot}" for slot in range(SLOTS)]
                self._create(pointer_slots, key, lambda stored_key: stored_key == key)
        except Exception as error:
            self._read_only = True
            self._warn_once(
                f"cannot be written ({_describe_error(error)}); if that is meant, set KBUILD_REMOTE_CACHE_READ_ONLY=1"
            )

    def upload(self, item: Item) -> None:
        """Starts uploading the item in the background, unless the cache is read-only or has failed."""
        if not (self._is_down or self._read_only):
            self._uploads.append(self._uploaders.submit(lambda: self._upload(item)))

    def abandon(self) -> None:
        """Stops using the shared cache without a warning, so that `close` waits for no upload."""
        self._is_down = True

    def close(self) -> None:
        """Waits a few seconds for the remaining uploads, and then stops the threads."""
        deadline = time.monotonic() + _UPLOAD_SECONDS
        try:
            if not self._is_down:
                for upload in self._uploads:
                    upload.result(max(deadline - time.monotonic(), 0))
        except WaitTimeoutError:
            self._warn_once("is too slow; some results were not uploaded")
        self._is_down = True
        self._lookups.close()
        self._uploaders.close()
