"""`init`: the tables of a `kbuild/1` manifest for some compilations, with the floors that their sources need."""

from __future__ import annotations

import itertools
import json
import os
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

from kbuild.adopt.compilation import Compilation
from kbuild.checker.assess import Assessment, assess_all
from kbuild.cuda import commandline, releases, targets
from kbuild.cuda.commandline import Option
from kbuild.cuda.releases import Release, ReleaseSet
from kbuild.external import known
from kbuild.external.dependency import owner_of
from kbuild.external.known import Resolver
from kbuild.manifest import load, toml
from kbuild.manifest.document import Document
from kbuild.rules.declaration import main_cause
from kbuild.sources.includes import Scanner
from kbuild.system import files

SHARED_KEYS = ("depends", "include_dirs", "flags")
Table = dict[str, Any]


class Drafted(NamedTuple):
    table: Table
    reasons: list[str]  # for its bounds, where the target alone is not the reason


def spelled_kernel(kernel: Drafted) -> str:
    lines = ["[[kernels]]\n"]
    for key, value in kernel.table.items():
        if key == "min_cuda":
            lines += (f"# {' '.join(reason.split())}\n" for reason in kernel.reasons)
        lines.append(toml.assignment(key, value))
    return "".join(lines)


def spelled(shared: Table, kernels: Sequence[Drafted], as_toml: bool) -> str:
    top = {"schema": "kbuild/1", **{key: value for key, value in shared.items() if value}}
    if not as_toml:
        return json.dumps({**top, "kernels": [kernel.table for kernel in kernels]}, indent=2, ensure_ascii=False) + "\n"
    return "\n".join(
        ["".join(toml.assignment(key, value) for key, value in top.items()), *map(spelled_kernel, kernels)]
    )


def _subject(option: Option) -> str:
    """The order of two options matters only if they have the same."""
    is_macro = option.name in ("--define-macro", "--undefine-macro")
    return (option.value or "").partition("=")[0] if is_macro else option.name


def _leading(lists: Sequence[list[str]]) -> list[str]:
    alike = itertools.takewhile(lambda column: len(set(column)) == 1, zip(*lists, strict=False))
    return [column[0] for column in alike]


def in_common(tables: Sequence[Table]) -> Table:
    """What all of them have, and could have first without a change of meaning."""
    lines = [commandline.parse(tuple(table["flags"])).options for table in tables]
    common = [option for option in dict.fromkeys(lines[0]) if all(line.count(option) == 1 for line in lines)]
    overridden = {
        _subject(own)
        for line in lines
        for n, own in enumerate(line)
        if own not in common
        if any(_subject(later) == _subject(own) and later in common for later in line[n:])
    }
    return {
        "depends": [name for name in tables[0]["depends"] if all(name in table["depends"] for table in tables)],
        "include_dirs": _leading([table["include_dirs"] for table in tables]),
        "flags": [word for option in common if _subject(option) not in overridden for word in option.words],
    }


def without(table: Table, shared: Mapping[str, Any]) -> Table:
    common = commandline.parse(tuple(shared.get("flags", ()))).options
    own = {key: [item for item in table[key] if item not in shared.get(key, ())] for key in ("depends", "include_dirs")}
    flags = [
        word for option in commandline.parse(tuple(table["flags"])) if option not in common for word in option.words
    ]
    return {**table, **own, "flags": flags}


def _merged(compilations: Sequence[Compilation]) -> list[Compilation]:
    """A source that is compiled alike for several targets, or for several programs, is one kernel."""
    arches: dict[Compilation, dict[str, None]] = defaultdict(dict)
    for one in compilations:
        arches[one._replace(targets=())].update(dict.fromkeys(one.targets))
    return [one._replace(targets=tuple(listed)) for one, listed in arches.items()]


class Drafter:
    def __init__(self, path: str, resolve: Resolver, lowest: Release | None, warn: Callable[[str], object]) -> None:
        """No floor is set below `lowest`."""
        self._path = path
        self._root = os.path.dirname(path)
        self._resolve = resolve
        self._lowest = lowest
        self._warn = warn
        self._scanner = Scanner()

    def _near(self, path: str) -> str:
        """Relative, unless it has nothing in common with the project."""
        if not os.path.isabs(path):
            return path
        shown = files.relative(path, self._root)
        if os.path.isabs(shown) or os.path.dirname(common := os.path.commonpath([path, self._root])) == common:
            self._warn(f"{path} is of this machine; name it under [tool.kbuild.dependencies], and list that in depends")
            return files.portable(path)
        return files.portable(shown)

    def _included(self, one: Compilation) -> list[str]:
        """The known dependencies whose headers it includes, and whose folders it was not given."""
        closure = self._scanner.closure([one.source], one.include_dirs)
        listed = tuple(filter(None, map(self._resolve, one.depends)))
        unseen = (name for name in closure.outside if not owner_of(name, listed))
        by_rank = known.PLAIN[::-1]
        names = {owner.name for name in unseen if (owner := owner_of(name, by_rank))} - {known.IMPLICIT}
        return sorted(names - {"python", "pybind11"} if "torch" in names else names)

    def tables(
        self, compilations: Sequence[Compilation], taken: Collection[str] = (), *, infer_depends: bool
    ) -> list[Table]:
        """Without floors. `taken` are names that other kernels have."""
        names, found = set(taken), []
        for one in _merged(compilations):
            if not os.path.exists(one.source):
                self._warn(f"left out {files.shown(one.source)}, which the build generates or which is gone")
                continue
            stem = name = re.sub(r"\W", "_", os.path.splitext(os.path.basename(one.source))[0])
            for number in range(2, len(names) + 3):
                if name not in names:
                    break
                name = f"{stem}_{number}"
            names.add(name)
            found.append(
                {
                    "name": name,
                    "sources": [self._near(one.source)],
                    "depends": [*one.depends, *(self._included(one) if infer_depends else ())],
                    "include_dirs": list(map(self._near, one.include_dirs)),
                    "flags": [*one.flags, *(f"-include={self._near(header)}" for header in one.forced_includes)],
                    "targets": list(one.targets),
                }
            )
        return found

    def _reason(self, assessment: Assessment, beyond: ReleaseSet) -> str:
        """Why it fails on the release just beyond a bound; empty if that only lacks the target."""
        failing = beyond & targets.available(assessment.entry.arch)
        causes = [one for one in assessment.requirements if not one.doubt and one.fails_on & failing]
        if not causes:
            return ""
        cause = main_cause(causes, failing)
        place = (
            cause.location
            and f" ({files.portable(files.relative(cause.location.path, self._root))}:{cause.location.line})"
        )
        return f"{cause}{place or ''}"

    def _with_floors(self, table: Table, assessments: Sequence[Assessment]) -> Drafted:
        floors, ceilings, reasons = {}, {}, defaultdict(list)
        for assessment in assessments:
            arch, builds_on = (
                assessment.entry.arch,
                assessment.result.builds_on.since(self._lowest or releases.known()[0]),
            )
            if not builds_on:
                why = next(
                    (one.cause for one in assessment.diagnostics if one.kind),
                    "no known release from the floor on has the target",
                )
                self._warn(f"left out {table['name']} for {arch}, which builds on no release: {why}")
                continue
            # A range has no holes, so take the last unbroken run.
            first, last = builds_on.runs()[-1]
            floors[arch] = str(first)
            if last != releases.known()[-1]:
                ceilings[arch] = str(last)
            below, above = releases.everything().before(first), releases.everything().after(last)
            for beyond in ([*below][-1:], [*above][:1]):
                if reason := self._reason(assessment, releases.set_of(beyond)):
                    reasons[reason].append(arch)
        bounds = {"min_cuda": _one_or_each(floors, len(floors)), "max_cuda": _one_or_each(ceilings, len(floors))}
        whole = {key: value for key, value in {**table, "targets": list(floors), **bounds}.items() if value}
        return Drafted(whole, [f"{', '.join(arches)}: {reason}" for reason, arches in reasons.items()])

    def floors(self, shared: Mapping[str, Any], tables: Sequence[Table]) -> list[Drafted]:
        """Less the kernels that build nowhere. `shared` is the manifest's top level."""
        kernels = [{**table, "min_cuda": str(releases.known()[0])} for table in tables]
        content = json.dumps({**shared, "schema": "kbuild/1", "kernels": kernels}).encode()
        manifest = load.parse(Document(f"{self._path}.json", content), self._resolve)
        by_kernel = defaultdict(list)
        for assessment in assess_all(manifest.entries, {}):
            by_kernel[assessment.entry.at[1]].append(assessment)
        if doubtful := sum(
            not one.result.certain for listed in by_kernel.values() for one in listed if one.result.builds_on
        ):
            self._warn(
                f"the floors of {doubtful} entries are not certain; "
                "`kbuild check` says why, and `kbuild verify --lock` settles them"
            )
        drafted = (self._with_floors(table, by_kernel[index]) for index, table in enumerate(tables))
        return [kernel for kernel in drafted if "targets" in kernel.table]


def _one_or_each(values: Mapping[str, str], count: int) -> Any:
    return next(iter(values.values())) if len(set(values.values())) == 1 and len(values) == count else dict(values)
