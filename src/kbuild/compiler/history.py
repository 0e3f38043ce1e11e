"""Remembers how each source was last built, so that `--why` can say what changed."""

from __future__ import annotations

import contextlib
import json
import os
from pathlib import Path
from typing import Any

from kbuild import files
from kbuild.compiler.inputs import Description
from kbuild.compiler.job import Job
from kbuild.compiler.session import Product
from kbuild.manifest.model import Entry


def _differences(old: Description, new: Description) -> list[str]:
    found = [f"{name} changed" for name in new.files if old.files.get(name, new.files[name]) != new.files[name]]
    found += [f"{name} is now included" for name in new.files if name not in old.files]
    found += [f"{name} is no longer included" for name in old.files if name not in new.files]
    found += [f"the flag {flag} was added" for flag in new.flags if flag not in old.flags]
    found += [f"the flag {flag} was removed" for flag in old.flags if flag not in new.flags]
    found += ["the flags were reordered"] if old.flags != new.flags and set(old.flags) == set(new.flags) else []
    names = sorted({*old.environment, *new.environment})
    found += [f"{name} changed" for name in names if old.environment.get(name) != new.environment.get(name)]
    if old.command[0] != new.command[0]:
        return [f"the engine changed from {old.command[0]} to {new.command[0]}"]
    if old.command[2] != new.command[2]:
        return [f"the toolkit changed from CUDA {old.command[2]} to {new.command[2]}", *found]
    return found + ["the toolkit or the host compiler changed"] * (old.toolchain != new.toolchain)


class History:
    def __init__(self, cache: Path) -> None:
        self._cache = cache
        self._books: dict[str, dict[str, Any]] = {}
        self._changed: set[str] = set()

    def _name(self, manifest: str) -> str:
        return files.digest(os.fsencode(manifest))[:32]

    def note(self, entry: Entry, job: Job, product: Product) -> str:
        """Record this build, and return why it was needed."""
        if entry.manifest not in self._books:
            self._books[entry.manifest] = {}
            with contextlib.suppress(OSError, ValueError, TypeError):
                stored = json.loads(files.read_file(self._cache / "history" / self._name(entry.manifest)))
                self._books[entry.manifest] = {name: Description(*fields) for name, fields in dict(stored).items()}
        book, name, new = self._books[entry.manifest], f"{entry.name} {job.source} {job.emit}", product.description
        old = book.get(name)
        if product.output is not None and (old is None or old.key != new.key):
            book[name] = new
            self._changed.add(entry.manifest)
        if product.cached:
            return ""
        if old is None:
            return product.miss or "it was not built before"
        return (
            "; ".join(_differences(old, new))
            or product.miss
            or "its cache entry was evicted or damaged, or it cannot be cached"
        )

    def save(self) -> None:
        for manifest in self._changed:
            with contextlib.suppress(OSError):
                path = files.make_cache_folder(self._cache, "history") / self._name(manifest)
                files.write_atomically(path, json.dumps(self._books[manifest]).encode(), sync=False)
