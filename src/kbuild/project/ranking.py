"""Puts the entries that a change affects in order, the most telling first, for `check` and `verify` with a budget."""

from __future__ import annotations

import itertools
import os
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from kbuild.project.changes import Change
from kbuild.project.lock.fingerprint import Fingerprinter
from kbuild.project.manifest.model import Entry
from kbuild.project.sources.declarations import Users

# A change of more declarations than this is not followed name by name.
_MOST_NAMES = 32
_MOST_WITNESSES = 3  # of one declaration on one target


class ChangeRanker:
    def __init__(self, changes: Mapping[Entry, Change], fingerprinter: Fingerprinter) -> None:
        self._changes = changes
        self._fingerprinter = fingerprinter
        self._users = Users(fingerprinter.scanner.reader)
        self._costs: dict[tuple[str, ...], int] = {}

    def cost(self, entry: Entry) -> int:
        """The bytes of its own code. Those that few units share count for more, as they are likely to be used."""
        paths = self._fingerprinter.scanned(entry).files
        if paths not in self._costs:
            own = {entry.locate(source.path) for source in entry.sources}
            self._costs[paths] = sum(os.path.getsize(path) * (4 if path in own else 1) for path in paths)
        return self._costs[paths]

    def _uses(self, entry: Entry, name: str) -> bool:
        sources = [entry.locate(source.path) for source in entry.sources]
        return self._users.get_to(name, sources, self._fingerprinter.scanned(entry).files)

    def _cheapest_users(self, name: str, among: Sequence[Entry]) -> list[Entry]:
        """A name may lead to code that a unit never instantiates, so they are of different families of headers."""
        found: dict[frozenset[str], Entry] = {}
        for entry in among:
            headers = frozenset(self._fingerprinter.scanned(entry).files[len(entry.sources) :])
            if headers not in found and len(found) < _MOST_WITNESSES and self._uses(entry, name):
                found[headers] = entry
        return list(found.values())

    def _witnesses(self) -> Iterator[Entry]:
        """For each changed header and each target, cheap entries that between them use what changed."""
        including: dict[tuple[str, str], list[Entry]] = defaultdict(list)
        for entry in sorted(self._changes, key=self.cost):
            for path in self._changes[entry].spans:
                including[path, entry.arch].append(entry)
        choices: list[list[Entry]] = []
        for (path, _), entries in including.items():
            names = sorted(self._users.names_at(path, self._changes[entries[0]].spans[path]))
            users = [found for name in names[:_MOST_NAMES] if (found := self._cheapest_users(name, entries))]
            choices += users or [entries[:1]]
        for rank in itertools.zip_longest(*choices):
            yield from sorted(filter(None, rank), key=self.cost)

    def entries(self) -> list[Entry]:
        """Lists the entries whose own source changed, and then the witnesses of the changed headers."""
        own = sorted((entry for entry, change in self._changes.items() if change.is_direct), key=self.cost)
        return list(dict.fromkeys([*own, *self._witnesses()]))
