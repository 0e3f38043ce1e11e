"""Decides which sites count, following the calls to them where that is needed."""

from __future__ import annotations

import operator
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator

from kbuild.checking.analysis import syntax
from kbuild.checking.analysis.detect.sites import Arrival, Claim, Site, View, When
from kbuild.checking.analysis.findings import Cause, Requirement
from kbuild.checking.analysis.reach.definitions import Kind
from kbuild.checking.analysis.reach.flow import CLOSED, Answer, Path
from kbuild.checking.analysis.reach.grounds import Answers
from kbuild.checking.analysis.reach.relevance import SMALL_UNIT, Visit
from kbuild.checking.analysis.reach.scope import Scope
from kbuild.cuda.releases import NONE, ReleaseSet, union

_ON_THE_DEVICE = (When.CALLED, When.EMITTED)
_InAFile = tuple[str, int]  # its path, and an offset


class Walks:
    """What the walks of one unit found, on the classes of releases that were looked at before."""

    def __init__(self) -> None:
        self.found: dict[_InAFile, dict[Requirement, None]] = {}
        self.fruitless: dict[Hashable, Answers[bool]] = defaultdict(lambda: Answers(is_kept=operator.not_))


def judge(
    view: View, sites: Iterable[Site], ruled_out: ReleaseSet | None, walks: Walks
) -> list[tuple[Requirement, int]]:
    """The requirements of the sites that count, each with its offset.

    A site that could add nothing to `ruled_out`, or to what others rule out, is skipped. With None, none is.
    """
    return _Judgement(view, ruled_out, walks).of(sites)


class _Judgement:
    def __init__(self, view: View, ruled_out: ReleaseSet | None, walks: Walks) -> None:
        self._walks = walks
        self._view = view
        self._ruled_out = ruled_out
        self._witnessed: set[object] = set()
        self._found: list[tuple[Requirement, int]] = []
        self._at_risk = NONE  # all that those rule out, or may

    def _is_moot(self, site: Site) -> bool:
        if self._ruled_out is None:
            return False
        return site.key in self._witnessed or bool(site.risk and not site.risk & self._view.releases - self._ruled_out)

    def _placed(self, claims: Iterable[Claim], doubt: str, chain: tuple[str, ...]) -> Iterator[tuple[Requirement, int]]:
        for offset, length, requirement in claims:
            place, context = self._view.expansion.origin(offset, length)
            why = requirement.doubt or doubt or context.doubt
            yield requirement._replace(doubt=why, location=place.location, chain=chain), offset

    def _record(self, site: Site, claims: Iterable[Claim], doubt: str, chain: tuple[str, ...] = ()) -> bool:
        """True if no other way of getting to the site could add anything."""
        placed = list(self._placed(claims, doubt, chain))
        self._found += placed
        for requirement, _ in placed:
            self._at_risk |= requirement.fails_on
            if self._ruled_out is not None and not requirement.doubt:
                self._ruled_out |= requirement.fails_on
        is_settled = site.key is not None and bool(placed) and not any(one.doubt for one, _ in placed)
        if is_settled:
            self._witnessed.add(site.key)
        return is_settled

    def of(self, sites: Iterable[Site]) -> list[tuple[Requirement, int]]:
        waiting: dict[bool, dict[int, list[Site]]] = {emitted: defaultdict(list) for emitted in (False, True)}
        for site in sites:
            if self._is_moot(site):
                continue
            scope = self._view.scope_at(site.position)
            holder = scope.definition
            is_code = holder.kind is Kind.FUNCTION and site.position >= holder.body
            doubt = self._view.expansion.doubtful_macro(site.position, site.position + 1)
            if site.when is When.PARSED or (site.when not in _ON_THE_DEVICE and not holder.is_generic):
                self._record(site, site.claims(Arrival(scope)), doubt)
            elif is_code:
                waiting[site.when in _ON_THE_DEVICE][site.position].append(site)
            elif site.when is When.EMITTED and holder.head in ("asm", "__asm__"):
                self._record(site, site.claims(Arrival(scope)), doubt)
            else:
                self._record(site, site.claims(Arrival(scope)), "it stands outside any function's body")
            if self._ruled_out is not None and not self._view.releases - self._ruled_out:
                break
        for emitted, places in waiting.items():
            if pending := {
                at: left for at, listed in places.items() if (left := [s for s in listed if not self._is_moot(s)])
            }:
                self._follow(pending, emitted=emitted)
        return self._found

    def _arrive(self, site: Site, arrival: Arrival, path: Path, visit: Visit) -> bool:
        return self._record(site, *_on_arrival(site, arrival, path, visit), visit.chain)

    def _place_of(self, position: int) -> _InAFile:
        place = self._view.expansion.origin(position, 1)[0]
        return place.file.path, place.start

    def _is_left_in_doubt(self, site: Site) -> bool:
        """A large unit is not walked again for each class of releases, only to come to the same doubts."""
        earlier = self._walks.found.get(self._place_of(site.position), ())
        if not earlier or not all(one.doubt for one in earlier):
            return False
        if not site.risk or site.risk & self._view.releases - union(one.fails_on for one in earlier):
            return False
        self._found += [(one, site.position) for one in earlier]
        self._at_risk |= union(one.fails_on for one in earlier)
        return True

    def _follow(self, waiting: dict[int, list[Site]], *, emitted: bool) -> None:
        view = self._view
        if len(view.text) > SMALL_UNIT:
            kept = ([site for site in sites if not self._is_left_in_doubt(site)] for sites in waiting.values())
            waiting = {sites[0].position: sites for sites in kept if sites}
        places = [(self._place_of(site.position), site.when, site.risk) for sites in waiting.values() for site in sites]
        question = (view.names, view.run.settings, *(one[:3] for one in view.run.passed_over), None, *places)
        if waiting:
            view.once(self._walks.fruitless[question], lambda: self._walk(waiting, emitted=emitted))

    def _walk(self, waiting: dict[int, list[Site]], *, emitted: bool) -> bool:
        """Returns whether it found anything."""
        view, before = self._view, len(self._found)
        for position in waiting:
            # The answer rests on the sites' own functions too, though nothing may ask for them by name.
            view.outline.occurrences(syntax.last_name(view.scope_at(position).definition.name.split()[0]))
        if len(view.text) > SMALL_UNIT and not emitted:
            waiting = {position: sites for position, sites in waiting.items() if _may_count(view, sites)}
        walk = view.walk(for_emission=emitted)
        doubted: set[int] = set()
        risks = Counter(site.risk for sites in waiting.values() for site in sites)

        def keep(position: int, sites: list[Site]) -> list[Site]:
            risks.subtract(site.risk for site in waiting[position])
            risks.update(site.risk for site in sites)
            waiting[position] = sites
            return sites

        def on_arrival(position: int, scope: Scope, visit: Visit) -> bool:
            sites = keep(position, [site for site in waiting[position] if not self._is_moot(site)])
            if visit.path.doubt and position in doubted and all(site.key is not None for site in sites):
                return True
            has_branches = any(site.when not in (When.DEFINED, When.CALLED) for site in sites)
            path = walk.path_to(scope, position, visit, emitted=emitted).settled() if has_branches else CLOSED
            if path.answer is not Answer.NO:
                doubted.add(position)
            arrival, known = Arrival(scope, visit, walk), len(self._found)
            left = keep(position, [site for site in sites if not self._arrive(site, arrival, path, visit)])
            for requirement, _ in self._found[known:]:
                found_here = self._walks.found.setdefault(self._place_of(position), {})
                found_here[requirement] = None
            return not left

        def is_all_in_doubt() -> bool:
            return not any(count and risk & view.releases - self._at_risk for risk, count in risks.items())

        if waiting and self._walks.found and len(view.text) > SMALL_UNIT and is_all_in_doubt():
            risk = union(site.risk for sites in waiting.values() for site in sites)
            rest = Requirement(
                Cause.ERROR, "other code", "may not build", risk, "it was not followed, as all is in doubt"
            )
            self._found += self._placed([Claim(min(waiting), 1, rest)] if risk else [], "", ())
        elif waiting:
            walk.explore(waiting, on_arrival, is_all_in_doubt)
        return len(self._found) > before


def _on_arrival(site: Site, arrival: Arrival, path: Path, visit: Visit) -> tuple[Iterable[Claim], str]:
    """What the site claims when the compiler gets to it in this way, and with what doubt."""
    if site.when is When.CALLED and not visit.emitted:
        return (), ""
    if site.when in (When.DEFINED, When.CALLED):
        return site.claims(arrival), visit.path.doubt
    if path.answer is not Answer.NO:
        return site.claims(arrival), path.doubt
    if site.when is When.INSTANTIATED:
        unbound = site.claims(Arrival(arrival.scope._replace(bindings={})))
        doubt = "its branch is discarded, but what depends on no template argument is checked all the same"
        return (claim for claim in unbound if not claim.requirement.doubt), doubt
    return (), ""


def _may_count(view: View, sites: list[Site]) -> bool:
    """Most templates get harmless arguments from each direct caller, however that is reached, and need no long walk."""
    position, walk = sites[0].position, view.walk(for_emission=False)
    for scope, visit in walk.last_steps_to(position):
        path, arrival = walk.path_to(scope, position, visit, emitted=False).settled(), Arrival(scope, visit, walk)
        if any(any(_on_arrival(site, arrival, path, visit)[0]) for site in sites):
            return True
    return False
