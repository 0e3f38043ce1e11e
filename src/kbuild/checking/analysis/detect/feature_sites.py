"""The sites of what has no name in the tables: attributes, `asm` constraints, built-ins, operators."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterator

from kbuild.checking.analysis import syntax
from kbuild.checking.analysis.detect.sites import Claim, Site, View, When, fixed
from kbuild.checking.analysis.findings import Cause, Requirement
from kbuild.checking.analysis.reach.definitions import Kind
from kbuild.checking.analysis.reach.grounds import Answers
from kbuild.checking.analysis.reach.sections import Section
from kbuild.cuda import names, types, wording

_OPERATORS = "/operators"
_OPERATOR = re.compile(r"(?<=[\w\])])\s*([-+*/])(?![-+>*])")
_OPENS = re.compile(r"\s*\(")
_CONSTRAINT_LEAD = re.compile(r'"[=+&]*$')


def uses(text: str, target: str, may_hold: Callable[[str], bool]) -> Iterator[tuple[int, str]]:
    """Where the text seems to use a feature that some release lacks on this target, and which."""
    for name in names.features(target):
        word, _, count = name.partition("/")
        if name.endswith(_OPERATORS):
            spellings = filter(may_hold, types.spellings(word))
            yield from ((position, name) for spelled in spellings for position in syntax.occurrences(text, spelled))
        elif name[0] == '"':
            position = 0
            while (position := text.find(name[1:], position + 1)) >= 0:
                lead = _CONSTRAINT_LEAD.search(text, max(position - 3, 0), position)
                if lead and _OPENS.match(text, position + 2):
                    yield (lead.start(), name)
        elif may_hold(word):
            for position in syntax.occurrences(text, word):
                paren = _OPENS.match(text, position + len(word))
                if not count or (paren and int(count) == len(_arguments(text, paren.end() - 1))):
                    yield position, name


def _arguments(text: str, paren: int) -> tuple[str, ...]:
    return syntax.split_arguments(text[paren + 1 : syntax.closing(text, paren)])


def _claim(view: View, name: str, subject: str, position: int, length: int, doubt: str = "") -> Claim:
    support = names.features(view.run.target)[name]
    reason = wording.of_name(support, view.run.target)
    return Claim(position, length, Requirement(Cause.NAME, subject, reason, view.names.available - support, doubt))


def _of_attribute(view: View, name: str, position: int) -> Iterator[Site]:
    word, _, count = name.partition("/")
    claim = _claim(view, name, f"{word} with {count} arguments", position, len(word))
    arguments = _arguments(view.expansion.text, view.expansion.text.index("(", position))
    holder = view.outline.at(syntax.skip_space(view.text, position))
    # On a template, one whose arguments are not plain numbers may be judged only with an instantiation.
    if holder and holder.kind is Kind.FUNCTION and not all(map(str.isdigit, arguments)):
        yield fixed(holder.body, When.DEFINED, claim, name)
        claim = claim._replace(
            requirement=claim.requirement._replace(fails_on=view.names.available - view.names.presence(word).declared)
        )
    if claim.requirement.fails_on:
        yield fixed(position, When.PARSED, claim)


def _of_built_in_call(view: View, name: str, position: int) -> Iterator[Site]:
    word, _, count = name.partition("/")
    if not view.outline.named(word):
        arguments = _arguments(view.expansion.text, view.expansion.text.index("(", position))
        doubt = "a pack may hold more" if any("..." in argument for argument in arguments) else ""
        claim = _claim(view, name, f"{word} with {count} arguments", position, len(word), doubt)
        yield fixed(position, When.INSTANTIATED, claim, name)


def _operators_on(kind: str, section: Section, view: View) -> list[int]:
    text, outline, found = view.text, view.outline, []
    named = sorted(at for spelled in types.spellings(kind) for at in outline.occurrences_in(section, spelled))
    for function in filter(view.runs_on_device, filter(None, dict.fromkeys(map(outline.at, named)))):
        for operator in _OPERATOR.finditer(text, function.body, function.end):
            end = operator.start()
            left = view.scope_at(end).type_of(text[syntax.postfix_before(text, end) : end])
            if left and left.plain.name == kind and not left.is_pointer:
                found.append(operator.start(1))
    return found


class _Operators(dict[str, Answers[list[int]]]):
    """For each type, where a section has arithmetic on it."""


def _of_operators(view: View, name: str) -> Iterator[Site]:
    kind, outline, positions = name.removesuffix(_OPERATORS), view.outline, []
    for section in (one for one in outline.sections if not one.words.isdisjoint(types.spellings(kind))):
        answers = section.memo.part(_Operators).setdefault(kind, Answers())
        positions += view.once(answers, functools.partial(_operators_on, kind, section, view), section)
    overloads = filter(None, map(outline.at, outline.occurrences("operator") if positions else ()))
    has_own = any(kind.lstrip("_") in one.signature for one in overloads)
    # A scalar may be converted to float, so only for a pair is the lack certain to matter.
    doubt = "" if kind.endswith("2") and not has_own else "another operator may serve"
    for position in positions:
        yield fixed(position, When.INSTANTIATED, _claim(view, name, f"arithmetic on {kind}", position, 1, doubt), name)


def _other_uses(text: str, target: str) -> list[tuple[int, str]]:
    return sorted(one for one in uses(text, target, lambda _: True) if _OPERATORS not in one[1])


def find(view: View) -> Iterator[Site]:
    for name, support in names.features(view.run.target).items():
        if name.endswith(_OPERATORS) and view.releases - support:
            yield from _of_operators(view, name)
    searched = set()
    for part, start in view.expansion.placed_blocks():
        for offset, name in part.memo.once(_other_uses, part.text, view.run.target):
            position = start + offset
            if not view.releases - names.features(view.run.target)[name] or view.text[position] == " ":
                continue
            if name[0] == '"':
                claim = _claim(view, name, f"the asm constraint {name}", position, len(name))
                if view.text[position] == '"':
                    yield fixed(position, When.INSTANTIATED, claim, name)
            elif name in names.built_in_calls():
                yield from _of_built_in_call(view, name, position)
            elif view.text[position] == syntax.HIDDEN:
                if name[-1].isdigit() and "/" in name:
                    yield from _of_attribute(view, name, position)
            elif (
                (holder := view.outline.at(position)) and view.runs_on_device(holder) and (holder, name) not in searched
            ):
                searched.add((holder, name))
                if not view.outline.named(name):
                    claim = _claim(
                        view, name, f"{name} in device code", position, len(name), "it may only be named there"
                    )
                    yield fixed(max(position, holder.body), When.EMITTED, claim)
