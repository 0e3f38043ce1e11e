"""Turns an entry's trials into its line in the lock. Only a compiler's verdict on the whole entry is recorded."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator

from kbuild.checking.analysis.findings import Cause, Requirement
from kbuild.checking.rules.declaration import main_cause
from kbuild.cuda import releases, targets
from kbuild.cuda.releases import Release, ReleaseSet
from kbuild.project.lock.record import Fault, LockRecord
from kbuild.project.manifest.model import Entry
from kbuild.project.sources.location import Location
from kbuild.system import files
from kbuild.system.privacy import Boundary
from kbuild.verifying.case import Case
from kbuild.verifying.trials import Trial, Verdict

# The folders of an absolute path, which differ from one machine to the next.
_ABSOLUTE_FOLDERS = re.compile(r"""(?<![\w./])/(?:[^\s/"'():]+/)+""")


def _relative_location(location: Location | None, entry: Entry) -> Location | None:
    """Makes a location relative to the manifest's folder. Returns None for a location outside the project."""
    if location is None or not Boundary.around(entry.manifest).may_quote(location.path):
        return None
    return location._replace(path=files.portable(files.relative(location.path, entry.root)))


def _error_location(trial: Trial, failing: ReleaseSet, requirements: list[Requirement]) -> Location | None:
    """Returns the line to blame for a failed trial.

    ptxas names a temporary file, so its errors are blamed on an `asm` that may rule out all the `failing` releases.
    """
    if trial.error_location or not trial.is_ptxas_error:
        return trial.error_location
    for requirement in requirements:
        if requirement.kind is Cause.PTX and not (failing - requirement.fails_on):
            return requirement.location
    return None


def _faults(case: Case, failed: ReleaseSet) -> Iterator[Fault]:
    """Groups the failed releases by the cause that the analysis found, or else by the compiler's error."""
    requirements = [requirement for requirement in case.requirements() if requirement.kind is not Cause.TARGET]
    certain_requirements = [requirement for requirement in requirements if not requirement.doubt]
    releases_by_cause: dict[Requirement | str, list[Release]] = defaultdict(list)
    for release in failed:
        causes = [requirement for requirement in certain_requirements if release in requirement.fails_on]
        cause = main_cause(causes, failed) if causes else case.trials[release].reason
        releases_by_cause[cause].append(release)
    for cause, group in releases_by_cause.items():
        failing = releases.set_of(group)
        newest_trial = case.trials[group[-1]]
        explanation = ""
        location = _error_location(newest_trial, failing, requirements)
        if isinstance(cause, Requirement):
            explanation = str(cause)
            location = cause.location or location
        yield Fault(
            failing,
            _ABSOLUTE_FOLDERS.sub("", newest_trial.reason),
            _ABSOLUTE_FOLDERS.sub("", explanation),
            _relative_location(location, case.entry),
        )


def record_trials(case: Case) -> LockRecord:
    """Returns the case's line for the lock, without its fingerprint."""
    available = targets.available(case.entry.arch)
    built = case.releases_with(Verdict.BUILDS) & available
    failed = case.releases_with(Verdict.FAILS) & available
    settled_tags = set()
    for requirement in case.assessment.requirements:
        # Any verdict settles a doubt. A certain requirement is settled only by a build that refutes it.
        deciding_releases = (built | failed) if requirement.doubt else built
        if requirement.fails_on & deciding_releases:
            settled_tags.add(requirement.tag)
    return LockRecord(
        "",
        built,
        tuple(_faults(case, failed)),
        settled=frozenset(settled_tags),
        read=any(findings.lints or findings.ignores for findings in case.assessment.findings),
    )
