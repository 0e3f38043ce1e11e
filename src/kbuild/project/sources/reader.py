"""Reads source files, and remembers their digests so that a result can later be checked for staleness."""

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

_MAX_CACHED_BYTES = 48 << 20


class FileRecord(NamedTuple):
    """Records the state of a file when it was read."""

    stamp: str | None
    digest: str | None  # None if the file is absent or cannot be read
    problem: str = ""  # why the file cannot be used as a source

    @property
    def is_absent(self) -> bool:
        return not self.digest and not self.problem

    def has_content_of(self, seen: FileRecord) -> bool:
        return (self.digest, self.problem) == (seen.digest, seen.problem)


class Reader:
    """Reads and digests files, and caches the most recently used texts.

    A file is digested once, when it is first needed, so make a new reader for each run. Threads may share a reader.
    """

    def __init__(self) -> None:
        self.seen: dict[str, FileRecord] = {}
        self.earlier: dict[str, FileRecord] = {}  # from another run; a file with the same stamp is not read again
        self._first_reads: dict[str, tuple[State | None, int]] = {}  # each file's state, and the time in nanoseconds
        self._files: OrderedDict[str, SourceFile] = OrderedDict()
        self._cached_bytes = 0
        self._lock = threading.Lock()

    def look(self, path: str) -> FileRecord:
        """Returns the file's stamp and digest, and reads the file if they are not yet known."""
        if path not in self.seen:
            earlier = self.earlier.get(path)
            if earlier and earlier.stamp and earlier.stamp == files.stamp(path):
                self.seen[path] = earlier
            else:
                self._read(path)
        return self.seen[path]

    def digest(self, path: str) -> str | None:
        return self.look(path).digest

    def learn(self, seen: dict[str, FileRecord]) -> None:
        """Merges in the states of files that were read here or by another reader."""
        for path, state in seen.items():
            if self.seen.setdefault(path, state).digest != state.digest:
                # The file changed during the run. A random digest makes every result that used it stale.
                self.seen[path] = FileRecord(None, os.urandom(16).hex())

    def _read(self, path: str) -> SourceFile | None:
        """Reads a file from disk, records its state, and caches its text. Returns None if it is unusable."""
        now = time.time_ns()
        state = files.state(path)
        if state is None:
            self.learn({path: FileRecord(None, None)})
            return None
        self._first_reads.setdefault(path, (state, now))
        try:
            content = files.read_file(path)
        except OSError as error:
            problem = error.strerror or "unreadable"
            if os.path.isdir(path) or not os.path.exists(path):
                problem = ""
            self.learn({path: FileRecord(state.stamp(now), None, problem)})
            return None
        self.learn({path: FileRecord(state.stamp(now), files.digest(content))})
        try:
            source = SourceFile(path, content)
        except SourceError as error:
            self.seen[path] = self.seen[path]._replace(problem=str(error))
            return None
        with self._lock:
            if self._files.setdefault(path, source) is source:
                self._cached_bytes += len(content)
            while self._cached_bytes > _MAX_CACHED_BYTES and len(self._files) > 1:
                _, oldest = self._files.popitem(last=False)
                self._cached_bytes -= len(oldest.text)
        return source

    def evict(self, path: str) -> None:
        """Drops the file's text and memo from memory, but keeps its digest."""
        with self._lock:
            if source := self._files.pop(path, None):
                self._cached_bytes -= len(source.text)
                source.memo.clear()

    def text_of(self, path: str) -> SourceFile | None:
        """Reads a source, or returns None if there is no such file or it is not source text."""
        seen = self.look(path)
        if not seen.digest or seen.problem:
            return None
        with self._lock:
            if path in self._files:
                self._files.move_to_end(path)
                return self._files[path]
        return self._read(path)

    def open(self, path: str) -> SourceFile | None:
        """Reads a source as `text_of` does, but raises SourceError for a file that is there and cannot be used."""
        source = self.text_of(path)
        if problem := self.seen[path].problem:
            raise SourceError(f"{files.display_path(path)}: {problem}")
        return source

    def options(self, path: str, boundary: Boundary | None) -> str | None:
        """Returns the text of an options file. One outside the boundary is not read, since messages quote it."""
        source = self.text_of(path) if boundary is None or boundary.may_quote(path) else None
        return encoding.to_path(source.text) if source else None

    def saved_since_read(self, paths: Iterable[str]) -> list[str]:
        """Lists the files that have changed since they were looked at, even if they were changed back."""
        new_reader = Reader()
        new_reader.earlier = self.seen

        def was_written(path: str) -> bool:
            old_state, _ = self._first_reads.get(path, (None, 0))
            new_state = files.state(path)
            return bool(self.digest(path) and old_state and new_state and old_state.modified != new_state.modified)

        return sorted(path for path in paths if new_reader.digest(path) != self.digest(path) or was_written(path))

    def may_have_changed(self, path: str, since: int) -> bool:
        """Tells whether the file could have differed from its digest at any time from `since` (nanoseconds) on."""
        digest = self.digest(path)
        state, read_at = self._first_reads.get(path, (None, 0))
        if digest is None or state is None or files.state(path) != state:
            return True
        if not state.is_young(min(read_at, since)):
            return False
        # The file was written so recently that another write could have left its timestamps as they are.
        return read_at > since or files.digest_of(path) != digest
