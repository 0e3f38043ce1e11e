"""Collects what keeps a manifest's entries from building on some releases, with the entries that share each cause."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator

from kbuild.checking.analysis.findings import Cause, Requirement
from kbuild.checking.assess import Assessment
from kbuild.checking.libraries import Blocker
from kbuild.cuda import releases, targets


def _requirements(assessment: Assessment) -> Iterator[Requirement]:
    """Yields what rules out a release that has the entry's target. Reading explains a failure better than a log."""
    available = targets.available(assessment.entry.arch) - assessment.entry.left_out_on
    explained = releases.union(
        requirement.fails_on
        for requirement in assessment.requirements
        if requirement.kind is not Cause.PROOF and not requirement.doubt
    )
    for requirement in assessment.requirements:
        failing = requirement.fails_on & available
        if requirement.doubt or requirement.kind is Cause.PROOF:
            failing -= explained
        if failing:
            yield requirement._replace(fails_on=failing, live_on=releases.NONE, chain=())


def _affected_sources(assessment: Assessment, requirement: Requirement) -> list[str]:
    """Returns the entry's sources in which the requirement was found. One of its flags affects them all."""
    entry = assessment.entry
    paths = set()
    for findings in assessment.findings:
        if any(found.location == requirement.location for found in findings.requirements):
            paths.add(findings.dependencies[0])
    sources = [source.path for source in entry.sources]
    return [source for source in sources if entry.locate(source) in paths] or sources


def collect(assessments: Iterable[Assessment]) -> list[Blocker]:
    """Returns the blockers of the assessed entries, but not the releases that merely lack an entry's target."""
    entries: dict[Requirement, dict[str, None]] = defaultdict(dict)
    sources: dict[Requirement, dict[str, None]] = defaultdict(dict)
    for assessment in assessments:
        for requirement in _requirements(assessment):
            entries[requirement][assessment.entry.name] = None
            sources[requirement].update(dict.fromkeys(_affected_sources(assessment, requirement)))
    return [Blocker(requirement, list(names), list(sources[requirement])) for requirement, names in entries.items()]
