"""Remembers how each source was last built, so that `--why` can say what changed."""

from __future__ import annotations

import json
from pathlib import Path

from kbuild.cache import versions
from kbuild.compiling.keys.description import Description
from kbuild.compiling.results import Product
from kbuild.system.checksummed import Notes

_MOST_CHANGES = 6


def _differences(old: Description, new: Description) -> list[str]:
    """Lists what changed between two builds of a source, as phrases for the user."""
    if old.engine != new.engine:
        return [f"the engine changed from {old.engine} to {new.engine}"]
    changes = [f"{name} changed" for name in new.files if name in old.files and old.files[name] != new.files[name]]
    changes += [f"{name} is now included" for name in new.files if name not in old.files]
    changes += [f"{name} is no longer included" for name in old.files if name not in new.files]
    changes += [f"the flag {flag} was added" for flag in new.flags if flag not in old.flags]
    changes += [f"the flag {flag} was removed" for flag in old.flags if flag not in new.flags]
    if old.flags != new.flags and set(old.flags) == set(new.flags):
        changes.append("the flags were reordered")
    if json.dumps(old.command[4:]) != json.dumps(new.command[4:]) and not changes:
        changes.append("the command's other options changed")
    names = sorted({*old.environment, *new.environment})
    changes += [f"{name} changed" for name in names if old.environment.get(name) != new.environment.get(name)]
    if old.release != new.release:
        return [f"the toolkit changed from CUDA {old.release} to {new.release}", *changes]
    # The setup digest covers the flags too, so it points to the tools only if the flags are the same.
    has_same_flags = old.flags == new.flags and old.environment == new.environment
    has_new_setup = has_same_flags and old.setup != new.setup
    if old.toolchain != new.toolchain or has_new_setup:
        changes.append("the toolkit or the host compiler changed")
    return changes


class LastBuilds:
    """Keeps the description of each source's last successful build, in one note for each group, such as a manifest."""

    def __init__(self, cache: Path) -> None:
        self._notes = Notes(cache, "history", Description.to_json)
        self._histories: dict[str, dict[str, Description]] = {}
        self._changed_groups: set[str] = set()

    def _history(self, group: str) -> dict[str, Description]:
        if group not in self._histories:
            stored = self._notes.recall(group, versions.NOTES) or {}
            self._histories[group] = {name: Description(*fields) for name, fields in stored.items()}
        return self._histories[group]

    def note(self, group: str, label: str, product: Product) -> str:
        """Records this build, and returns why it was needed. Returns an empty string for a cache hit."""
        history = self._history(group)
        name = f"{label} {product.job.emit}"
        old = history.get(name)
        new = product.description
        has_new_key = old is None or old.key != new.key
        if product.ok and has_new_key:
            history[name] = new
            self._changed_groups.add(group)
        if product.cached:
            return ""
        if product.uncacheable:
            return f"it cannot be cached: {product.uncacheable}"
        if old is None:
            return product.miss or "it was not built before"
        if changes := _differences(old, new):
            return "; ".join(changes[:_MOST_CHANGES]) + ("; and more" if changes[_MOST_CHANGES:] else "")
        if old.key == new.key and not product.miss and product.job.call:
            return "it was built in another folder, or its cache entry is gone"
        return product.miss or "its cache entry was evicted or damaged, or it cannot be cached"

    def save(self) -> None:
        for group in self._changed_groups:
            self._notes.remember(group, self._histories[group], versions.NOTES)
