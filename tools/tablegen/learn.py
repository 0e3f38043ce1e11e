"""Finds short rules that reproduce a set of measurements exactly.

A measurement is a form's features and a mask with one bit per (target, release) that accepted it. A rule's
mask is the union over every measured form that meets its conditions, so no rule contradicts a measurement.
"""

from __future__ import annotations

import functools
import operator
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from kbuild.cuda import ptx

Features = frozenset[str]
Conditions = tuple[str, ...]

_BEAM = 12
_LONGEST_MALFORMED = 3
_FEWEST_MALFORMED = 12


class _Rule(NamedTuple):
    """Says that the forms which meet the conditions are accepted only in the cells of the mask."""

    conditions: Conditions
    mask: int
    cover: int  # the measured forms that meet the conditions, as the bits of an int


def _bits(indexes: Iterable[int], size: int) -> int:
    """Returns an int with these bits set. Going through bytes avoids copying a large int for each bit."""
    packed = bytearray(size // 8 + 1)
    for index in indexes:
        packed[index >> 3] |= 1 << (index & 7)
    return int.from_bytes(packed, "little")


class _Index:
    """Holds, for each condition, the set of forms that meet it, as the bits of an int."""

    def __init__(self, forms: Sequence[Features]) -> None:
        self.all_forms = (1 << len(forms)) - 1
        holders = defaultdict(list)
        for index, features in enumerate(forms):
            for feature in features:
                holders[feature].append(index)
        self.meeting = {feature: _bits(indexes, len(forms)) for feature, indexes in sorted(holders.items())}
        self._negatable = [feature for feature in self.meeting if not ptx.is_detail(feature)]
        self.meeting.update({f"!{feature}": self.all_forms & ~self.meeting[feature] for feature in self._negatable})

    def cover(self, conditions: Iterable[str]) -> int:
        """Returns the forms that meet all the conditions."""
        return functools.reduce(operator.and_, map(self.meeting.__getitem__, conditions), self.all_forms)

    def separate(self, features: Features, avoid: int, longest: int, details: bool) -> Conditions | None:
        """Returns the plainest conditions that `features` meets and none of the forms in `avoid` does.

        It is a beam search for at most `longest` conditions, and returns None if that finds nothing. `details` allows
        conditions on the operands' widths and values.
        """
        usable = [feature for feature in sorted(features) if details or not ptx.is_detail(feature)]
        usable += [f"!{feature}" for feature in self._negatable if feature not in features]
        usable = [condition for condition in usable if avoid & ~self.meeting[condition]]
        beam: list[tuple[Conditions, int]] = [((), self.all_forms)]
        for length in range(1, longest + 1):
            covers = {}
            for conditions, cover in beam:
                still_to_avoid = cover & avoid
                for extra in usable:
                    if still_to_avoid & ~self.meeting[extra]:
                        covers[tuple(sorted((*conditions, extra)))] = cover & self.meeting[extra]
            solutions = [
                (sum(map(_oddness, conditions)), -cover.bit_count(), conditions)
                for conditions, cover in covers.items()
                if not cover & avoid
            ]
            if solutions:
                _, _, plainest = min(solutions)
                return plainest
            beam = sorted(covers.items(), key=lambda item: ((item[1] & avoid).bit_count(), item[0]))
            # Every single condition is kept, so that every pair is tried.
            if length > 1:
                beam = beam[:_BEAM]
            if not beam:
                break
        return None


def _oddness(condition: str) -> int:
    """Ranks a condition by how unlikely a cause it is. A modifier that is present is the likeliest."""
    if condition.startswith("."):
        return 0
    return 2 if condition.startswith("!") else 1


def rules(measured: Mapping[Features, int]) -> list[tuple[Conditions, int]]:
    """Returns (conditions, mask) rules. A form's mask is the intersection of those of the rules that it meets."""
    forms = sorted(measured, key=lambda features: (-measured[features].bit_count(), len(features), sorted(features)))
    index = _Index(forms)
    positions_by_mask = defaultdict(list)
    for position, features in enumerate(forms):
        positions_by_mask[measured[features]].append(position)
    forms_by_mask = {mask: _bits(positions, len(forms)) for mask, positions in positions_by_mask.items()}

    def make_rule(conditions: Conditions) -> _Rule:
        cover = index.cover(conditions)
        masks = (mask for mask, holders in forms_by_mask.items() if holders & cover)
        return _Rule(conditions, functools.reduce(operator.or_, masks, 0), cover)

    learned = [make_rule(())]
    for position, features in enumerate(forms):
        predicted = functools.reduce(operator.and_, (mask for _, mask, cover in learned if cover >> position & 1))
        wrongly_allowed = predicted & ~measured[features]
        while wrongly_allowed:
            cell = 1 << (wrongly_allowed.bit_length() - 1)
            accepted_there = sum(holders for mask, holders in forms_by_mask.items() if mask & cell)
            # Details are often unknown in real code, so use them only where nothing short will do.
            conditions = index.separate(features, accepted_there, longest=4, details=False)
            conditions = conditions or index.separate(features, accepted_there, longest=40, details=True)
            if conditions is None:
                # An accepted form has all of this one's features, and more details.
                wrongly_allowed &= ~cell
                continue
            rule = make_rule(conditions)
            learned.append(rule)
            wrongly_allowed &= rule.mask
    return [(rule.conditions, rule.mask) for rule in _without_redundant(learned, forms_by_mask)]


def _forms_ruled_out(rules: Iterable[_Rule], cell: int) -> int:
    """Returns the forms that some of the rules exclude from the cell."""
    return functools.reduce(operator.or_, (cover for _, mask, cover in rules if not mask & cell), 0)


def _without_redundant(learned: list[_Rule], forms_by_mask: dict[int, int]) -> list[_Rule]:
    """Drops each rule that excludes nothing beyond what the rest do. The first rule has no conditions, and stays."""
    kept = list(learned)
    cells = [1 << bit for bit in range(learned[0].mask.bit_length())]
    # Cells that every mask treats alike need checking once.
    cell_by_verdicts = {tuple(bool(mask & cell) for mask in forms_by_mask): cell for cell in cells}
    for rule in sorted(learned[1:], key=lambda rule: (-len(rule.conditions), rule.cover.bit_count())):
        overlapping = [kept_rule for kept_rule in kept if kept_rule is not rule and kept_rule.cover & rule.cover]
        excluded_cells = (cell for cell in cell_by_verdicts.values() if not rule.mask & cell)
        is_needed = any(rule.cover & ~_forms_ruled_out(overlapping, cell) for cell in excluded_cells)
        if not is_needed:
            kept.remove(rule)
    return kept


def structure(features: Features) -> Features:
    """Returns the features without the details."""
    return frozenset(feature for feature in features if not ptx.is_detail(feature))


def pairs(accepted: Iterable[Features]) -> dict[str, int]:
    """Maps each feature to a mask of the features that some accepted form pairs it with. Bit i is the i-th key."""
    shapes = set(map(structure, accepted))
    bit = {feature: 1 << index for index, feature in enumerate(sorted(frozenset().union(*shapes)))}
    partners = dict.fromkeys(bit, 0)
    for shape in shapes:
        together = sum(bit[feature] for feature in shape)
        for feature in shape:
            partners[feature] |= together
    return partners


def malformed(accepted: Iterable[Features], rejected: Iterable[Features]) -> list[Conditions]:
    """Returns conditions that no accepted form meets and many rejected ones do, beyond what `pairs` rules out."""
    good_shapes = set(map(structure, accepted))
    partners = pairs(good_shapes)
    bit = {feature: 1 << index for index, feature in enumerate(partners)}
    unknown_bit = 1 << len(bit)

    def has_only_known_pairs(shape: Features) -> bool:
        together = sum(bit.get(feature, unknown_bit) for feature in shape)
        return all(not together & ~partners.get(feature, 0) for feature in shape)

    never_accepted = set(map(structure, rejected)) - good_shapes
    bad_shapes = sorted(filter(has_only_known_pairs, never_accepted), key=lambda shape: (len(shape), sorted(shape)))
    index = _Index([*good_shapes, *bad_shapes])
    good_forms = (1 << len(good_shapes)) - 1
    explanations = []
    explained = failures = 0
    for position, shape in enumerate(bad_shapes, len(good_shapes)):
        if failures >= 100:
            break
        if explained >> position & 1:
            continue
        conditions = index.separate(shape, good_forms, _LONGEST_MALFORMED, details=False)
        cover = index.cover(conditions) if conditions else 0
        if conditions and (cover & ~explained).bit_count() >= _FEWEST_MALFORMED:
            explanations.append(conditions)
            explained |= cover
        else:
            failures += 1
    return sorted(explanations)
