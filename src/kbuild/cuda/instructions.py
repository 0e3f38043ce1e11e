"""Answers "which releases assemble this?" from the measured instruction table.

A statement's support is the intersection of every rule whose conditions its features meet.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from kbuild.cuda import ptx, releases, targets
from kbuild.cuda.ptx import Form
from kbuild.cuda.releases import ReleaseSet
from kbuild.cuda.tables import table

_DETAIL_PREFIX = re.compile(r"\d+[/=]")


class Restriction(NamedTuple):
    """Holds one rule of the table: a form that meets the conditions assembles only where `support` says."""

    when: tuple[str, ...]  # features; one that starts with "!" must be absent
    support: Mapping[str, str]
    feature: str = ""  # ptxas's own name for it
    isa: str = ""  # the PTX ISA version that ptxas asks for

    def releases_on(self, target: str) -> ReleaseSet:
        return targets.decode_support(self.support, target)


class Limit(NamedTuple):
    """Describes one thing that keeps a statement from some of its target's releases."""

    releases: ReleaseSet
    certain: bool
    rule: Restriction | None = None
    unknown: str = ""  # without a rule: what the table does not know


def applies(conditions: tuple[str, ...], form: Form) -> bool | None:
    """Tells whether the form meets the conditions; None if that depends on a detail which is not known."""
    result: bool | None = True
    for condition in conditions:
        feature = condition.lstrip("!")
        must_be_present = feature == condition
        prefix = _DETAIL_PREFIX.match(feature) if form.vague else None
        if prefix and prefix[0] in form.vague:
            result = None
        elif (feature in form.features) != must_be_present:
            return False
    return result


class Instruction:
    """Holds what was measured about one instruction name."""

    def __init__(self, name: str, record: Mapping[str, Any]) -> None:
        self.name = name
        self.rules = [
            Restriction(tuple(rule["when"].split()), rule["on"], rule.get("feature", ""), rule.get("isa", ""))
            for rule in record["rules"]
        ]
        self._malformed = [tuple(conditions.split()) for conditions in record.get("malformed", ())]
        # Per feature, a bit for each feature that some accepted form pairs it with.
        self._partners = {feature: int(bits, 16) for feature, bits in record.get("pairs", {}).items()}
        self._bit = {feature: 1 << index for index, feature in enumerate(self._partners)}

    @property
    def features(self) -> list[str]:
        return list(self._partners)

    def unknown(self, form: Form) -> str:
        """Describes the part of the form that no ptxas was seen to accept; empty if there is none."""
        features = sorted(feature for feature in form.features if not ptx.is_detail(feature))
        for feature in features:
            if feature not in self._bit:
                return f"{self.name} with {spell(feature)}"
        needed = sum(self._bit[feature] for feature in features)
        for feature in features:
            if lacking := needed & ~self._partners[feature]:
                unpaired = next(candidate for candidate in features if self._bit[candidate] & lacking)
                return f"{self.name} with both {spell(feature)} and {spell(unpaired)}"
        for conditions in self._malformed:
            if applies(conditions, form):
                return f"{self.name} with {' and '.join(map(spell, conditions))}"
        return ""

    def may_meet(self, conditions: tuple[str, ...], form: Form) -> bool:
        """Tells whether operands could be added to the form so that it meets the conditions."""
        required = {condition for condition in conditions if condition[0] != "!"}
        if not required:
            return False
        return not self.unknown(form._replace(features=form.features | required))

    def limits(self, form: Form, target: str) -> Iterator[Limit]:
        """Yields a limit for each rule that may apply to the form, or one that says what is unknown about it."""
        if unknown := self.unknown(form):
            yield Limit(releases.NONE, False, unknown=unknown)
            return
        for rule in self.rules:
            if (met := applies(rule.when, form)) is not False:
                yield Limit(rule.releases_on(target), met is True, rule)


def spell(condition: str) -> str:
    """Puts a rule's condition into words."""
    if condition.startswith("!"):
        return f"no {spell(condition[1:])}"
    if condition.startswith("."):
        modifier, _, rank = condition.partition("#")
        return f"{modifier} in place {rank}" if rank else modifier
    if condition.startswith("operands="):
        return f"{condition.partition('=')[2]} operands"
    position, kind, value = re.split(r"([:/=])", condition, maxsplit=1)
    if kind == "/" and value.isdigit():
        return f"{value}-bit operand {position}"
    return f"operand {position} = {value}" if kind == "=" else f"{value} as operand {position}"


def names() -> Mapping[str, Any]:
    """Returns the table, keyed by instruction, special register ("%clusterid") or directive (".maxclusterrank")."""
    result: Mapping[str, Any] = table("ptx")
    return result


@functools.cache
def lookup(name: str) -> Instruction | None:
    return Instruction(name, names()[name]) if name in names() else None


@functools.lru_cache(maxsize=1 << 14)
def limits(form: Form, target: str) -> tuple[Limit, ...]:
    """Returns a limit for each rule that may apply to the form, or one that says what is unknown about it."""
    if targets.is_below_range(target):
        return (Limit(releases.NONE, False, unknown=f"any instruction on {target}"),)
    instruction = lookup(form.name)
    if instruction is None:
        return (Limit(releases.NONE, False, unknown=form.name),)
    return tuple(instruction.limits(form, target))


def form_without_features(name: str) -> Form:
    """Returns the form of a special register or a directive, which has no features."""
    return Form(name, frozenset(), frozenset())


@functools.lru_cache(maxsize=1 << 12)
def targets_with(form: Form) -> tuple[str, ...]:
    """Returns the targets on which some release assembles the form. The table must know the form."""
    instruction = lookup(form.name)
    rules = instruction.rules if instruction else []
    return _targets_allowed_by(
        form.name, tuple(number for number, rule in enumerate(rules) if applies(rule.when, form))
    )


@functools.cache
def _targets_allowed_by(name: str, numbers: tuple[int, ...]) -> tuple[str, ...]:
    """Returns the targets that the numbered rules allow. It is cached, as thousands of forms share the same rules."""
    instruction = lookup(name)
    rules = [instruction.rules[number] for number in numbers] if instruction else []
    return tuple(
        target for target in targets.measured() if releases.intersection(rule.releases_on(target) for rule in rules)
    )
