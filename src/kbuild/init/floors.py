"""The bounds that `init` writes for a kernel: the releases on which reading finds that it builds, and why."""

from __future__ import annotations

import json
import os
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from kbuild.checking.assess import Assessment, assess_all
from kbuild.checking.reading.budget import Budget
from kbuild.checking.rules.declaration import main_cause
from kbuild.cuda import releases, targets
from kbuild.cuda.releases import Release, ReleaseSet
from kbuild.project.dependencies.known import Resolver
from kbuild.project.manifest import load
from kbuild.project.manifest.document import Document
from kbuild.system import files


class Bounds(NamedTuple):
    """By target. One on which the kernel builds nowhere has no floor."""

    floors: dict[str, str]
    ceilings: dict[str, str]
    reasons: list[str]  # where the target's own first release is not the reason

    def keys(self) -> dict[str, Any]:
        """Spells the bounds as a manifest has them: one release if that serves every target."""

        def spelled(values: dict[str, str]) -> Any:
            is_one = len(set(values.values())) == 1 and len(values) == len(self.floors)
            return next(iter(values.values())) if is_one else values

        return {"min_cuda": spelled(self.floors), "max_cuda": spelled(self.ceilings)}


class Floors:
    def __init__(
        self, path: str, resolve: Resolver, lowest: Release | None, warn: Callable[[str], object], jobs: int | None
    ) -> None:
        """`path` is the manifest's. No floor is set below `lowest`."""
        self._path = path
        self._resolve = resolve
        self._lowest = lowest or releases.known()[0]
        self._warn = warn
        self._budget = Budget(jobs)

    def _reason(self, assessment: Assessment, beyond: ReleaseSet) -> str:
        """Why it fails on the release just beyond a bound; empty if that only lacks the target."""
        failing = beyond & targets.available(assessment.entry.arch)
        causes = [one for one in assessment.requirements if not one.doubt and one.fails_on & failing]
        if not causes:
            return ""
        cause = main_cause(causes, failing)
        path = cause.location and files.relative(cause.location.path, os.path.dirname(self._path))
        return f"{cause} ({files.portable(path)}:{cause.location.line})" if cause.location and path else str(cause)

    def _bounds(self, assessments: Sequence[Assessment]) -> Bounds:
        floors, ceilings, reasons = {}, {}, defaultdict(list)
        for assessment in assessments:
            entry, builds_on = assessment.entry, assessment.result.builds_on.since(self._lowest)
            if not builds_on:
                causes = (one.cause for one in assessment.diagnostics if one.kind)
                why = next(causes, "no known release from the floor on has the target")
                self._warn(f"left out {entry.program} for {entry.arch}, which builds on no release: {why}")
                continue
            # A range has no holes, so take the last unbroken run.
            first, last = builds_on.runs()[-1]
            floors[entry.arch] = str(first)
            if reason := self._reason(assessment, releases.set_of([*releases.everything().before(first)][-1:])):
                reasons[reason].append(entry.arch)
            if above := releases.everything().after(last):
                ceilings[entry.arch] = str(last)
                reason = self._reason(assessment, releases.only(above.oldest))
                reasons[f"max_cuda is {last}: {reason or f'CUDA {above.oldest} retired the target'}"].append(entry.arch)
        return Bounds(floors, ceilings, [f"{', '.join(arches)}: {reason}" for reason, arches in reasons.items()])

    def of(self, kernels: Sequence[Mapping[str, Any]], flags_if: Sequence[Any] = ()) -> list[Bounds]:
        """The kernels are whole: the top level adds only its `flags_if`."""
        listed = [{**kernel, "min_cuda": str(releases.known()[0]), "max_cuda": {}} for kernel in kernels]
        content = json.dumps({"schema": "kbuild/1", "flags_if": flags_if, "kernels": listed}).encode()
        manifest = load.parse(Document(f"{self._path}.json", content), self._resolve)
        by_kernel = defaultdict(list)
        for assessment in (assessments := assess_all(manifest.entries, {}, budget=self._budget)):
            by_kernel[assessment.entry.at[1]].append(assessment)
        if doubtful := sum(not one.result.certain for one in assessments if one.result.builds_on):
            self._warn(
                f"the floors of {doubtful} entries are not certain; "
                "`kbuild check` says why, and `kbuild verify --lock` settles them"
            )
        return [self._bounds(by_kernel[index]) for index in range(len(kernels))]
