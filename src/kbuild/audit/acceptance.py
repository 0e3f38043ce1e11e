"""Reads and writes `accept` in `[tool.kbuild.audit]`, which lists the kernels that need not run on some GPUs."""

from __future__ import annotations

import fnmatch
import os
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence, Set
from typing import Any, NamedTuple

import tomlkit

from kbuild.audit.names import demangled
from kbuild.cuda import gpus
from kbuild.errors import ManifestError
from kbuild.system import encoding, files

# A template's name, and a compute capability as `gpus.format_capability` gives it.
TemplateOnGpu = tuple[str, str]


class Accepted(NamedTuple):
    """Holds the files and kernels that the user accepts as not running."""

    globs: Sequence[str] = ()  # of files and kernels, on any GPU
    counts: Mapping[TemplateOnGpu, int] = {}  # how many of a template's kernels may be lacking on a GPU

    @classmethod
    def from_config(cls, items: Iterable[str | Mapping[str, Any]]) -> Accepted:
        """Reads the items of `accept`. Each is a glob, or a table with `kernel`, `count` and `gpus`."""
        globs = []
        counts = {}
        for item in items:
            if isinstance(item, str):
                globs.append(item)
            else:
                counts.update({(item["kernel"], gpu): item["count"] for gpu in item["gpus"]})
        return cls(globs, counts)

    def matches_file(self, file: str) -> bool:
        return any(fnmatch.fnmatchcase(file, glob) or fnmatch.fnmatchcase(file, f"*/{glob}") for glob in self.globs)

    def matches_kernel(self, symbol: str) -> bool:
        return any(fnmatch.fnmatchcase(demangled(symbol), glob) for glob in self.globs)

    def allows(self, template: str, gpu: int, count: int) -> bool:
        """Tells whether that many of a template's kernels may fail to run on the GPU."""
        return count <= self.counts.get((template, gpus.format_capability(gpu)), 0)


def _tables(counts: Mapping[TemplateOnGpu, int]) -> list[dict[str, Any]]:
    """Returns one table for each template and count."""
    gpus_by_row: dict[tuple[str, int], list[str]] = defaultdict(list)
    for (template, gpu), count in counts.items():
        gpus_by_row[template, count].append(gpu)
    return [
        {"kernel": template, "count": count, "gpus": sorted(row_gpus, key=float)}
        for (template, count), row_gpus in sorted(gpus_by_row.items())
    ]


def write(path: str, counts: Mapping[TemplateOnGpu, int], judged: Set[TemplateOnGpu]) -> None:
    """Writes the counts into a pyproject.toml. Its globs stay, and so do its counts for whatever was not judged."""
    try:
        document = tomlkit.parse(encoding.to_unicode(files.read_file(path), "strict") if os.path.exists(path) else "")
    except ValueError as error:
        raise ManifestError(f"{files.display_path(path)}: {error}") from None
    table: Any = document
    for key in ("tool", "kbuild", "audit"):
        table = table.setdefault(key, tomlkit.table(is_super_table=key != "audit"))
    items = table.setdefault("accept", tomlkit.array())
    kept_counts = {key: count for key, count in Accepted.from_config(items).counts.items() if key not in judged}
    for index in reversed(range(len(items))):
        if not isinstance(items[index], str):
            del items[index]
    for fields in _tables({**kept_counts, **counts}):
        item = tomlkit.inline_table()
        item.update(fields)
        items.append(item)
    items.multiline(True)
    files.rewrite(path, tomlkit.dumps(document).encode())
