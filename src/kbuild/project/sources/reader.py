"""The one reader of sources. It remembers what it saw, so that a result can be checked for staleness."""

from __future__ import annotations

import os
import threading
import time
from collections import OrderedDict
from collections.abc import Iterable
from typing import NamedTuple

from kbuild.errors import SourceError
from kbuild.project.sources.text import SourceFile
from kbuild.system import encoding, files
from kbuild.system.files import State
from kbuild.system.privacy import Boundary

_KEPT_BYTES = 48 << 20


class Seen(NamedTuple):
    stamp: str | None
    digest: str | None  # None if the file is absent or cannot be read
    problem: str = ""  # why it is no source text

    @property
    def is_absent(self) -> bool:
        return not self.digest and not self.problem

    def has_content_of(self, other: Seen) -> bool:
        return (self.digest, self.problem) == (other.digest, other.problem)


class Reader:
    """A file is digested once, when it is first needed, so make a new one for each run. Threads may share it."""

    def __init__(self) -> None:
        self.seen: dict[str, Seen] = {}
        self.earlier: dict[str, Seen] = {}  # from another run: an unmoved stamp saves reading the file
        self._first_reads: dict[str, tuple[State | None, int]] = {}  # and when, in nanoseconds
        self._files: OrderedDict[str, SourceFile] = OrderedDict()
        self._size = 0
        self._guard = threading.Lock()

    def look(self, path: str) -> Seen:
        if path not in self.seen:
            earlier = self.earlier.get(path)
            if earlier and earlier.stamp and earlier.stamp == files.stamp(path):
                self.seen[path] = earlier
            else:
                self._read(path)
        return self.seen[path]

    def digest(self, path: str) -> str | None:
        return self.look(path).digest

    def learn(self, seen: dict[str, Seen]) -> None:
        for path, state in seen.items():
            if self.seen.setdefault(path, state).digest != state.digest:
                # It changed under us, so no result that used it may be trusted later.
                self.seen[path] = Seen(None, os.urandom(16).hex())

    def _read(self, path: str) -> SourceFile | None:
        now, state = time.time_ns(), files.state(path)
        if state is None:
            self.learn({path: Seen(None, None)})
            return None
        self._first_reads.setdefault(path, (state, now))
        try:
            content = files.read_file(path)
        except OSError as error:
            problem = "" if os.path.isdir(path) or not os.path.exists(path) else error.strerror or "unreadable"
            self.learn({path: Seen(state.stamp(now), None, problem)})
            return None
        self.learn({path: Seen(state.stamp(now), files.digest(content))})
        try:
            source = SourceFile(path, content)
        except SourceError as error:
            self.seen[path] = self.seen[path]._replace(problem=str(error))
            return None
        with self._guard:
            if self._files.setdefault(path, source) is source:
                self._size += len(content)
            while self._size > _KEPT_BYTES and len(self._files) > 1:
                self._size -= len(self._files.popitem(last=False)[1].text)
        return source

    def let_go(self, path: str) -> None:
        with self._guard:
            if source := self._files.pop(path, None):
                self._size -= len(source.text)
                source.memo.clear()

    def text_of(self, path: str) -> SourceFile | None:
        """Reads a source; None if there is no such file, or it is no source text."""
        seen = self.look(path)
        if not seen.digest or seen.problem:
            return None
        with self._guard:
            if path in self._files:
                self._files.move_to_end(path)
                return self._files[path]
        return self._read(path)

    def open(self, path: str) -> SourceFile | None:
        """Reads a source as `text_of` does, but raises SourceError for a file that is there and cannot be used."""
        source = self.text_of(path)
        if problem := self.seen[path].problem:
            raise SourceError(f"{files.shown(path)}: {problem}")
        return source

    def options(self, path: str, boundary: Boundary | None) -> str | None:
        """The text of a file of options. Its words end up in messages, so one outside the boundary is not read."""
        source = self.text_of(path) if boundary is None or boundary.holds(path) else None
        return encoding.to_path(source.text) if source else None

    def saved_since_read(self, paths: Iterable[str]) -> list[str]:
        """Lists the files that have changed since they were looked at, even if they were changed back."""
        again = Reader()
        again.earlier = self.seen

        def was_written(path: str) -> bool:
            state, now = self._first_reads.get(path, (None, 0))[0], files.state(path)
            return bool(self.digest(path) and state and now and state.modified != now.modified)

        return sorted(path for path in paths if again.digest(path) != self.digest(path) or was_written(path))

    def has_moved(self, path: str, since: int) -> bool:
        """Could the file have held anything but what was digested, at any time from `since` (in nanoseconds) on?"""
        digest = self.digest(path)
        state, read_at = self._first_reads.get(path, (None, 0))
        if digest is None or state is None or files.state(path) != state:
            return True
        return state.is_young(min(read_at, since)) and (read_at > since or files.digest_of(path) != digest)
