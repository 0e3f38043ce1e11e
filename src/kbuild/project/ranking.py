"""Orders the entries that a change affects, so that `check` and `verify` spend a budget where errors are likeliest.

A witness of a changed header is an entry that probably uses the changed code, so that compiling it tests the change.
"""

from __future__ import annotations

import itertools
import os
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from kbuild.project.changes import Change
from kbuild.project.lock.fingerprint import Fingerprinter
from kbuild.project.manifest.model import Entry
from kbuild.project.sources.declarations import Users

# Only this many of a file's changed declarations get witnesses of their own.
_MAX_NAMES = 32
_MAX_WITNESSES = 3  # for one declaration on one target


class ChangeRanker:
    """Picks the cheapest entries that between them exercise a change."""

    def __init__(self, changes: Mapping[Entry, Change], fingerprinter: Fingerprinter) -> None:
        self._changes = changes
        self._fingerprinter = fingerprinter
        self._users = Users(fingerprinter.scanner.reader)
        self._costs: dict[tuple[str, ...], int] = {}

    def cost(self, entry: Entry) -> int:
        """Estimates the entry's compile time, as the size in bytes of the files that it may include.

        Its sources count four times as much as its headers, since more of their code is likely to be used.
        """
        paths = self._fingerprinter.scanned(entry).files
        if paths not in self._costs:
            sources = {entry.locate(source.path) for source in entry.sources}
            self._costs[paths] = sum(os.path.getsize(path) * (4 if path in sources else 1) for path in paths)
        return self._costs[paths]

    def _uses(self, entry: Entry, name: str) -> bool:
        sources = [entry.locate(source.path) for source in entry.sources]
        return self._users.reaches(name, sources, self._fingerprinter.scanned(entry).files)

    def _cheapest_users(self, name: str, candidates: Sequence[Entry]) -> list[Entry]:
        """Returns the first few candidates that use the name, each with a different set of headers.

        An entry may mention a name and never instantiate its code, so the entries should differ from one another.
        """
        users_by_headers: dict[frozenset[str], Entry] = {}
        for entry in candidates:
            headers = frozenset(self._fingerprinter.scanned(entry).files[len(entry.sources) :])
            has_room = headers not in users_by_headers and len(users_by_headers) < _MAX_WITNESSES
            if has_room and self._uses(entry, name):
                users_by_headers[headers] = entry
        return list(users_by_headers.values())

    def _witnesses(self) -> Iterator[Entry]:
        """Yields, for each changed header and each target, cheap entries that between them use what changed."""
        includers: dict[tuple[str, str], list[Entry]] = defaultdict(list)
        for entry in sorted(self._changes, key=self.cost):
            for path in self._changes[entry].spans:
                includers[path, entry.arch].append(entry)
        choices: list[list[Entry]] = []
        for (path, _), entries in includers.items():
            names = sorted(self._users.names_at(path, self._changes[entries[0]].spans[path]))
            users_per_name = [self._cheapest_users(name, entries) for name in names[:_MAX_NAMES]]
            if any(users_per_name):
                choices += filter(None, users_per_name)
            else:
                choices.append(entries[:1])
        # Every name gets its first witness before any name gets its second.
        for rank in itertools.zip_longest(*choices):
            yield from sorted(filter(None, rank), key=self.cost)

    def entries(self) -> list[Entry]:
        """Lists the entries whose own source changed, and then the witnesses of the changed headers."""
        edited = sorted((entry for entry, change in self._changes.items() if change.is_direct), key=self.cost)
        return list(dict.fromkeys([*edited, *self._witnesses()]))
