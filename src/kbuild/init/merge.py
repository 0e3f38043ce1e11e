"""Merges a build's current settings into a manifest that may have been edited by hand.

The key `recorded` holds a *mark*, which is a short digest, for each item that the build had the last time. An item of
the manifest that has no mark was added by hand. An item of the build that has a mark, but is not in the manifest, was
removed by hand. Digests, unlike a second copy of the settings, are left alone by a search and replace.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from kbuild.init import settings
from kbuild.init.settings import Item
from kbuild.system import files

KEY = "recorded"
_HOST_KEY = f"host_{KEY}"
# A mark is a digest of the item's subject, followed by a digest of its text.
_SUBJECT_DIGITS = 5
_TEXT_DIGITS = 3


class Difference(NamedTuple):
    """Describes, for the user, one way in which the manifest differs from the project."""

    text: str
    is_change: bool = True  # false for a lasting disagreement, which `--check` passes


def _digest(text: str, digits: int) -> str:
    return files.digest(text.encode(errors="surrogatepass"))[:digits]


def _mark(key: str, item: Item) -> str:
    return _digest(f"{key} {item.subject}", _SUBJECT_DIGITS) + _digest(item.text, _TEXT_DIGITS)


def marks(table: Mapping[str, Any], keys: Iterable[str]) -> list[str]:
    """Returns a mark for each item under the given keys of the table."""
    return [_mark(key, item) for key in keys for item in settings.to_items(key, table.get(key, ()))]


def marks_of_kernel(effective: Mapping[str, Any]) -> list[str]:
    """Returns the marks of a kernel's effective settings. Its source's mark comes first."""
    return marks(effective, ("sources", *settings.KERNEL_KEYS))


def added_by_hand(key: str, value: Any, recorded_marks: Collection[str]) -> Any:
    """Returns the part of a value that the build did not have."""
    items = settings.to_items(key, value)
    return settings.to_value(key, (item for item in items if _mark(key, item) not in recorded_marks))


def shared_key(kernel: Mapping[str, Any]) -> str:
    """Returns the top level's key for the marks that the kernel shares. Host kernels have a key of their own."""
    return _HOST_KEY if kernel.get("host") else KEY


def _common_marks(mark_lists: Sequence[Sequence[str]]) -> list[str]:
    """Returns the marks that all the kernels have, apart from their sources'. A kernel with no marks does not count."""
    setting_marks = [kernel_marks[1:] for kernel_marks in mark_lists if kernel_marks]
    if not setting_marks:
        return []
    return [mark for mark in setting_marks[0] if all(mark in kernel_marks for kernel_marks in setting_marks)]


def divide_marks(
    project_marks: Sequence[str], kernels: Sequence[tuple[str, Sequence[str]]]
) -> tuple[dict[str, str], list[str]]:
    """Divides the marks, and returns the top level's keys and the value of each kernel's `recorded`.

    Each of `kernels` is a kernel's `shared_key` and its marks. A kernel keeps its first mark, which is its source's.
    """
    common = {}
    for top_key in (KEY, _HOST_KEY):
        common[top_key] = _common_marks([kernel_marks for key, kernel_marks in kernels if key == top_key])
    top = {KEY: " ".join([*project_marks, *common[KEY]]), _HOST_KEY: " ".join(common[_HOST_KEY])}
    kernel_values = []
    for key, kernel_marks in kernels:
        kernel_values.append(" ".join(mark for mark in kernel_marks if mark not in common[key]))
    return top, kernel_values


def _insert_manual_items(
    build_items: Sequence[Item], manifest_items: Sequence[Item], manual_texts: set[str]
) -> list[Item]:
    """Returns the build's items in the manifest's spelling, with each manual item after the one that it followed."""
    manifest_spellings = {item.text: item for item in manifest_items}
    merged = [manifest_spellings.get(item.text, item) for item in build_items]
    position = 0
    for item in manifest_items:
        if item.text in manual_texts:
            merged.insert(position, item)
            position += 1
        elif item in merged:
            position = max(position, merged.index(item) + 1)
    return merged


class Merge:
    """Merges the build's value of one key into the manifest's. `value` is the result."""

    def __init__(
        self,
        key: str,
        manifest_value: Any,
        build_value: Any,
        recorded_marks: Sequence[str],
        *,
        is_partial: bool = False,
    ) -> None:
        """With `is_partial`, the build may have left items out, so an item is dropped only if another replaces it."""
        self._key = key
        self._recorded_marks = recorded_marks
        self._manifest_items = settings.to_items(key, manifest_value)
        self._build_items = settings.to_items(key, build_value)
        manifest_texts = {item.text for item in self._manifest_items}
        build_texts = {item.text for item in self._build_items}
        only_in_manifest = [item for item in self._manifest_items if item.text not in build_texts]
        self._only_in_build = [item for item in self._build_items if item.text not in manifest_texts]
        self._dropped = [item for item in only_in_manifest if self._is_recorded(item)]
        if is_partial:
            replaced_subjects = {item.subject for item in self._only_in_build}
            self._dropped = [item for item in self._dropped if item.subject in replaced_subjects]
        # These stay although the build lacks them. Unless the build was partial, they were added by hand.
        self._manual = [item for item in only_in_manifest if item not in self._dropped]
        self._added = [item for item in self._only_in_build if self._should_add(item)]
        self._has_item_changes = bool(self._added or self._dropped)
        merged = self._merged_items()
        self.value = manifest_value if merged is None else settings.to_value(key, merged)
        self._is_reordered = merged is not None and not self._has_item_changes

    def _is_recorded(self, item: Item) -> bool:
        return _mark(self._key, item) in self._recorded_marks

    def _conflict_with(self, item: Item) -> Item | None:
        """Returns the manual item that contradicts an item of the build, if any."""
        return next((manual for manual in self._manual if manual.subject == item.subject), None)

    def _was_removed_by_hand(self, item: Item) -> bool:
        """Tells whether the user removed the item's subject.

        Its value plays no part: that is how to leave out a macro that changes with every commit.
        """
        if any(manifest_item.subject == item.subject for manifest_item in self._manifest_items):
            return False
        subject_digest = _mark(self._key, item)[:_SUBJECT_DIGITS]
        return any(mark.startswith(subject_digest) for mark in self._recorded_marks)

    def _should_add(self, item: Item) -> bool:
        return not self._conflict_with(item) and not self._was_removed_by_hand(item)

    def _merged_items(self) -> list[Item] | None:
        """Returns the merged items, or None if the manifest's value is to stay as it is."""
        accepted = [item for item in self._build_items if item not in self._only_in_build or item in self._added]
        merged = _insert_manual_items(accepted, self._manifest_items, {item.text for item in self._manual})
        if settings.canonical_form(self._key, merged) == settings.canonical_form(self._key, self._manifest_items):
            return None
        if self._has_item_changes:
            return merged
        # Only the order differs. If the build's order is still the recorded one, the user changed the manifest's.
        build_marks = [_mark(self._key, item) for item in self._build_items]
        recorded_order = [mark for mark in self._recorded_marks if mark in build_marks]
        return None if recorded_order == build_marks else merged

    def differences(self) -> Iterator[Difference]:
        """Yields what the merge changed, and where the manifest still differs from the build."""
        key = self._key
        for item in self._added:
            yield Difference(f"{key}: added {item}")
        for item in self._dropped:
            yield Difference(f"{key}: dropped {item}")
        if self._is_reordered:
            yield Difference(f"{key}: took the build's order")
        conflicts = []
        for item in self._only_in_build:
            if conflict := self._conflict_with(item):
                conflicts.append(conflict)
                text = f"{key}: kept the manifest's {conflict}, though the build has {item}"
                yield Difference(text, is_change=not self._is_recorded(item))
            elif item not in self._added:
                yield Difference(f"{key}: the build has {item}, which the manifest leaves out", is_change=False)
        for item in self._manual:
            if item not in conflicts and not self._is_recorded(item):
                yield Difference(f"{key}: kept the manifest's {item}, which the build does not have", is_change=False)
