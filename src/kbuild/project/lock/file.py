"""The file itself: TOML, with a table for each kernel and a line for each of its entries.

A table's header and the blank line before it never change, so git merges edits to different kernels.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from kbuild.errors import ManifestError
from kbuild.project.lock.record import Recorded
from kbuild.project.manifest import toml
from kbuild.project.manifest.model import Entry
from kbuild.system import files, privacy

NAME = "kbuild.lock"
SCHEMA = "kbuild-lock/1"
_START = f'# Written by `kbuild verify --lock`, and checked by `kbuild verify --locked`.\nschema = "{SCHEMA}"\n\n'
_END = "# end\n"
_FORMAT = re.compile(r"""^\s*schema\s*=\s*["']kbuild-lock/(?!1["'])([\w.]{1,9})""", re.M)
_CONFLICT = re.compile(r"^(?:<{7}|={7}|>{7})(?: |\r?$)", re.M)


class Key(NamedTuple):
    kernel: str  # the manifest's file name, `#`, and the kernel's name
    entry: str

    @classmethod
    def of(cls, entry: Entry) -> Key:
        return cls(f"{os.path.basename(entry.manifest)}#{entry.program}", entry.name)

    @property
    def manifest(self) -> str:
        return self.kernel.partition("#")[0]


class Damage(NamedTuple):
    line: int
    what: str
    is_newer: bool = False


class Lock(NamedTuple):
    records: dict[Key, Recorded]  # none, if it is damaged
    damage: Damage | None = None


def path_for(manifest: str) -> str:
    return os.path.join(os.path.dirname(manifest), NAME)


def _records(data: Mapping[str, Any]) -> Iterator[tuple[Key, Recorded]]:
    for kernel, table in data.items():
        if isinstance(table, dict):
            yield from ((Key(kernel, name), Recorded.of_table(fields)) for name, fields in table.items())


def _parsed(text: str) -> dict[str, Any]:
    import tomli

    return tomli.loads(text)


def parse(content: bytes) -> Lock:
    text = content.decode("utf-8-sig", "replace")
    if newer := _FORMAT.search(text):
        what = f"a newer kbuild wrote it, in the format kbuild-lock/{newer[1]}"
        return Lock({}, Damage(text.count("\n", 0, newer.end()) + 1, what, is_newer=True))
    if conflict := _CONFLICT.search(text):
        return Lock({}, Damage(text.count("\n", 0, conflict.start()) + 1, "it holds a merge conflict"))
    try:
        data = _parsed(text)
        if data.get("schema") != SCHEMA:
            return Lock({}, Damage(1, f"it is not a {SCHEMA} file"))
        if not text.rstrip().endswith(_END.strip()):
            return Lock({}, Damage(text.count("\n") or 1, "it is cut short"))
        return Lock(dict(_records(data)))
    except (ValueError, RecursionError) as error:
        return Lock({}, Damage(getattr(error, "lineno", 1), "it is damaged"))


def read(path: str) -> Lock | None:
    """Reads a lock; None if there is no such file."""
    try:
        return parse(privacy.read_own(path))
    except OSError as error:
        return Lock({}, Damage(1, f"it cannot be read ({error.strerror})")) if os.path.lexists(path) else None


def refuse_if_newer(path: str) -> None:
    if (lock := read(path)) and lock.damage and lock.damage.is_newer:
        raise ManifestError(f"{files.shown(path)}:{lock.damage.line}: {lock.damage.what}; upgrade kbuild")


def salvage(path: str) -> Iterator[tuple[Key, Recorded]]:
    """Every line that can be read, of both sides of a conflict."""
    refuse_if_newer(path)
    try:
        text = privacy.read_own(path).decode("utf-8-sig", "replace")
    except OSError:
        return
    header = ""
    for line in text.splitlines():
        if line.startswith("["):
            header = line
        elif header and "inputs" in line:
            with contextlib.suppress(ValueError, RecursionError):
                yield from list(_records(_parsed(f"{header}\n{line}")))


def spelled(records: Mapping[Key, Recorded]) -> bytes:
    parts = [_START]
    for kernel, keys in itertools.groupby(sorted(records), lambda key: key.kernel):
        lines = (f"{toml.key(key.entry)} = {toml.value(records[key].to_table())}\n" for key in keys)
        parts += [f"[{toml.value(kernel)}]\n", *lines, "\n"]
    return "".join([*parts, _END]).encode(errors="replace")
