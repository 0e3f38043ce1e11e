"""A site is a place in expanded text that may rule out releases, if the compiler gets that far with it."""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from kbuild.analysis import macros
from kbuild.analysis.expansion import Expansion
from kbuild.analysis.expression import UNKNOWN, Parser, Value
from kbuild.analysis.findings import Requirement
from kbuild.analysis.predefined import Varying
from kbuild.analysis.reach import Reach, Visit
from kbuild.analysis.semantics import Program, Scope
from kbuild.analysis.structure import Definition, Structure


class When(enum.Enum):
    PARSED = "any live text counts"
    INSTANTIATED = "a template counts only once it is instantiated"
    EMITTED = "only code that a kernel reaches counts"


class Claim(NamedTuple):
    offset: int
    length: int
    requirement: Requirement


class Site(NamedTuple):
    position: int
    when: When
    claims: Callable[[Scope], Iterable[Claim]]
    key: object = None  # sites with one key say the same, so one certain witness is enough


class _Number(Parser):
    def name(self, token: str) -> Value:
        return UNKNOWN


class Unit:
    """A pass, looked at closely: its macros expanded and its definitions found."""

    def __init__(self, expansion: Expansion) -> None:
        self.run = expansion.run
        self.expansion = expansion
        self.structure = Structure(self.expansion.text)
        self.program = Program(self.structure, self._macro_value)

    def _macro_value(self, name: str) -> Value | None:
        macro = self.expansion.numbers.get(name) or self.run.toolkit_macros.get(name)
        if macro is None:
            return None
        macro = self.run.settle(macro) if isinstance(macro, Varying) else macro
        if macro is None or name in self.run.tainted:
            return UNKNOWN
        return _value_of(macro)

    def scope_at(self, position: int) -> Scope:
        nowhere = Definition("statement", "", position, position, (), None, body=position)
        return Scope(self.program, self.structure.at(position) or nowhere, {}, position)

    def _placed(self, claim: Claim, doubt: str, chain: tuple[str, ...]) -> tuple[Requirement, int]:
        place, context = self.expansion.origin(claim.offset, claim.length)
        doubt = claim.requirement.doubt or doubt or context.doubt
        return claim.requirement._replace(doubt=doubt, location=place.location, chain=chain), claim.offset

    def judge(self, sites: Sequence[Site], every_place: bool) -> list[tuple[Requirement, int]]:
        """The requirements of the sites that count, each with its offset."""
        found: list[tuple[Requirement, int]] = []
        waiting: dict[int, list[Site]] = {}
        for site in sites:
            holder = self.structure.at(site.position)
            counts = site.when is When.PARSED or (site.when is When.INSTANTIATED and not (holder and holder.is_generic))
            if counts or holder is None:
                found += [self._placed(claim, "", ()) for claim in site.claims(self.scope_at(site.position))]
            else:
                waiting.setdefault(site.position, []).append(site)
        reach = Reach(self.program, self.run.settings)
        witnessed: set[object] = set()

        def hear(position: int, scope: Scope, visit: Visit) -> bool:
            for site in waiting[position][:]:
                emitted = site.when is When.EMITTED
                done = site.key in witnessed
                if (
                    not done
                    and (visit.emitted or not emitted)
                    and (gate := reach.gate(scope, position, emitted)) is not None
                ):
                    heard = [self._placed(claim, visit.doubt or gate, visit.chain) for claim in site.claims(scope)]
                    found.extend(heard)
                    done = site.key is not None and bool(heard) and not (visit.doubt or gate)
                    done = done and not self.expansion.origin(position, 1)[1].doubt
                    witnessed.update([site.key] if done and not every_place else [])
                if done:
                    waiting[position].remove(site)
            return not waiting[position]

        if waiting:
            reach.explore(waiting, hear)
        return found


@functools.lru_cache(maxsize=4096)
def _value_of(macro: macros.Macro) -> Value:
    return _Number([token.text for token in macro.tokens]).value()
