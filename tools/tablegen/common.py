"""What the generators share: the toolkits, the grid of (target, release) cells, and saved progress."""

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
    """Every (target, release) that exists; a cell's index is its bit in a mask."""
    return [(name, release) for name in targets.measured(oldest) for release in targets.available(name)]


def encode_support(by_target: Mapping[str, ReleaseSet]) -> dict[str, str]:
    """The inverse of `targets.decode_support`, in few words."""
    spelled = sorted({releases.encode(found) for found in by_target.values()})
    fits = {
        text: [name for name, found in by_target.items() if releases.decode(text) & targets.available(name) == found]
        for text in spelled
    }
    groups: dict[str, list[str]] = {}
    left = set(by_target)
    while left:
        text = max(spelled, key=lambda text: len(left.intersection(fits[text])))
        groups[text] = [name for name in fits[text] if name in left]
        left -= set(groups[text])
    if "" in groups:
        return {text: " ".join(names) for text, names in groups.items() if text}
    return {text: " ".join(names) if index else "*" for index, (text, names) in enumerate(groups.items())}


def support_of_mask(mask: int, oldest: int = targets.OLDEST_MEASURED) -> dict[str, str]:
    by_target: dict[str, ReleaseSet] = defaultdict(lambda: releases.NONE)
    for bit, (name, release) in enumerate(cells(oldest)):
        by_target[name] |= releases.only(release) if mask >> bit & 1 else releases.NONE
    return encode_support(by_target)


def _pretty(value: Any, indent: str) -> str:
    """JSON with one fact a line, so that a diff of a table can be read."""
    flat = json.dumps(value)
    if len(flat) <= _LINE_LENGTH or not isinstance(value, dict | list) or (isinstance(value, dict) and "when" in value):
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
            getattr(function, "cache_clear", lambda: None)()
    log(f"wrote {path.name}")


def in_parallel(function: Callable[[T], R], items: Iterable[T]) -> list[R]:
    with multiprocessing.get_context("fork").Pool(usable_cores()) as pool:
        return pool.map(function, list(items), chunksize=1)


def saved(toolkit: Toolkit, question: Sequence[object], ask: Callable[[], T]) -> T:
    """A compiler's answer, kept on disk so that an interrupted run resumes where it stopped."""
    key = files.digest(json.dumps([toolkit.version, toolkit.tools, *question]).encode())
    path = cache_dir() / "tablegen" / key
    if not path.exists():
        answer = ask()
        path.parent.mkdir(parents=True, exist_ok=True)
        files.write_atomically(path, json.dumps(answer).encode(), sync=False)
    return cast(T, json.loads(path.read_bytes()))
