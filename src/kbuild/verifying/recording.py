"""Turns an entry's trials into its line in the lock. Only a compiler's verdict on the whole entry is recorded."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator

from kbuild.checking.analysis.findings import Cause, Requirement
from kbuild.checking.rules.declaration import main_cause
from kbuild.cuda import releases, targets
from kbuild.cuda.releases import Release, ReleaseSet
from kbuild.project.lock.record import Fault, Recorded
from kbuild.project.manifest.model import Entry
from kbuild.project.sources.location import Location
from kbuild.system import files
from kbuild.system.privacy import Boundary
from kbuild.verifying.case import Case
from kbuild.verifying.trials import Trial, Verdict

_FOLDERS = re.compile(r"""(?<![\w./])/(?:[^\s/"'():]+/)+""")


def _relative(location: Location | None, entry: Entry) -> Location | None:
    if location is None or not Boundary.around(entry.manifest).holds(location.path):
        return None
    return location._replace(path=files.portable(files.relative(location.path, entry.root)))


def _place(trial: Trial, where: ReleaseSet, requirements: list[Requirement]) -> Location | None:
    """Returns the line to blame. ptxas names a temporary file, so for its errors that is an `asm` in doubt."""
    if trial.blamed or not trial.is_of_ptxas:
        return trial.blamed
    suspects = (one.location for one in requirements if one.kind is Cause.PTX and not where - one.fails_on)
    return next(suspects, None)


def _faults(case: Case, failed: ReleaseSet) -> Iterator[Fault]:
    """Groups the failures by the cause that reading found, or else by the compiler's error."""
    requirements = [one for one in case.requirements() if one.kind is not Cause.TARGET]
    groups: dict[Requirement | str, list[Release]] = defaultdict(list)
    for release in failed:
        causes = [one for one in requirements if release in one.fails_on and not one.doubt]
        groups[main_cause(causes, failed) if causes else case.trials[release].reason].append(release)
    for cause, listed in groups.items():
        where, trial = releases.set_of(listed), case.trials[listed[-1]]
        why, place = "", _place(trial, where, requirements)
        if isinstance(cause, Requirement):
            why, place = str(cause), cause.location or place
        yield Fault(where, _FOLDERS.sub("", trial.reason), _FOLDERS.sub("", why), _relative(place, case.entry))


def record(case: Case) -> Recorded:
    """Returns the line for the lock, without its fingerprint."""
    available = targets.available(case.entry.arch)
    built, failed = case.where(Verdict.BUILDS) & available, case.where(Verdict.FAILS) & available
    settled = (one for one in case.static.requirements if one.fails_on & (built | failed if one.doubt else built))
    return Recorded(
        "",
        built,
        tuple(_faults(case, failed)),
        settled=frozenset(requirement.tag for requirement in settled),
        read=any(findings.lints or findings.ignores for findings in case.static.findings),
    )
