"""Tells whether an expression of unknown type could have one of a few types, from the declarations behind it."""

from __future__ import annotations

import re

from kbuild.checking.analysis.reach.definitions import DefinitionKind
from kbuild.checking.analysis.reach.scope import Scope
from kbuild.checking.analysis.reach.typeset import Type
from kbuild.project.sources.text import words

_MOST_WORDS = 400


def _type_sources(word: str, scope: Scope) -> list[str] | None:
    """Returns the pieces of text that determine the type of a name, or None if it could have any type."""
    if local := scope.local(word):
        if "auto" in local.type or not local.type:
            return None if local.initialiser is None else [local.initialiser]
        return [local.initialiser or ""] if local.type == "using" else [local.type]
    if parameter := scope.parameter(word):
        return None if "auto" in parameter.type else [parameter.type]
    if scope.is_template_parameter(word):
        argument = scope.bindings.get(word)
        if isinstance(argument, Type):
            return None if argument.arguments else [argument.name]
        declared = scope.program.template_parameters(scope.definition)[word]
        return None if declared.type.startswith(("typename", "class", "template")) else []
    sources = []
    for definition in scope.program.outline.named(word):
        if definition.kind is not DefinitionKind.ALIAS and "auto" not in definition.specifiers:
            sources.append(definition.head)
        elif definition.kind is DefinitionKind.FUNCTION:
            sources.append(scope.program.text[definition.start : definition.end])
        else:
            sources.append(definition.signature)
    return sources


def may_involve(expression: str, types: re.Pattern[str], scope: Scope) -> bool:
    """Tells whether the declarations behind this expression mention one of the types."""
    seen = words(re.sub(r"\[[^\[\]]*\]", "", expression))
    pending = sorted(seen)
    for word in pending:
        if types.search(word):
            return True
        sources = _type_sources(word, scope) if len(seen) < _MOST_WORDS else None
        if sources is None:
            return scope.program.has_match(types)
        new_words = words(" ".join(sources)) - seen
        seen |= new_words
        pending += sorted(new_words)
    return False
