"""Manages a package's folder of built libraries. Its loader trusts every file there, so none may be stale."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from kbuild.compiling import outputs
from kbuild.compiling.job import Refusal
from kbuild.nvcc.toolkits.toolkit import Toolkit
from kbuild.project.dependencies import cake_loader
from kbuild.system import files

_STATE = "aot/.kbuild.json"
_STATE_SCHEMA = "kbuild-aot/1"
_FIELDS = {"arch", "digest", "recipe", "inputs", "systems"}


def _is_complete(record: dict[str, Any]) -> bool:
    """Tells whether a stored record has every required field. Raises KeyError if it has no target."""
    return isinstance(record["arch"], str) and record.keys() >= _FIELDS


class Package:
    """Tracks which libraries in a package's folder kbuild wrote, and what each was made from."""

    def __init__(self, folder: str, toolkit: Toolkit) -> None:
        self.folder = folder
        self._toolkit = toolkit
        # For each library that kbuild wrote: its target, its digest, and what it was made from.
        self._records: dict[str, dict[str, Any]] = {}
        # Long evidence listings that many records share, by digest.
        self._shared: dict[str, str] = {}
        self._unwritten: dict[str, bytes] = {}
        self.has_same_toolkit = False
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError, RecursionError):
            stored = json.loads(files.read_file(os.path.join(folder, _STATE)))
            if stored["schema"] == _STATE_SCHEMA:
                records = {name: dict(record) for name, record in dict(stored["libraries"]).items()}
                self._records = {name: record for name, record in records.items() if _is_complete(record)}
                self._shared = dict(stored.get("shared", {}))
            info = json.loads(files.read_file(os.path.join(folder, cake_loader.BUILD_INFO)))
            self.has_same_toolkit = info["cuda"] == toolkit.version

    def share(self, text: str) -> str:
        """Stores a text that several records may refer to, and returns its digest."""
        digest = files.digest(text.encode())
        self._shared[digest] = text
        return digest

    def shared_text(self, digest: str) -> str:
        """Returns the text that `share` stored under this digest. Raises KeyError."""
        return self._shared[digest]

    def path(self, library: str) -> str:
        """Returns a library's path. Raises Refusal if it lies outside the package's folder."""
        return outputs.inside(self.folder, library)

    @property
    def recorded_libraries(self) -> list[str]:
        return list(self._records)

    def record_of(self, library: str) -> dict[str, Any] | None:
        """Returns the library's record, if the file is still the one that kbuild wrote."""
        record = self._records.get(library)
        return record if record and files.digest_of(self.path(library)) == record["digest"] else None

    def foreign_files(self, libraries: Iterable[str]) -> list[str]:
        """Lists the files that a build would replace or remove, and that kbuild did not write."""
        paths = []
        for library in sorted({*libraries, *self._records}):
            with contextlib.suppress(Refusal):
                if library.endswith(".so") and os.path.lexists(self.path(library)) and not self.record_of(library):
                    paths.append(self.path(library))
        info = os.path.join(self.folder, cake_loader.BUILD_INFO)
        if os.path.lexists(info) and not os.path.lexists(os.path.join(self.folder, _STATE)):
            paths.append(info)
        return paths

    def remove(self, library: str) -> bool:
        """Removes a library and its record. Returns whether the file existed."""
        self._records.pop(library, None)
        path = self.path(library)
        existed = os.path.lexists(path)
        if existed:
            os.unlink(path)
        return existed

    def add(self, library: str, content: bytes, record: dict[str, Any]) -> None:
        """Adds a library and its record in memory. `save` writes them."""
        self._unwritten[library] = content
        self._records[library] = {**record, "digest": files.digest(content)}

    def save(self, pending_arches: Iterable[str] = ()) -> None:
        """Writes the records and then the new libraries, so that a killed build leaves no library that looks foreign.

        `pending_arches` are the targets about to be added: the loader raises on a library whose target is not listed.
        """
        arches = sorted({*pending_arches, *(record["arch"] for record in self._records.values())})
        info = cake_loader.build_info(arches, self._toolkit.version, self._toolkit.cudart_version)
        records_text = json.dumps(self._records)
        shared = {name: text for name, text in self._shared.items() if name in records_text}
        if arches:
            state = {"schema": _STATE_SCHEMA, "libraries": self._records, "shared": shared}
            for name, value in ((_STATE, state), (cake_loader.BUILD_INFO, info)):
                outputs.write(self.path(name), (json.dumps(value, indent=2, sort_keys=True) + "\n").encode())
        else:
            for name in (cake_loader.BUILD_INFO, _STATE):
                Path(self.path(name)).unlink(missing_ok=True)
        while self._unwritten:
            library, content = self._unwritten.popitem()
            path = self.path(library)
            os.makedirs(os.path.dirname(path), exist_ok=True)
            files.write_atomically(path, content)
