"""A package's folder of built libraries. Its loader trusts whatever lies there, so nothing stale may."""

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


class Package:
    def __init__(self, folder: str, toolkit: Toolkit) -> None:
        self.folder = folder
        self._toolkit = toolkit
        # For each library that kbuild wrote: its target, its digest, and what it was made from.
        self._made: dict[str, dict[str, Any]] = {}
        # Long lists that many of them share, by their digests.
        self._shared: dict[str, str] = {}
        self._unwritten: dict[str, bytes] = {}
        self.is_of_this_toolkit = False
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError, RecursionError):
            stored = json.loads(files.read_file(os.path.join(folder, _STATE)))
            if stored["schema"] == _STATE_SCHEMA:
                records = {name: dict(record) for name, record in dict(stored["libraries"]).items()}
                self._made = {
                    name: one for name, one in records.items() if isinstance(one["arch"], str) and one.keys() >= _FIELDS
                }
                self._shared = dict(stored.get("shared", {}))
            info = json.loads(files.read_file(os.path.join(folder, cake_loader.BUILD_INFO)))
            self.is_of_this_toolkit = info["cuda"] == toolkit.version

    def share(self, text: str) -> str:
        self._shared[name := files.digest(text.encode())] = text
        return name

    def shared(self, name: str) -> str:
        """Raises KeyError."""
        return self._shared[name]

    def path(self, library: str) -> str:
        return outputs.inside(self.folder, library)

    @property
    def recorded(self) -> list[str]:
        return list(self._made)

    def record_of(self, library: str) -> dict[str, Any] | None:
        """Returns the library's record, if the file is still the one that kbuild wrote."""
        record = self._made.get(library)
        return record if record and files.digest_of(self.path(library)) == record["digest"] else None

    def foreign(self, libraries: Iterable[str]) -> list[str]:
        """Lists the files that a build would replace or remove, and that kbuild did not write."""
        found = []
        for library in sorted({*libraries, *self._made}):
            with contextlib.suppress(Refusal):
                if library.endswith(".so") and os.path.lexists(self.path(library)) and not self.record_of(library):
                    found.append(self.path(library))
        info = os.path.join(self.folder, cake_loader.BUILD_INFO)
        if os.path.lexists(info) and not os.path.lexists(os.path.join(self.folder, _STATE)):
            found.append(info)
        return found

    def remove(self, library: str) -> bool:
        self._made.pop(library, None)
        present = os.path.lexists(path := self.path(library))
        if present:
            os.unlink(path)
        return present

    def add(self, library: str, content: bytes, record: dict[str, Any]) -> None:
        """Takes a library, which `save` then writes."""
        self._unwritten[library] = content
        self._made[library] = {**record, "digest": files.digest(content)}

    def save(self, coming: Iterable[str] = ()) -> None:
        """Writes the records, and then the new libraries, so that a kill leaves none that seems to be another's.

        `coming` are the targets about to be added: the loader raises on a library whose target is not listed.
        """
        arches = sorted({*coming, *(record["arch"] for record in self._made.values())})
        info = cake_loader.build_info(arches, self._toolkit.version, self._toolkit.cudart_version)
        in_use = json.dumps(self._made)
        shared = {name: text for name, text in self._shared.items() if name in in_use}
        if arches:
            state = {"schema": _STATE_SCHEMA, "libraries": self._made, "shared": shared}
            for name, value in ((_STATE, state), (cake_loader.BUILD_INFO, info)):
                outputs.write(self.path(name), (json.dumps(value, indent=2, sort_keys=True) + "\n").encode())
        else:
            for name in (cake_loader.BUILD_INFO, _STATE):
                Path(self.path(name)).unlink(missing_ok=True)
        while self._unwritten:
            library, content = self._unwritten.popitem()
            os.makedirs(os.path.dirname(path := self.path(library)), exist_ok=True)
            files.write_atomically(path, content)
