"""Merges what a build says now with a manifest that may have been edited by hand.

The key `recorded` holds a short digest of each item that the build had the last time. An item of the manifest's that is
not among them was added by hand, and one of the build's that is among them, but not in the manifest, was taken out.
Digests, unlike a second copy of the settings, are left alone by a search and replace.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from kbuild.init import settings
from kbuild.init.settings import Item
from kbuild.system import files

KEY = "recorded"
_OF_SUBJECT, _OF_TEXT = 5, 3  # digits


class Difference(NamedTuple):
    text: str
    is_change: bool = True  # false for a standing disagreement, which `--check` passes


def _digest(text: str, digits: int) -> str:
    return files.digest(text.encode(errors="surrogatepass"))[:digits]


def _mark(key: str, item: Item) -> str:
    return _digest(f"{key} {item.subject}", _OF_SUBJECT) + _digest(item.text, _OF_TEXT)


def marks(table: Mapping[str, Any], keys: Iterable[str]) -> list[str]:
    return [_mark(key, item) for key in keys for item in settings.items(key, table.get(key, ()))]


def marks_of_kernel(whole: Mapping[str, Any]) -> list[str]:
    return marks(whole, ("sources", *settings.OF_A_KERNEL))


def unrecorded(key: str, value: Any, base: Collection[str]) -> Any:
    """The part of a value that the build did not have."""
    return settings.value_of(key, (item for item in settings.items(key, value) if _mark(key, item) not in base))


def shared_key(kernel: Mapping[str, Any]) -> str:
    """The top level's key for the marks that all such kernels have."""
    return f"host_{KEY}" if kernel.get("host") else KEY


def divided(
    of_project: Sequence[str], kernels: Sequence[tuple[str, Sequence[str]]]
) -> tuple[dict[str, str], list[str]]:
    """Divides the marks between the top level's keys and each kernel's `recorded`, given each one's `shared_key`.

    A kernel keeps its first mark, which is its source's.
    """
    common: dict[str, list[str]] = {KEY: [], f"host_{KEY}": []}
    for key in common:
        lists = [listed[1:] for own, listed in kernels if own == key and listed]
        common[key] = [mark for first in lists[:1] for mark in first if all(mark in listed for listed in lists)]
    top = {key: " ".join([*(of_project if key == KEY else ()), *listed]) for key, listed in common.items()}
    return top, [" ".join(mark for mark in listed if mark not in common[key]) for key, listed in kernels]


def _with_own_items(theirs: Sequence[Item], mine: Sequence[Item], own: set[str]) -> list[Item]:
    """Each item that was added by hand follows the one that it followed before."""
    spelled = {item.text: item for item in mine}
    merged, position = [spelled.get(item.text, item) for item in theirs], 0
    for item in mine:
        if item.text in own:
            merged.insert(position, item)
            position += 1
        elif item in merged:
            position = max(position, merged.index(item) + 1)
    return merged


class Merge:
    """Of one key. `base` are the marks from the last time; with `is_partial`, the build may have left things out."""

    def __init__(self, key: str, mine: Any, theirs: Any, base: Sequence[str], *, is_partial: bool = False) -> None:
        self._key = key
        self._base = base
        self._mine, self._theirs = settings.items(key, mine), settings.items(key, theirs)
        had, has = ({item.text for item in listed} for listed in (self._mine, self._theirs))
        only_mine = [item for item in self._mine if item.text not in has]
        self._new = [item for item in self._theirs if item.text not in had]
        self._dropped = [item for item in only_mine if _mark(key, item) in base]
        if is_partial:
            self._dropped = [item for item in self._dropped if any(item.subject == new.subject for new in self._new)]
        self._own = [item for item in only_mine if item not in self._dropped]
        self._added = [item for item in self._new if not self._rival(item) and not self._was_taken_out(item)]
        self.value = mine if (merged := self._merged()) is None else settings.value_of(key, merged)
        self._is_reordered = merged is not None and not (self._added or self._dropped)

    def _rival(self, item: Item) -> Item | None:
        return next((own for own in self._own if own.subject == item.subject), None)

    def _was_taken_out(self, item: Item) -> bool:
        """Whatever its value: that is how to leave out a macro that changes with every commit."""
        subject = _mark(self._key, item)[:_OF_SUBJECT]
        is_still_there = any(one.subject == item.subject for one in self._mine)
        return not is_still_there and any(mark.startswith(subject) for mark in self._base)

    def _merged(self) -> list[Item] | None:
        """None if the manifest's value stands."""
        taken = [item for item in self._theirs if item not in self._new or item in self._added]
        merged = _with_own_items(taken, self._mine, {item.text for item in self._own})
        if settings.meaning(self._key, merged) == settings.meaning(self._key, self._mine):
            return None
        now = [_mark(self._key, item) for item in self._theirs]
        was_reordered_by_hand = not (self._added or self._dropped) and [m for m in self._base if m in now] == now
        return None if was_reordered_by_hand else merged

    def differences(self) -> Iterator[Difference]:
        key = self._key
        yield from (Difference(f"{key}: added {item}") for item in self._added)
        yield from (Difference(f"{key}: dropped {item}") for item in self._dropped)
        if self._is_reordered:
            yield Difference(f"{key}: took the build's order")
        contested = [self._rival(item) for item in self._new]
        for item, rival in zip(self._new, contested, strict=True):
            if rival:
                is_news = _mark(key, item) not in self._base
                yield Difference(f"{key}: kept the manifest's {rival}, though the build has {item}", is_news)
            elif item not in self._added:
                yield Difference(f"{key}: the build has {item}, which the manifest leaves out", False)
        for item in self._own:
            if item not in contested and _mark(key, item) not in self._base:
                yield Difference(f"{key}: kept the manifest's {item}, which the build does not have", False)
