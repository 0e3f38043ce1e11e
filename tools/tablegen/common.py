"""Holds what the generators share: the grid of cells, the writing of tables, and saved progress.

A *cell* is a (target, release) pair that exists. A *mask* is a set of cells, as an int with one bit for each.
A *probe* is a small piece of code that asks a compiler one question, by compiling or failing to.
"""

from __future__ import annotations

import json
import multiprocessing
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar, cast

from kbuild.cuda import catalog, instructions, releases, tables, targets
from kbuild.cuda.releases import Release, ReleaseSet
from kbuild.nvcc.toolkits.toolkit import Toolkit
from kbuild.system import files
from kbuild.system.folders import cache_dir
from kbuild.system.limits import usable_cores

T = TypeVar("T")
R = TypeVar("R")
_LINE_LENGTH = 400


def log(message: str) -> None:
    print(time.strftime("%H:%M:%S"), message, file=sys.stderr, flush=True)


def cells(oldest: int = targets.OLDEST_MEASURED) -> list[tuple[str, Release]]:
    """Lists every cell from the compute capability `oldest` on. A cell's index is its bit in a mask."""
    return [(name, release) for name in targets.measured(oldest) for release in targets.available(name)]


def encode_support(by_target: Mapping[str, ReleaseSet]) -> dict[str, str]:
    """Returns a short record from which `targets.decode_support` reads each target's releases."""
    encodings = sorted({releases.encode(support) for support in by_target.values()})
    # Decoding drops the releases that lack the target, so one encoding can fit targets whose releases differ.
    fitting_targets = {}
    for encoded in encodings:
        decoded = releases.decode(encoded)
        fitting_targets[encoded] = [
            name for name, support in by_target.items() if decoded & targets.available(name) == support
        ]
    groups: dict[str, list[str]] = {}
    remaining = set(by_target)
    while remaining:
        best = max(encodings, key=lambda encoded: len(remaining.intersection(fitting_targets[encoded])))
        groups[best] = [name for name in fitting_targets[best] if name in remaining]
        remaining -= set(groups[best])
    if "" in groups:
        # A target that is not listed has no releases.
        return {encoded: " ".join(names) for encoded, names in groups.items() if encoded}
    # The first group is the largest, so it becomes the default.
    return {encoded: " ".join(names) if index else "*" for index, (encoded, names) in enumerate(groups.items())}


def support_of_mask(mask: int, oldest: int = targets.OLDEST_MEASURED) -> dict[str, str]:
    """Returns the support record for the cells in a mask."""
    by_target: dict[str, ReleaseSet] = defaultdict(lambda: releases.NONE)
    for bit, (name, release) in enumerate(cells(oldest)):
        by_target[name] |= releases.only(release) if mask >> bit & 1 else releases.NONE
    return encode_support(by_target)


def _pretty(value: Any, indent: str) -> str:
    """Formats JSON with one fact on a line, so that a diff of a table can be read."""
    flat = json.dumps(value)
    is_rule = isinstance(value, dict) and "when" in value
    if len(flat) <= _LINE_LENGTH or is_rule or not isinstance(value, dict | list):
        return flat
    inner = indent + " "
    if isinstance(value, list):
        return "[\n" + ",\n".join(inner + _pretty(item, inner) for item in value) + f"\n{indent}]"
    items = (f"{inner}{json.dumps(key)}: {_pretty(item, inner)}" for key, item in value.items())
    return "{\n" + ",\n".join(items) + f"\n{indent}}}"


def write_table(name: str, value: Any) -> None:
    path = Path(tables.DATA_DIR, f"{name}.json")
    files.write_atomically(path, (_pretty(value, "") + "\n").encode())
    # Later generators read this table, through functions that remember the old one.
    for module in (tables, releases, targets, instructions, catalog):
        for function in vars(module).values():
            if hasattr(function, "cache_clear"):
                function.cache_clear()
    log(f"wrote {path.name}")


def in_parallel(function: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """Maps the function over the items in forked processes, and returns the results in order."""
    with multiprocessing.get_context("fork").Pool(usable_cores()) as pool:
        return pool.map(function, list(items), chunksize=1)


def saved(toolkit: Toolkit, question: Sequence[object], ask: Callable[[], T]) -> T:
    """Returns the result of `ask`, which is kept on disk so that an interrupted run resumes where it stopped.

    The toolkit and `question` are the key. The result always comes back through JSON, so tuples become lists.
    """
    key = files.digest(json.dumps([toolkit.version, toolkit.tools, *question]).encode())
    path = cache_dir() / "tablegen" / key
    if not path.exists():
        answer = ask()
        path.parent.mkdir(parents=True, exist_ok=True)
        files.write_atomically(path, json.dumps(answer).encode(), sync=False)
    return cast(T, json.loads(path.read_bytes()))
