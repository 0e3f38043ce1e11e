"""Finds the sites of the features that no header declares: attributes, `asm` constraints, built-ins and operators.

The tables name a feature as `WORD`, as `WORD/N` for a use with N arguments, as `TYPE/operators` for arithmetic on a
type, or as a constraint in its quotes.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterator

from kbuild.checking.analysis import syntax
from kbuild.checking.analysis.detect.sites import Claim, Site, UnitView, When, fixed_site
from kbuild.checking.analysis.findings import Cause, Requirement
from kbuild.checking.analysis.reach.definitions import Definition, DefinitionKind
from kbuild.checking.analysis.reach.grounds import AnswerCache
from kbuild.checking.analysis.reach.sections import Section
from kbuild.cuda import names, types, wording

_OPERATORS = "/operators"
_OPERATOR = re.compile(r"(?<=[\w\])])\s*([-+*/])(?![-+>*])")
_OPEN_PAREN = re.compile(r"\s*\(")
_CONSTRAINT_LEAD = re.compile(r'"[=+&]*$')


def uses(text: str, target: str, may_contain: Callable[[str], bool]) -> Iterator[tuple[int, str]]:
    """Yields the position and the feature wherever the text seems to use one that some release lacks on this target.

    `may_contain` is a quick test of whether the text could contain a word.
    """
    for feature in names.features(target):
        word, _, count = feature.partition("/")
        if feature.endswith(_OPERATORS):
            for spelling in filter(may_contain, types.spellings(word)):
                for position in syntax.occurrences(text, spelling):
                    yield position, feature
        elif feature[0] == '"':
            for position in _constraint_positions(text, feature):
                yield position, feature
        elif may_contain(word):
            for position in syntax.occurrences(text, word):
                if not count or _argument_count(text, position + len(word)) == int(count):
                    yield position, feature


def _constraint_positions(text: str, constraint: str) -> Iterator[int]:
    """Yields the opening quote of each use of a constraint, such as `"q"(` or `"=q"(`."""
    letter_and_quote = constraint[1:]
    position = 0
    while (position := text.find(letter_and_quote, position + 1)) >= 0:
        lead = _CONSTRAINT_LEAD.search(text, max(position - 3, 0), position)
        if lead and _OPEN_PAREN.match(text, position + 2):
            yield lead.start()


def _arguments(text: str, paren: int) -> tuple[str, ...]:
    return syntax.split_arguments(text[paren + 1 : syntax.closing(text, paren)])


def _argument_count(text: str, name_end: int) -> int | None:
    """Returns the number of arguments that follow a name, or None if the name is not called."""
    paren = _OPEN_PAREN.match(text, name_end)
    return len(_arguments(text, paren.end() - 1)) if paren else None


def _claim(view: UnitView, feature: str, subject: str, position: int, length: int, doubt: str = "") -> Claim:
    support = names.features(view.run.target)[feature]
    reason = wording.name_availability(support, view.run.target)
    return Claim(position, length, Requirement(Cause.NAME, subject, reason, view.names.available - support, doubt))


def _attribute_sites(view: UnitView, feature: str, position: int) -> Iterator[Site]:
    word, _, count = feature.partition("/")
    claim = _claim(view, feature, f"{word} with {count} arguments", position, len(word))
    arguments = _arguments(view.expansion.text, view.expansion.text.index("(", position))
    holder = view.outline.at(syntax.skip_space(view.text, position))
    # On a template, arguments that are not plain numbers may be checked only when it is instantiated. Until then,
    # only the releases that lack the attribute altogether fail.
    if holder and holder.kind is DefinitionKind.FUNCTION and not all(map(str.isdigit, arguments)):
        yield fixed_site(holder.body, When.DEFINED, claim, feature)
        undeclared_on = view.names.available - view.names.presence(word).declared
        claim = claim._replace(requirement=claim.requirement._replace(fails_on=undeclared_on))
    if claim.requirement.fails_on:
        yield fixed_site(position, When.PARSED, claim)


def _built_in_call_sites(view: UnitView, feature: str, position: int) -> Iterator[Site]:
    word, _, count = feature.partition("/")
    if not view.outline.named(word):
        arguments = _arguments(view.expansion.text, view.expansion.text.index("(", position))
        doubt = "a pack may hold more" if any("..." in argument for argument in arguments) else ""
        claim = _claim(view, feature, f"{word} with {count} arguments", position, len(word), doubt)
        yield fixed_site(position, When.INSTANTIATED, claim, feature)


def _operator_positions(type_name: str, section: Section, view: UnitView) -> list[int]:
    """Returns the arithmetic operators whose left operand has this type, in the device functions that name the type."""
    text = view.text
    mentions = sorted(
        position
        for spelling in types.spellings(type_name)
        for position in view.outline.occurrences_in(section, spelling)
    )
    positions = []
    for function in dict.fromkeys(map(view.outline.at, mentions)):
        if not function or not view.runs_on_device(function):
            continue
        for operator in _OPERATOR.finditer(text, function.body, function.end):
            end = operator.start()
            left_type = view.scope_at(end).type_of(text[syntax.postfix_before(text, end) : end])
            if left_type and left_type.plain.name == type_name and not left_type.is_pointer:
                positions.append(operator.start(1))
    return positions


class _OperatorCache(dict[str, AnswerCache[list[int]]]):
    """Maps each type to the positions where one section does arithmetic on it."""


def _operator_sites(view: UnitView, feature: str) -> Iterator[Site]:
    type_name = feature.removesuffix(_OPERATORS)
    outline = view.outline
    positions: list[int] = []
    for section in outline.sections:
        if section.words.isdisjoint(types.spellings(type_name)):
            continue
        answers = section.memo.part(_OperatorCache).setdefault(type_name, AnswerCache())
        search = functools.partial(_operator_positions, type_name, section, view)
        positions += view.cached_answer(answers, search, section)
    if not positions:
        return
    overloads = filter(None, map(outline.at, outline.occurrences("operator")))
    is_overloaded = any(type_name.lstrip("_") in overload.signature for overload in overloads)
    # A scalar may be converted to float, so a missing operator is certain to matter only for a pair such as `half2`.
    doubt = "" if type_name.endswith("2") and not is_overloaded else "another operator may serve"
    for position in positions:
        claim = _claim(view, feature, f"arithmetic on {type_name}", position, 1, doubt)
        yield fixed_site(position, When.INSTANTIATED, claim, feature)


def _uses_except_operators(text: str, target: str) -> list[tuple[int, str]]:
    all_uses = uses(text, target, lambda _: True)
    return sorted((position, feature) for position, feature in all_uses if _OPERATORS not in feature)


def _device_word_sites(
    view: UnitView, feature: str, position: int, searched: set[tuple[Definition, str]]
) -> Iterator[Site]:
    """Yields a site for the first use of a word in each device function. `searched` records the earlier uses."""
    holder = view.outline.at(position)
    if not holder or not view.runs_on_device(holder) or (holder, feature) in searched:
        return
    searched.add((holder, feature))
    if not view.outline.named(feature):
        claim = _claim(view, feature, f"{feature} in device code", position, len(feature), "it may only be named there")
        yield fixed_site(max(position, holder.body), When.EMITTED, claim)


def find(view: UnitView) -> Iterator[Site]:
    """Yields a site for each use of a feature that one of the view's releases lacks."""
    supports = names.features(view.run.target)
    for feature, support in supports.items():
        if feature.endswith(_OPERATORS) and view.releases - support:
            yield from _operator_sites(view, feature)
    searched: set[tuple[Definition, str]] = set()
    for block, start in view.expansion.blocks_with_offsets():
        for offset, feature in block.memo.once(_uses_except_operators, block.text, view.run.target):
            position = start + offset
            # In the masked text, the inside of a literal is spaces, and an attribute is `HIDDEN`.
            character = view.text[position]
            if character == " " or not view.releases - supports[feature]:
                continue
            if feature[0] == '"':
                if character == '"':
                    claim = _claim(view, feature, f"the asm constraint {feature}", position, len(feature))
                    yield fixed_site(position, When.INSTANTIATED, claim, feature)
            elif feature in names.built_in_calls():
                yield from _built_in_call_sites(view, feature, position)
            elif character == syntax.HIDDEN:
                if feature[-1].isdigit() and "/" in feature:
                    yield from _attribute_sites(view, feature, position)
            else:
                yield from _device_word_sites(view, feature, position, searched)
