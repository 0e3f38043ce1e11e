"""Remembers how each source was last built, so that `--why` can say what changed."""

from __future__ import annotations

from pathlib import Path

from kbuild.cache import versions
from kbuild.compiling.keys.description import Description
from kbuild.compiling.results import Product
from kbuild.project.manifest.model import Entry
from kbuild.system.checksummed import Notes


def _differences(old: Description, new: Description) -> list[str]:
    found = [f"{name} changed" for name in new.files if old.files.get(name, new.files[name]) != new.files[name]]
    found += [f"{name} is now included" for name in new.files if name not in old.files]
    found += [f"{name} is no longer included" for name in old.files if name not in new.files]
    found += [f"the flag {flag} was added" for flag in new.flags if flag not in old.flags]
    found += [f"the flag {flag} was removed" for flag in old.flags if flag not in new.flags]
    if old.flags != new.flags and set(old.flags) == set(new.flags):
        found.append("the flags were reordered")
    names = sorted({*old.environment, *new.environment})
    found += [f"{name} changed" for name in names if old.environment.get(name) != new.environment.get(name)]
    if old.engine != new.engine:
        return [f"the engine changed from {old.engine} to {new.engine}"]
    if old.release != new.release:
        return [f"the toolkit changed from CUDA {old.release} to {new.release}", *found]
    # The setup holds the flags too, so it tells something only if they are the same.
    is_set_up_anew = old.setup != new.setup and (old.flags, old.environment) == (new.flags, new.environment)
    if old.toolchain != new.toolchain or is_set_up_anew:
        found.append("the toolkit or the host compiler changed")
    return found


class LastBuilds:
    def __init__(self, cache: Path) -> None:
        self._notes = Notes(cache, "history", Description.to_json)
        self._books: dict[str, dict[str, Description]] = {}
        self._changed: set[str] = set()

    def note(self, entry: Entry, product: Product) -> str:
        """Record this build, and return why it was needed."""
        if entry.manifest not in self._books:
            stored = self._notes.recall(entry.manifest, versions.NOTES) or {}
            self._books[entry.manifest] = {name: Description(*fields) for name, fields in stored.items()}
        book, new = self._books[entry.manifest], product.description
        name = f"{entry.name} {product.job.source} {product.job.emit}"
        old = book.get(name)
        if product.ok and (old is None or old.key != new.key):
            book[name] = new
            self._changed.add(entry.manifest)
        if product.cached:
            return ""
        if product.uncacheable:
            return f"it cannot be cached: {product.uncacheable}"
        if old is None:
            return product.miss or "it was not built before"
        return (
            "; ".join(_differences(old, new))
            or product.miss
            or "its cache entry was evicted or damaged, or it cannot be cached"
        )

    def save(self) -> None:
        for manifest in self._changed:
            self._notes.remember(manifest, self._books[manifest], versions.NOTES)
