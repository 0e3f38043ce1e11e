"""Parses and formats the lock file: TOML, with a table for each kernel and a line for each of its entries.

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
from kbuild.project.lock.record import LockRecord
from kbuild.project.manifest import toml
from kbuild.project.manifest.model import Entry
from kbuild.system import encoding, files, privacy

NAME = "kbuild.lock"
SCHEMA = "kbuild-lock/1"
_START = f'# Written by `kbuild verify --lock`, and checked by `kbuild verify --locked`.\nschema = "{SCHEMA}"\n\n'
_END = "# end\n"
_NEWER_FORMAT = re.compile(r"""^\s*schema\s*=\s*["']kbuild-lock/(?!1["'])([\w.]{1,9})""", re.M)
_LINK_LINE = re.compile(r"link (\S+) #\d+")
_CONFLICT = re.compile(r"^(?:<{7}|={7}|>{7})(?: |\r?$)", re.M)


class Key(NamedTuple):
    """Identifies a line of the lock: an entry's, or a link line."""

    kernel: str  # the manifest's file name, `#`, and the kernel's name
    entry: str

    @classmethod
    def for_entry(cls, entry: Entry) -> Key:
        return cls(f"{os.path.basename(entry.manifest)}#{entry.program}", entry.name)

    @classmethod
    def for_link(cls, table: str, arch: str, number: int) -> Key:
        return cls(table, f"link {arch} #{number}")

    @property
    def linked_target(self) -> str | None:
        """Returns the target of a link line, or None for an entry's line."""
        match = _LINK_LINE.fullmatch(self.entry)
        return match[1] if match else None

    @property
    def manifest(self) -> str:
        """Returns the manifest's file name."""
        return self.kernel.partition("#")[0]


class Damage(NamedTuple):
    """Says where and why a lock file cannot be used."""

    line: int
    reason: str
    is_newer: bool = False


class Lock(NamedTuple):
    """Holds the parsed content of a lock file."""

    records: dict[Key, LockRecord]  # none, if it is damaged
    damage: Damage | None = None


def path_for(manifest: str) -> str:
    """Returns the path of the lock file that belongs to a manifest."""
    return os.path.join(os.path.dirname(manifest), NAME)


def _records(data: Mapping[str, Any]) -> Iterator[tuple[Key, LockRecord]]:
    for kernel, table in data.items():
        if isinstance(table, dict):
            yield from ((Key(kernel, name), LockRecord.from_table(fields)) for name, fields in table.items())


def _parse_toml(text: str) -> dict[str, Any]:
    import tomli

    return tomli.loads(text)


def parse(content: bytes) -> Lock:
    """Parses a lock file. A file that cannot be used gives a lock with `damage` set, and no records."""
    text = encoding.to_unicode(content)
    if newer := _NEWER_FORMAT.search(text):
        message = f"a newer kbuild wrote it, in the format kbuild-lock/{newer[1]}"
        return Lock({}, Damage(text.count("\n", 0, newer.end()) + 1, message, is_newer=True))
    if conflict := _CONFLICT.search(text):
        return Lock({}, Damage(text.count("\n", 0, conflict.start()) + 1, "it holds a merge conflict"))
    try:
        data = _parse_toml(text)
        if data.get("schema") != SCHEMA:
            return Lock({}, Damage(1, f"it is not a {SCHEMA} file"))
        if not text.rstrip().endswith(_END.strip()):
            return Lock({}, Damage(text.count("\n") or 1, "it is cut short"))
        return Lock(dict(_records(data)))
    except (ValueError, RecursionError) as error:
        return Lock({}, Damage(getattr(error, "lineno", 1), "it is damaged"))


def read(path: str) -> Lock | None:
    """Reads a lock file, or returns None if there is no such file."""
    try:
        return parse(privacy.read_project_file(path))
    except OSError as error:
        return Lock({}, Damage(1, f"it cannot be read ({error.strerror})")) if os.path.lexists(path) else None


def refuse_if_newer(path: str) -> None:
    """Raises ManifestError if a newer kbuild wrote the lock file."""
    if (lock := read(path)) and lock.damage and lock.damage.is_newer:
        raise ManifestError(f"{files.display_path(path)}:{lock.damage.line}: {lock.damage.reason}; upgrade kbuild")


def salvage(path: str) -> Iterator[tuple[Key, LockRecord]]:
    """Yields every record that can still be read from a lock file, including both sides of a merge conflict."""
    refuse_if_newer(path)
    try:
        text = encoding.to_unicode(privacy.read_project_file(path))
    except OSError:
        return
    header = ""
    for line in text.splitlines():
        if line.startswith("["):
            header = line
        elif header and "inputs" in line:
            with contextlib.suppress(ValueError, RecursionError):
                yield from list(_records(_parse_toml(f"{header}\n{line}")))


def format_lock(records: Mapping[Key, LockRecord]) -> bytes:
    """Formats the records as the content of a lock file."""
    parts = [_START]
    for kernel, keys in itertools.groupby(sorted(records), lambda key: key.kernel):
        lines = (f"{toml.key(key.entry)} = {toml.value(records[key].to_table())}\n" for key in keys)
        parts += [f"[{toml.value(kernel)}]\n", *lines, "\n"]
    return "".join([*parts, _END]).encode(errors="replace")
