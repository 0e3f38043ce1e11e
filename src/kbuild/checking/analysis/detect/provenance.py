"""Where a type could not be worked out, says whether it could at least be one of a few."""

from __future__ import annotations

import re

from kbuild.checking.analysis.reach.definitions import Kind
from kbuild.checking.analysis.reach.scope import Scope
from kbuild.checking.analysis.reach.typeset import Type
from kbuild.project.sources.text import words

_MOST_WORDS = 400


def _spellings(word: str, scope: Scope) -> list[str] | None:
    """The text that the type of this name follows from; None if it could be any type."""
    if local := scope.local(word):
        if "auto" in local.type or not local.type:
            return None if local.initialiser is None else [local.initialiser]
        return [local.initialiser or ""] if local.type == "using" else [local.type]
    if parameter := scope.parameter(word):
        return None if "auto" in parameter.type else [parameter.type]
    if scope.is_template_parameter(word):
        bound = scope.bindings.get(word)
        if isinstance(bound, Type):
            return None if bound.arguments else [bound.name]
        declared = scope.program.template_parameters(scope.definition)[word]
        return None if declared.type.startswith(("typename", "class", "template")) else []
    found = []
    for one in scope.program.outline.named(word):
        if one.kind is Kind.ALIAS or "auto" in one.specifiers:
            found.append(one.signature if one.kind is not Kind.FUNCTION else scope.program.text[one.start : one.end])
        else:
            found.append(one.head)
    return found


def may_involve(expression: str, types: re.Pattern[str], scope: Scope) -> bool:
    """Do the declarations behind this expression mention one of the types?"""
    seen = words(re.sub(r"\[[^\[\]]*\]", "", expression))
    pending = sorted(seen)
    for word in pending:
        if types.search(word):
            return True
        spellings = _spellings(word, scope) if len(seen) < _MOST_WORDS else None
        if spellings is None:
            return scope.program.holds(types)
        fresh = words(" ".join(spellings)) - seen
        seen |= fresh
        pending += sorted(fresh)
    return False
