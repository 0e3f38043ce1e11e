"""The whole set of releases from few compiles: which to try next, and what follows for the others.

A success is inferred only where nvcc built the text that the release would see, and a failure only where reading
explains it.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence

from kbuild.analysis.findings import Cause, Location, Requirement
from kbuild.build import logs
from kbuild.cuda import names, releases, targets
from kbuild.cuda.releases import NONE, Release, ReleaseSet, union
from kbuild.lock.record import Fault, Recorded, tag
from kbuild.proof import settle
from kbuild.proof.case import Case
from kbuild.proof.trials import Verdict
from kbuild.rules.declaration import main_cause
from kbuild.system import files
from kbuild.system.privacy import Boundary

_FOLDERS = re.compile(r"""(?<![\w./])/(?:[^\s/"'():]+/)+""")


def _ends(where: ReleaseSet) -> ReleaseSet:
    return releases.set_of((where.oldest, where.newest)) if where else NONE


def _around(release: Release, among: ReleaseSet) -> ReleaseSet:
    """The nearest of them on each side."""
    return releases.set_of([*among.before(release)][-1:] + [*among.after(release)][:1])


class Inference:
    """Of a case as it stands; make another after more trials."""

    def __init__(self, case: Case, classes: Sequence[ReleaseSet], with_nvcc: ReleaseSet) -> None:
        """The releases of each of the `classes` see the same text."""
        self._case = case
        self._available = targets.available(case.entry.arch)
        self._with_nvcc = self._available & with_nvcc
        self._built = case.where(Verdict.BUILDS) & self._available
        self._failed = (case.where(Verdict.FAILS) | self._corroborated()) & self._available
        self._classes = classes
        self._seen_to_build = union(where for where in classes if where & self._built)
        found = [one for one in case.requirements() if one.kind is not Cause.TARGET and one.fails_on]
        found = [weaker for one in found for weaker in self._measured_apart(one)]
        found += [*self._of_emitted_ptx(), *self._of_undefined_names()]
        self._certain = [one for one in found if not one.doubt]
        self._doubts = [one for one in found if one.doubt]
        self._explained = union(one.fails_on for one in self._certain) & self._available
        self._unexplained = self._failed - self._explained
        self._partly = releases.set_of(filter(self._stands_in, case.where(Verdict.PARTIAL) - self._with_nvcc))

    @staticmethod
    def _measured_apart(requirement: Requirement) -> Iterator[Requirement]:
        """A flag on a release whose nvcc could not be measured is no ground for a failure, whatever is declared."""
        yield requirement._replace(fails_on=requirement.fails_on - requirement.inferred)
        if weak := requirement.fails_on & requirement.inferred:
            yield requirement._replace(fails_on=weak, doubt="it could not be measured")

    def _corroborated(self) -> ReleaseSet:
        """NVRTC's front end is believed where the nearest nvcc says the same."""
        trials, failed = self._case.trials, self._case.where(Verdict.FAILS)
        return releases.set_of(
            release
            for release in self._case.where(Verdict.UNPROVED) - self._with_nvcc
            for other in _around(release, self._with_nvcc) & failed
            if trials[release].stand_in_error and trials[other].reason.endswith(trials[release].stand_in_error)
        )

    def _stands_in(self, release: Release) -> bool:
        """NVRTC cannot vouch for what the nearest nvcc rejects before it gets to the assembler."""
        rejecting = _around(release, self._with_nvcc) & self._unexplained
        is_alike = release in self._seen_to_build - self._explained or not self._built
        return (
            is_alike
            and release not in self._explained
            and all(self._case.trials[other].is_of_ptxas for other in rejecting)
        )

    def _of_emitted_ptx(self) -> Iterator[Requirement]:
        """It may be a toolkit header's, which differs by release. So it explains a failure only once ptxas agrees."""
        case = self._case
        for release, emitted in case.emitted():
            alike = next((where for where in self._classes if release in where), NONE)
            for need in settle.needs(emitted, case.entry.arch):
                if not need.doubt and not need.fails_on & self._built and (where := need.fails_on & alike):
                    is_confirmed = any(case.trials[other].is_of_ptxas for other in where & self._failed)
                    doubt = "" if is_confirmed else "it is in the emitted PTX"
                    yield Requirement(
                        Cause.PTX, need.subject, need.reason, where if is_confirmed else where & self._with_nvcc, doubt
                    )

    def _of_undefined_names(self) -> Iterator[Requirement]:
        """Neither reading nor NVRTC has a host pass. Between two nvccs that miss one name, the tables can tell."""
        trials, target = self._case.trials, self._case.entry.arch
        gaps: dict[str, list[Release]] = defaultdict(list)
        places = {}
        for release in self._available - self._with_nvcc - self._failed:
            around = [trials[other] for other in _around(release, self._with_nvcc) & self._failed]
            missed = [logs.failure(trial.reason).undefined_name for trial in around]
            if len(missed) == 2 and (name := missed[0]) and name == missed[1]:
                gaps[name].append(release)
                places[name] = around[1].blamed
        for name, between in gaps.items():
            if (declared := names.declared(name, target)) and (where := releases.set_of(between) - declared):
                reason = names.absence(name, declared, target)
                yield Requirement(Cause.NAME, name, reason, where, location=places[name])

    def _boundaries(self, pool: ReleaseSet) -> ReleaseSet:
        """Both sides of each step between the releases that are certain to fail and the others."""
        hopeful = pool - self._explained
        found = _ends(hopeful or pool) | releases.set_of([*pool][-1:])
        for first, last in self._explained.runs():
            inside = pool & releases.between(first, last)
            if below := hopeful.before(first):
                found |= releases.set_of([below.newest, *[*inside][:1]])
            if above := hopeful.after(last):
                found |= releases.set_of([above.oldest, *[*inside][-1:]])
        return found

    def _finer(self, pool: ReleaseSet) -> ReleaseSet:
        hopeful = pool - self._explained
        found = union(_ends(hopeful & releases.between(*run)) for one in self._doubts for run in one.fails_on.runs())
        found |= union(_around(release, hopeful) for release in self._unexplained)
        # Beside a failure that was expected, only a success shows where the failures end.
        found |= union(_around(release, hopeful) for release in self._failed)
        untried = (
            where & hopeful - self._failed
            for where in self._classes
            if not where & (self._built | found - self._failed)
        )
        return found | releases.set_of(where.oldest for where in untried if where)

    def _is_in_doubt(self, release: Release) -> bool:
        """For a release without nvcc: is there a reason not to take it for its neighbours?"""
        neighbours = _around(release, self._with_nvcc)
        is_own = any(release in one.fails_on and not one.fails_on & neighbours - self._failed for one in self._doubts)
        has_its_own_text = not any(
            release in where and where & self._with_nvcc - self._explained for where in self._classes
        )
        return (
            is_own or (has_its_own_text and release not in self._seen_to_build) or bool(neighbours & self._unexplained)
        )

    def wanted(self, within_reach: ReleaseSet) -> ReleaseSet:
        """The next releases to try: the coarsest questions first, since their answers spare others."""
        entry, pool = self._case.entry, self._with_nvcc & within_reach
        declared = entry.declared_range & self._available
        floor = releases.only(declared.oldest) if declared else NONE
        if floor and not floor & self._with_nvcc:
            floor = (floor & within_reach) | releases.set_of([*self._with_nvcc.since(floor.oldest)][:1])
        without_nvcc = (self._available & within_reach) - self._with_nvcc - self._explained
        asked = releases.set_of(self._case.trials)
        for stage in (floor | _ends(pool - self._explained), self._boundaries(pool), self._finer(pool)):
            if stage - asked:
                return stage - asked
        return releases.set_of(filter(self._is_in_doubt, without_nvcc)) - asked

    def _relative(self, location: Location | None) -> Location | None:
        entry = self._case.entry
        if location is None or not Boundary.around(entry.manifest).holds(location.path):
            return None
        return location._replace(path=files.portable(files.relative(location.path, entry.root)))

    def _faults(self, inferred: ReleaseSet) -> Iterator[Fault]:
        groups: dict[Requirement | str | None, list[Release]] = defaultdict(list)
        for release in self._failed | inferred:
            causes = [one for one in self._certain if release in one.fails_on]
            trial = self._case.trials.get(release)
            groups[
                main_cause(causes, self._explained) if causes else trial and (trial.stand_in_error or trial.reason)
            ].append(release)
        for cause, listed in groups.items():
            where = releases.set_of(listed)
            tried = [self._case.trials[release] for release in where & self._failed]
            trial = next((one for one in reversed(tried) if one.verdict is Verdict.FAILS), tried[-1] if tried else None)
            error = _FOLDERS.sub("", trial.stand_in_error or trial.reason) if trial else ""
            why, place = (str(cause), cause.location) if isinstance(cause, Requirement) else ("", None)
            if not place:
                suspects = (
                    one.location for one in self._doubts if one.kind is Cause.PTX and one.fails_on & where == where
                )
                place = (trial and trial.blamed) or (next(suspects, None) if trial and trial.is_of_ptxas else None)
            yield Fault(where & self._failed, where - self._failed, error, _FOLDERS.sub("", why), self._relative(place))

    def record(self) -> Recorded:
        """Returns the line for the lock, without its fingerprint."""
        decided = self._built | self._failed
        still_open = (self._boundaries(self._with_nvcc) | self._finer(self._with_nvcc)) - decided
        trials, inferred, unsure = self._case.trials, [], []
        for release in self._available - decided - self._partly - self._explained:
            around = _around(release, decided)
            low = next(iter(around.before(release)), self._available.oldest)
            high = next(iter(around.after(release)), self._available.newest)
            is_other_text = bool(self._built) and release not in self._seen_to_build
            is_blocked = release in self._with_nvcc and release in trials and not trials[release].lacks_toolkit
            is_doubted = release not in self._with_nvcc and self._is_in_doubt(release)
            if around & self._unexplained or is_other_text or is_blocked or is_doubted:
                unsure.append(release)
            elif around & self._built and not still_open & releases.between(low, high):
                inferred.append(release)
        faults = tuple(self._faults(self._explained - decided))
        found = Recorded("", self._built, self._partly, releases.set_of(inferred), releases.set_of(unsure), faults)
        static, answered = self._case.static, found.building | found.failing
        settled = (one for one in static.requirements if one.doubt and not (one.fails_on & self._available) - answered)
        has_more = any(findings.lints or findings.ignores for findings in static.findings)
        return found._replace(settled=frozenset(map(tag, settled)), read=has_more)
