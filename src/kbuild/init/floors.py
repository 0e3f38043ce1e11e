"""Computes a kernel's `min_cuda` and `max_cuda` for `init`, by the analysis that `check` uses, with the reasons."""

from __future__ import annotations

import json
import os
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from kbuild.checking.assess import Assessment, assess_all
from kbuild.checking.entry_result import EntryResult
from kbuild.checking.reading.budget import Budget
from kbuild.checking.rules.declaration import main_cause
from kbuild.cuda import releases, targets
from kbuild.cuda.releases import Release
from kbuild.project.dependencies.known import Resolver
from kbuild.project.manifest import load
from kbuild.project.manifest.document import Document
from kbuild.system import files


class Bounds(NamedTuple):
    """Holds a kernel's floors and ceilings, by target. A target on which it builds nowhere has no floor."""

    floors: dict[str, str]
    ceilings: dict[str, str]
    reasons: list[str]  # for the bounds that are not simply the target's first release

    def _manifest_value(self, release_by_target: dict[str, str]) -> str | dict[str, str]:
        distinct_releases = set(release_by_target.values())
        covers_every_target = len(release_by_target) == len(self.floors)
        if len(distinct_releases) == 1 and covers_every_target:
            return distinct_releases.pop()
        return release_by_target

    def as_table(self) -> dict[str, Any]:
        """Spells the bounds as a manifest has them: one release if that serves every target."""
        return {"min_cuda": self._manifest_value(self.floors), "max_cuda": self._manifest_value(self.ceilings)}


class BoundsCalculator:
    """Computes the bounds of drafted kernels."""

    def __init__(
        self, path: str, resolve: Resolver, lowest: Release | None, warn: Callable[[str], object], jobs: int | None
    ) -> None:
        """`path` is that of the manifest. No floor is set below `lowest`."""
        self._path = path
        self._resolve = resolve
        self._lowest = lowest or releases.known()[0]
        self._warn = warn
        self._budget = Budget(jobs)
        self.results: dict[str, EntryResult] = {}  # of every entry that was assessed, by name

    def _failure_reason(self, assessment: Assessment, release: Release) -> str:
        """Says why the entry fails on a release just beyond a bound. Returns "" if that only lacks the target."""
        failing = releases.only(release) & targets.available(assessment.entry.arch)
        causes = [
            requirement
            for requirement in assessment.requirements
            if not requirement.doubt and requirement.fails_on & failing
        ]
        if not causes:
            return ""
        cause = main_cause(causes, failing)
        if cause.location and (path := files.relative(cause.location.path, os.path.dirname(self._path))):
            return f"{cause} ({files.portable(path)}:{cause.location.line})"
        return str(cause)

    def _kernel_bounds(self, assessments: Sequence[Assessment]) -> Bounds:
        """Returns one kernel's bounds, given an assessment for each of its targets."""
        floors = {}
        ceilings = {}
        arches_by_reason = defaultdict(list)
        for assessment in assessments:
            entry = assessment.entry
            builds_on = assessment.result.builds_on.since(self._lowest)
            if not builds_on:
                causes = (diagnostic.cause for diagnostic in assessment.diagnostics if diagnostic.kind)
                cause = next(causes, "no known release from the floor on has the target")
                self._warn(f"left out {entry.program} for {entry.arch}, which builds on no release: {cause}")
                continue
            # A range has no holes, so take the last unbroken run.
            first, last = builds_on.runs()[-1]
            floors[entry.arch] = str(first)
            older = releases.everything().before(first)
            if older and (reason := self._failure_reason(assessment, older.newest)):
                arches_by_reason[reason].append(entry.arch)
            if newer := releases.everything().after(last):
                ceilings[entry.arch] = str(last)
                reason = self._failure_reason(assessment, newer.oldest) or f"CUDA {newer.oldest} retired the target"
                arches_by_reason[f"max_cuda is {last}: {reason}"].append(entry.arch)
        reasons = [f"{', '.join(arches)}: {reason}" for reason, arches in arches_by_reason.items()]
        return Bounds(floors, ceilings, reasons)

    def compute(self, kernels: Sequence[Mapping[str, Any]], flags_if: Sequence[Any] = ()) -> list[Bounds]:
        """Returns each kernel's bounds. The tables must hold all their settings but the top level's `flags_if`."""
        unbounded = [{**kernel, "min_cuda": str(releases.known()[0]), "max_cuda": {}} for kernel in kernels]
        content = json.dumps({"schema": "kbuild/1", "flags_if": flags_if, "kernels": unbounded}).encode()
        manifest = load.parse(Document(f"{self._path}.json", content), self._resolve)
        by_kernel = defaultdict(list)
        uncertain_count = 0
        for assessment in assess_all(manifest.entries, {}, budget=self._budget):
            self.results[assessment.entry.name] = assessment.result
            by_kernel[assessment.entry.at[1]].append(assessment)
            if assessment.result.builds_on and not assessment.result.certain:
                uncertain_count += 1
        if uncertain_count:
            self._warn(
                f"the floors of {uncertain_count} entries are not certain; "
                "`kbuild check` says why, and `kbuild verify --lock` settles them"
            )
        return [self._kernel_bounds(by_kernel[index]) for index in range(len(kernels))]
