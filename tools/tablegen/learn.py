"""Finds short rules that reproduce a set of measurements exactly.

A measurement is a form's features and a mask with one bit per (target, release) that accepted it. A rule's
mask is the union over every measured form that meets its conditions, so no rule contradicts a measurement.
"""

from __future__ import annotations

import functools
import operator
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from kbuild.cuda import ptx

Features = frozenset[str]
Conditions = tuple[str, ...]

_BEAM = 12
_LONGEST_MALFORMED = 3
_FEWEST_MALFORMED = 12


def _bits(indexes: Iterable[int], size: int) -> int:
    packed = bytearray(size // 8 + 1)
    for index in indexes:
        packed[index >> 3] |= 1 << (index & 7)
    return int.from_bytes(packed, "little")


class _Index:
    """For each condition, the set of forms that meet it, as the bits of an int."""

    def __init__(self, forms: Sequence[Features]) -> None:
        self.everyone = (1 << len(forms)) - 1
        holders = defaultdict(list)
        for index, features in enumerate(forms):
            for feature in features:
                holders[feature].append(index)
        self.meeting = {feature: _bits(held, len(forms)) for feature, held in sorted(holders.items())}
        self._deniable = [feature for feature in self.meeting if not ptx.is_detail(feature)]
        self.meeting.update({f"!{feature}": self.everyone & ~self.meeting[feature] for feature in self._deniable})

    def cover(self, conditions: Iterable[str]) -> int:
        return functools.reduce(operator.and_, map(self.meeting.__getitem__, conditions), self.everyone)

    def separate(self, features: Features, avoid: int, longest: int, details: bool) -> Conditions | None:
        """The plainest conditions that `features` meets and none of the forms in `avoid` does."""
        usable = [feature for feature in sorted(features) if details or not ptx.is_detail(feature)]
        usable += [f"!{feature}" for feature in self._deniable if feature not in features]
        usable = [condition for condition in usable if avoid & ~self.meeting[condition]]
        beam: list[tuple[Conditions, int]] = [((), self.everyone)]
        for _ in range(longest):
            grown = {
                tuple(sorted((*conditions, extra))): cover & self.meeting[extra]
                for conditions, cover in beam
                for extra in usable
                if cover & avoid & ~self.meeting[extra]
            }
            if done := [conditions for conditions, cover in grown.items() if not cover & avoid]:
                return min(done, key=lambda found: (sum(map(_oddness, found)), -grown[found].bit_count(), found))
            ranked = sorted(grown.items(), key=lambda item: ((item[1] & avoid).bit_count(), item[0]))
            beam = ranked[: _BEAM if len(beam[0][0]) else len(ranked)] if ranked else []
            if not beam:
                break
        return None


def _oddness(condition: str) -> int:
    """Where several conditions tell forms apart, a modifier that is present is the likeliest cause."""
    return 0 if condition.startswith(".") else 2 if condition.startswith("!") else 1


def rules(measured: Mapping[Features, int]) -> list[tuple[Conditions, int]]:
    forms = sorted(measured, key=lambda features: (-measured[features].bit_count(), len(features), sorted(features)))
    index = _Index(forms)
    members = defaultdict(list)
    for position, features in enumerate(forms):
        members[measured[features]].append(position)
    classes = {mask: _bits(positions, len(forms)) for mask, positions in members.items()}

    def allowed(cover: int) -> int:
        return functools.reduce(operator.or_, (mask for mask, holders in classes.items() if holders & cover), 0)

    found: list[tuple[Conditions, int, int]] = [((), allowed(index.everyone), index.everyone)]
    for position, features in enumerate(forms):
        excess = functools.reduce(operator.and_, (mask for _, mask, cover in found if cover >> position & 1))
        excess &= ~measured[features]
        while excess:
            cell = 1 << excess.bit_length() - 1
            accepted_there = sum(holders for mask, holders in classes.items() if mask & cell)
            # Details are often unknown in real code, so use them only where nothing short will do.
            conditions = index.separate(features, accepted_there, 4, False)
            conditions = conditions or index.separate(features, accepted_there, 40, True)
            if conditions is None:
                # An accepted form has all of this one's features, and more details.
                excess &= ~cell
                continue
            cover = index.cover(conditions)
            found.append((conditions, allowed(cover), cover))
            excess &= found[-1][1]
    return _without_redundant(found, classes)


def _without_redundant(
    found: list[tuple[Conditions, int, int]], classes: dict[int, int]
) -> list[tuple[Conditions, int]]:
    kept = list(found)
    cells = [1 << bit for bit in range(found[0][1].bit_length())]
    # Cells that every class treats alike need checking once.
    cells = list({tuple(bool(mask & cell) for mask in classes): cell for cell in cells}.values())
    for rule in sorted(found[1:], key=lambda rule: (-len(rule[0]), rule[2].bit_count())):
        others = [other for other in kept if other is not rule and other[2] & rule[2]]
        if all(
            not rule[2] & ~functools.reduce(operator.or_, (cover for _, mask, cover in others if not mask & cell), 0)
            for cell in cells
            if not rule[1] & cell
        ):
            kept.remove(rule)
    return [(conditions, mask) for conditions, mask, _ in kept]


def structure(features: Features) -> Features:
    return frozenset(feature for feature in features if not ptx.is_detail(feature))


def pairs(accepted: Iterable[Features]) -> dict[str, int]:
    """Gives each feature a bit for each feature (in this order) that an accepted form pairs it with."""
    shapes = set(map(structure, accepted))
    bit = {feature: 1 << index for index, feature in enumerate(sorted(frozenset().union(*shapes)))}
    partners = dict.fromkeys(bit, 0)
    for shape in shapes:
        together = sum(bit[feature] for feature in shape)
        for feature in shape:
            partners[feature] |= together
    return partners


def malformed(accepted: Iterable[Features], rejected: Iterable[Features]) -> list[Conditions]:
    """Conditions that no accepted form meets and many rejected ones do, beyond what `pairs` rules out."""
    good = set(map(structure, accepted))
    partners = pairs(good)
    bit = {feature: 1 << index for index, feature in enumerate(partners)}

    def plausible(shape: Features) -> bool:
        together = sum(bit.get(feature, 1 << len(bit)) for feature in shape)
        return all(not together & ~partners.get(feature, 0) for feature in shape)

    bad = sorted(filter(plausible, set(map(structure, rejected)) - good), key=lambda shape: (len(shape), sorted(shape)))
    index = _Index([*good, *bad])
    found, explained, failures = [], 0, 0
    for position, shape in enumerate(bad, len(good)):
        if not explained >> position & 1 and failures < 100:
            conditions = index.separate(shape, (1 << len(good)) - 1, _LONGEST_MALFORMED, False)
            cover = index.cover(conditions) if conditions else 0
            if conditions and (cover & ~explained).bit_count() >= _FEWEST_MALFORMED:
                found.append(conditions)
                explained |= cover
            else:
                failures += 1
    return sorted(found)
