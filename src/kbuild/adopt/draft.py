"""`init`: a `kbuild/1` manifest for some kernels, with the floors that their sources need."""

from __future__ import annotations

import json
import os
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from kbuild.adopt.compile_commands import Compilation
from kbuild.checker.assess import assess_all
from kbuild.cuda import releases, targets
from kbuild.errors import SelectionError
from kbuild.manifest import toml
from kbuild.manifest.model import Entry, Flags, Source
from kbuild.system import files


def spelled(manifest: Mapping[str, Any], as_toml: bool) -> str:
    if not as_toml:
        return json.dumps(manifest, indent=2, ensure_ascii=False) + "\n"
    lines = [f"{key} = {toml.value(value)}" for key, value in manifest.items() if key != "kernels"]
    for kernel in manifest["kernels"]:
        lines += ["", "[[kernels]]", *(f"{key} = {toml.value(value)}" for key, value in kernel.items())]
    return "\n".join(lines) + "\n"


def _names(kernels: Sequence[Compilation]) -> list[str]:
    names = [re.sub(r"\W", "_", os.path.splitext(os.path.basename(kernel.source))[0]) for kernel in kernels]
    seen: Counter[str] = Counter()
    for index, name in enumerate(names[:]):
        seen[name] += 1
        while seen[name] > 1 and names[index] in names[:index] + names[index + 1 :]:
            names[index], seen[name] = f"{name}_{seen[name]}", seen[name] + 1
    return names


def _one_or_each(values: Mapping[str, str], count: int) -> Any:
    return next(iter(values.values())) if len(set(values.values())) == 1 and len(values) == count else dict(values)


def draft(kernels: Sequence[Compilation], path: str, warn: Callable[[str], None]) -> dict[str, Any]:
    root = os.path.dirname(path)

    def near(other: str) -> str:
        """Relative, unless it has nothing in common with the project."""
        is_far = not os.path.isabs(other) or os.path.commonpath([other, root]) == os.sep
        return other if is_far else os.path.relpath(other, root)

    kernels = list(dict.fromkeys(kernels))
    tables: list[dict[str, Any]] = [
        {
            "name": name,
            "sources": [near(kernel.source)],
            "include_dirs": list(map(near, kernel.include_dirs)),
            "flags": [*kernel.flags, *(f"-include={near(header)}" for header in kernel.forced_includes)],
        }
        for name, kernel in zip(_names(kernels), kernels, strict=True)
    ]
    entries = [
        Entry(
            path,
            table["name"],
            arch,
            (Source(table["sources"][0]),),
            Flags().plus(table["flags"]),
            tuple(table["include_dirs"]),
            None,
        )
        for table, kernel in zip(tables, kernels, strict=True)
        for arch in kernel.targets
    ]
    floors: dict[str, dict[str, str]] = {table["name"]: {} for table in tables}
    ceilings: dict[str, dict[str, str]] = {table["name"]: {} for table in tables}
    for assessment in assess_all(entries, {}):
        entry, builds_on = assessment.entry, assessment.result.builds_on
        if not builds_on:
            why = assessment.diagnostics[0].cause if targets.is_known(entry.arch) else "no known release has the target"
            warn(f"left out {entry.name} for {entry.arch}, which builds on no release: {why}")
            continue
        # A range has no holes, so take the last unbroken run.
        first, last = builds_on.runs()[-1]
        floors[entry.name][entry.arch] = str(first)
        if last != releases.known()[-1]:
            ceilings[entry.name][entry.arch] = str(last)
        if not assessment.result.certain:
            warn(f"the floor of {entry.name} for {entry.arch} is not certain; `kbuild check` says why")
    tables = [table for table in tables if floors[table["name"]]]
    if not tables:
        raise SelectionError(f"nothing builds, so {files.shown(path)} was not written")
    manifest: dict[str, Any] = {"schema": "kbuild/1"}
    for key in ("include_dirs", "flags"):
        if all(table[key] == tables[0][key] for table in tables):
            manifest[key] = [table.pop(key) for table in tables][-1]
    for table in tables:
        own = floors[table["name"]]
        table.update(
            targets=list(own),
            min_cuda=_one_or_each(own, len(own)),
            max_cuda=_one_or_each(ceilings[table["name"]], len(own)),
        )
    manifest["kernels"] = [{key: value for key, value in table.items() if value} for table in tables]
    return {key: value for key, value in manifest.items() if value}
