"""Reads each source once, and remembers what was read so that results can be checked for staleness."""

from __future__ import annotations

import hashlib
import os
from collections import OrderedDict
from typing import NamedTuple

from kbuild import files
from kbuild.analysis.source import SourceFile
from kbuild.errors import SourceError

_KEPT_BYTES = 48 << 20


class Seen(NamedTuple):
    stamp: str | None
    digest: str | None  # None if the file is absent or cannot be read
    problem: str = ""


class Library:
    def __init__(self) -> None:
        self.seen: dict[str, Seen] = {}
        self.earlier: dict[str, Seen] = {}  # from another run: an unmoved stamp saves reading the file
        self._files: OrderedDict[str, SourceFile] = OrderedDict()
        self._size = 0

    def look(self, path: str) -> Seen:
        if path not in self.seen:
            earlier = self.earlier.get(path)
            if earlier and earlier.stamp and earlier.stamp == files.stamp(path):
                self.seen[path] = earlier
            else:
                self._read(path)
        return self.seen[path]

    def learn(self, seen: dict[str, Seen]) -> None:
        for path, state in seen.items():
            if self.seen.setdefault(path, state).digest != state.digest:
                # It changed under us, so no result that used it may be trusted later.
                self.seen[path] = Seen(None, os.urandom(16).hex())

    def _read(self, path: str) -> SourceFile | None:
        stamp = files.stamp(path)
        try:
            content = files.read_file(path)
        except (OSError, ValueError) as error:
            absent = not isinstance(error, OSError) or not os.path.exists(path) or os.path.isdir(path)
            self.seen[path] = Seen(stamp, None, "" if absent else getattr(error, "strerror", ""))
            return None
        self.learn({path: Seen(stamp, hashlib.sha256(content).hexdigest())})
        try:
            source = self._files[path] = SourceFile(path, content)
        except SourceError as error:
            self.seen[path] = self.seen[path]._replace(problem=str(error))
            return None
        self._size += len(content)
        while self._size > _KEPT_BYTES and len(self._files) > 1:
            self._size -= len(self._files.popitem(last=False)[1].text)
        return source

    def let_go(self, path: str) -> None:
        if source := self._files.pop(path, None):
            self._size -= len(source.text)
            source.summaries.clear()

    def open(self, path: str) -> SourceFile | None:
        """None if there is no such file."""
        seen = self.look(path)
        if path in self._files:
            self._files.move_to_end(path)
            return self._files[path]
        source = self._read(path) if seen.digest and not seen.problem else None
        if problem := self.seen[path].problem:
            raise SourceError(f"{files.shown(path)}: {problem}")
        return source
