"""Decides which sites count.

Some sites count wherever they stand. For the others, a *walk* follows the calls from the kernels to the site.
"""

from __future__ import annotations

import operator
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator

from kbuild.checking.analysis import syntax
from kbuild.checking.analysis.detect.sites import Arrival, Claim, Site, UnitView, When
from kbuild.checking.analysis.findings import Cause, Requirement
from kbuild.checking.analysis.reach.definitions import DefinitionKind
from kbuild.checking.analysis.reach.flow import CLOSED, Answer, Path
from kbuild.checking.analysis.reach.grounds import AnswerCache
from kbuild.checking.analysis.reach.relevance import SMALL_UNIT, Visit
from kbuild.checking.analysis.reach.scope import Scope
from kbuild.cuda.releases import NONE, ReleaseSet, union

_ON_THE_DEVICE = (When.CALLED, When.EMITTED)
_FilePosition = tuple[str, int]  # a path and an offset
_SitesByPosition = dict[int, list[Site]]


class WalkCache:
    """Remembers what the walks of one unit found on the classes of releases that were analysed earlier."""

    def __init__(self) -> None:
        self.requirements: dict[_FilePosition, dict[Requirement, None]] = {}
        # Only a walk that found nothing is reused.
        self.empty_walks: dict[Hashable, AnswerCache[bool]] = defaultdict(lambda: AnswerCache(is_kept=operator.not_))


def judge(
    view: UnitView, sites: Iterable[Site], ruled_out: ReleaseSet | None, cache: WalkCache
) -> list[tuple[Requirement, int]]:
    """Returns the requirements of the sites that count, each with its offset in the expanded text.

    A site is skipped if it could add nothing to `ruled_out` and to what the other sites rule out. If `ruled_out` is
    None, no site is skipped.
    """
    return _Judge(view, ruled_out, cache).judge(sites)


class _Judge:
    """Judges the sites of one view."""

    def __init__(self, view: UnitView, ruled_out: ReleaseSet | None, cache: WalkCache) -> None:
        self._cache = cache
        self._view = view
        self._is_large = len(view.text) > SMALL_UNIT
        self._ruled_out = ruled_out
        self._witnessed_keys: set[object] = set()
        self._requirements: list[tuple[Requirement, int]] = []
        self._at_risk = NONE  # all that the requirements rule out, whether certainly or not

    def _is_redundant(self, site: Site) -> bool:
        """Tells whether the site could add nothing to what is certain already."""
        if self._ruled_out is None:
            return False
        if site.key in self._witnessed_keys:
            return True
        return bool(site.risk) and not self._risk_beyond(site.risk, self._ruled_out)

    def _risk_beyond(self, risk: ReleaseSet, covered: ReleaseSet) -> ReleaseSet:
        """Returns the view's releases that are at risk and are not covered."""
        return (risk & self._view.releases) - covered

    def _locate(self, claims: Iterable[Claim], doubt: str, chain: tuple[str, ...]) -> Iterator[tuple[Requirement, int]]:
        """Yields each claim's requirement, with its location, doubt and chain of calls filled in, and its offset."""
        for offset, length, requirement in claims:
            place, context = self._view.expansion.origin(offset, length)
            first_doubt = requirement.doubt or doubt or context.doubt
            yield requirement._replace(doubt=first_doubt, location=place.location, chain=chain), offset

    def _record(self, site: Site, claims: Iterable[Claim], doubt: str, chain: tuple[str, ...] = ()) -> bool:
        """Records a site's claims, and returns True if no other way of reaching the site could add anything."""
        located = list(self._locate(claims, doubt, chain))
        self._requirements += located
        for requirement, _ in located:
            self._at_risk |= requirement.fails_on
            if self._ruled_out is not None and not requirement.doubt:
                self._ruled_out |= requirement.fails_on
        if site.key is None or not located or any(requirement.doubt for requirement, _ in located):
            return False
        self._witnessed_keys.add(site.key)
        return True

    def judge(self, sites: Iterable[Site]) -> list[tuple[Requirement, int]]:
        if_instantiated: _SitesByPosition = defaultdict(list)
        if_emitted: _SitesByPosition = defaultdict(list)
        for site in sites:
            if self._is_redundant(site):
                continue
            scope = self._view.scope_at(site.position)
            holder = scope.definition
            needs_emission = site.when in _ON_THE_DEVICE
            needs_walk = needs_emission or holder.is_generic
            is_in_body = holder.kind is DefinitionKind.FUNCTION and site.position >= holder.body
            doubt = self._view.expansion.macro_doubt(site.position, site.position + 1)
            if site.when is When.PARSED or not needs_walk:
                self._record(site, site.claims(Arrival(scope)), doubt)
            elif is_in_body:
                waiting = if_emitted if needs_emission else if_instantiated
                waiting[site.position].append(site)
            elif site.when is When.EMITTED and holder.head in ("asm", "__asm__"):
                self._record(site, site.claims(Arrival(scope)), doubt)
            else:
                self._record(site, site.claims(Arrival(scope)), "it stands outside any function's body")
            if self._ruled_out is not None and not self._view.releases - self._ruled_out:
                break
        self._follow(if_instantiated, emitted=False)
        self._follow(if_emitted, emitted=True)
        return self._requirements

    def _file_position(self, position: int) -> _FilePosition:
        place = self._view.expansion.origin(position, 1)[0]
        return place.file.path, place.start

    def _reuse_doubts(self, site: Site) -> bool:
        """Records again the doubtful requirements of an earlier walk if they cover the site, and tells whether they do.

        That saves walking a large unit for each class of releases, only to come to the same doubts.
        """
        earlier = self._cache.requirements.get(self._file_position(site.position), ())
        if not earlier or not all(requirement.doubt for requirement in earlier):
            return False
        in_doubt = union(requirement.fails_on for requirement in earlier)
        if not site.risk or self._risk_beyond(site.risk, in_doubt):
            return False
        self._requirements += [(requirement, site.position) for requirement in earlier]
        self._at_risk |= in_doubt
        return True

    def _follow(self, waiting: _SitesByPosition, *, emitted: bool) -> None:
        """Walks to the sites that could still matter, unless the same walk found nothing on other releases."""
        view = self._view
        waiting = _without(waiting, self._is_redundant)
        if self._is_large:
            waiting = _without(waiting, self._reuse_doubts)
        if not waiting:
            return
        skipped_spans = tuple((file, start, end) for file, start, end, _ in view.run.skipped_branches)
        destinations = tuple(
            (self._file_position(site.position), site.when, site.risk) for sites in waiting.values() for site in sites
        )
        key = (view.names, view.run.settings, skipped_spans, destinations)
        view.cached_answer(self._cache.empty_walks[key], lambda: self._walk(waiting, emitted=emitted))

    def _walk(self, waiting: _SitesByPosition, *, emitted: bool) -> bool:
        """Records the claims of the sites that a walk reaches, and returns whether there were any."""
        view = self._view
        count_before = len(self._requirements)
        for position in waiting:
            # The cached answer depends on the functions that hold the sites, though the walk may never look them up.
            view.outline.occurrences(syntax.last_name(view.scope_at(position).definition.name.split()[0]))
        if self._is_large and not emitted:
            waiting = {position: sites for position, sites in waiting.items() if _may_count(view, sites)}
        walk = view.walk(for_emission=emitted)
        reached: set[int] = set()  # the positions that the walk may have reached
        risks = Counter(site.risk for sites in waiting.values() for site in sites)

        def set_waiting(position: int, sites: list[Site]) -> None:
            risks.subtract(site.risk for site in waiting[position])
            risks.update(site.risk for site in sites)
            waiting[position] = sites

        def on_arrival(position: int, scope: Scope, visit: Visit) -> bool:
            """Records what the sites at a position claim on this visit, and returns True to hear of no more visits."""
            sites = [site for site in waiting[position] if not self._is_redundant(site)]
            set_waiting(position, sites)
            if visit.path.doubt and position in reached and all(site.key is not None for site in sites):
                return True
            branches_matter = any(site.when not in (When.DEFINED, When.CALLED) for site in sites)
            path = (
                walk.path_to(scope, position, visit, emitted=emitted).check_for_witness() if branches_matter else CLOSED
            )
            if path.answer is not Answer.NO:
                reached.add(position)
            arrival = Arrival(scope, visit, walk)
            first_new = len(self._requirements)
            unsettled = []
            for site in sites:
                claims, doubt = _claims_on_arrival(site, arrival, path, visit)
                if not self._record(site, claims, doubt, visit.chain):
                    unsettled.append(site)
            set_waiting(position, unsettled)
            for requirement, _ in self._requirements[first_new:]:
                self._cache.requirements.setdefault(self._file_position(position), {})[requirement] = None
            return not unsettled

        def is_all_in_doubt() -> bool:
            return not any(count and self._risk_beyond(risk, self._at_risk) for risk, count in risks.items())

        if not waiting:
            return False
        if self._cache.requirements and self._is_large and is_all_in_doubt():
            self._record_unwalked(waiting)
        else:
            walk.explore(waiting, on_arrival, is_all_in_doubt)
        return len(self._requirements) > count_before

    def _record_unwalked(self, waiting: _SitesByPosition) -> None:
        """Records one doubtful requirement that stands for all these sites."""
        if risk := union(site.risk for sites in waiting.values() for site in sites):
            doubt = "it was not followed, as all is in doubt"
            requirement = Requirement(Cause.ERROR, "other code", "may not build", risk, doubt)
            self._requirements += self._locate([Claim(min(waiting), 1, requirement)], "", ())


def _without(waiting: _SitesByPosition, is_dropped: Callable[[Site], bool]) -> _SitesByPosition:
    """Returns the sites that are not dropped, leaving out the positions that have none."""
    remaining = {}
    for position, sites in waiting.items():
        if kept := [site for site in sites if not is_dropped(site)]:
            remaining[position] = kept
    return remaining


def _claims_on_arrival(site: Site, arrival: Arrival, path: Path, visit: Visit) -> tuple[Iterable[Claim], str]:
    """Returns the site's claims when the compiler reaches it in this way, and any doubt about them."""
    if site.when is When.CALLED and not visit.emitted:
        return (), ""
    if site.when in (When.DEFINED, When.CALLED):
        return site.claims(arrival), visit.path.doubt
    if path.answer is not Answer.NO:
        return site.claims(arrival), path.doubt
    if site.when is When.INSTANTIATED:
        unbound_claims = site.claims(Arrival(arrival.scope._replace(bindings={})))
        doubt = "its branch is discarded, but what depends on no template argument is checked all the same"
        return (claim for claim in unbound_claims if not claim.requirement.doubt), doubt
    return (), ""


def _may_count(view: UnitView, sites: list[Site]) -> bool:
    """Tells whether any direct caller gives a template the arguments with which one of its sites makes a claim.

    Most templates get harmless arguments from every direct caller, however that is reached, and need no full walk.
    """
    position = sites[0].position
    walk = view.walk(for_emission=False)
    for scope, visit in walk.visits_from_direct_callers(position):
        path = walk.path_to(scope, position, visit, emitted=False).check_for_witness()
        arrival = Arrival(scope, visit, walk)
        for site in sites:
            claims, _ = _claims_on_arrival(site, arrival, path, visit)
            if any(claims):
                return True
    return False
