"""The sites that toolkit names make: types, functions, members and wrappers that some release lacks."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterable, Iterator

from kbuild.analysis import calls, syntax
from kbuild.analysis.calls import Use
from kbuild.analysis.findings import Requirement
from kbuild.analysis.semantics import Scope
from kbuild.analysis.sites import Claim, Site, Unit, When
from kbuild.analysis.source import words
from kbuild.analysis.structure import Definition
from kbuild.cuda import names, releases, targets, types, wording
from kbuild.cuda.releases import ReleaseSet

_USING_NAMESPACE = re.compile(r"using\s+namespace\s+(?:::)?([\w:]+)\s*;")
_NAMESPACE_ALIAS = re.compile(r"namespace\s+(\w+)\s*=\s*(?:::)?([\w:]+)\s*;")
_DEFINING = ("function", "record", "variable", "alias")


class _Names:
    def __init__(self, unit: Unit) -> None:
        self._unit = unit
        self._text = unit.structure.text
        self._target = unit.run.target
        self._available = targets.available(self._target)
        self._declared = names.declared(self._target)
        self._aliases: dict[str, str] = dict(_NAMESPACE_ALIAS.findall(self._text))
        self._opened = [self._unaliased(name) for name in _USING_NAMESPACE.findall(self._text)]
        unseen = next((event.text for event in unit.run.missing_headers if event.text[0] == '"'), "")
        self._unseen = f"{unseen} was not found, and may define it" if unseen else ""

    def _unaliased(self, qualifier: str) -> str:
        first, joint, rest = "".join(qualifier.split()).removeprefix("::").partition("::")
        return self._aliases.get(first, first) + joint + rest

    def _claim(self, position: int, word: str, subject: str, support: ReleaseSet, doubt: str = "") -> list[Claim]:
        if support & self._available:
            reason = wording.availability(support, self._available)
        else:
            reason = f"does not exist on {self._target}"
        requirement = Requirement("name", subject, reason, self._available & ~support, doubt)
        return [Claim(position, len(word), requirement)] if requirement.fails_on else []

    def _entry_for(self, use: Use, scope: Scope, entries: set[str]) -> str | None:
        """The table's entry that this use means, if it means one and not something of the unit's own."""
        structure, word = self._unit.structure, use.name
        if use.joint in (".", "->"):
            root = syntax.NAME.match(use.holder)
            declared = root and (scope.local(root[0]) or scope.parameter(root[0]))
            variables = scope.nearest(root[0], "variable") if root and not declared else []
            spelled = declared.type if declared else variables[0].head if len(variables) == 1 else ""
            record = types.without_qualifiers(spelled).rstrip("*").removeprefix("::")
            if record in structure.named or not record.lower().startswith("cu") or "::" in record:
                return None
            if re.search(r"\.|->", syntax.flattened(use.holder)):
                return f".{word}" if f".{word}" in entries else None
            spellings = [f"{name}.{word}" for name in (record, f"{record.removesuffix('_t')}_st")]
            return next((spelling for spelling in spellings if spelling in entries), None)
        qualifier = self._unaliased(use.holder) if use.joint else ""
        own = structure.of_kind(word, *_DEFINING)
        if qualifier:
            if any(qualifier.rpartition("::")[2] in definition.scope for definition in own):
                return None
            spellings = [f"{prefix}{qualifier}::{word}" for prefix in ("", *(f"{name}::" for name in self._opened))]
            return next((spelling for spelling in spellings if spelling in entries), None)
        is_overload = use.arguments is not None and own and all(definition.kind == "function" for definition in own)
        if scope.local(word) or scope.parameter(word) or scope.is_template_parameter(word):
            return None
        if (own or structure.named.get(word)) and not (is_overload and not calls.callees(use, scope)):
            return None
        # A plain word that is neither called nor a template is more likely the name of some variable.
        meant = use.arguments is not None or use.template_arguments is not None or self._text.startswith("{", use.end)
        if word in entries:
            return word if meant or not (word.isalnum() and word.islower()) else None
        if use.joint or names.is_device_function(word) or "std" in self._opened:
            return None
        return next((f"{name}::{word}" for name in self._opened if meant and f"{name}::{word}" in entries), None)

    def _overload_claims(self, use: Use, position: int, scope: Scope) -> list[Claim]:
        given = [scope.type_of(argument) for argument in use.arguments or ()]
        viable = {
            kinds: where
            for kinds, where in names.overloads(use.name, self._target).items()
            if len(kinds) >= len(given)
            and all(calls.conversion(a, None if "?" in b else b) != 0 for a, b in zip(given, kinds, strict=False))
        }
        if not viable:
            return []
        support = functools.reduce(int.__or__, viable.values())
        subject = f"{use.name}({', '.join(kind or '...' for kind in given)})"
        claims = self._claim(position, use.name, subject, support | ~self._declared.get(use.name, -1), self._unseen)
        around = self._text[scope.definition.start : scope.definition.end]
        for kinds, where in viable.items() if given and given[0] is None else ():
            bound = (kind for kind in scope.bindings.values() if isinstance(kind, str))
            stem = kinds[0].rstrip("*")
            if not types.is_arithmetic(stem) and (stem in bound or stem in words(around)):
                doubt = "the type of its first argument could not be worked out"
                claims += self._claim(position, use.name, f"{use.name}({', '.join(kinds)})", where | ~support, doubt)
        return claims

    def _redefinition(self, definition: Definition) -> Iterator[Site]:
        """A stand-in for something that newer toolkits define themselves."""
        name, scope = definition.name, self._unit.scope_at(definition.start)
        if any(part != "extern" for part in definition.scope) or definition.template is not None:
            return
        if definition.kind == "function" and "__device__" in definition.specifiers:
            kinds = tuple(scope.type(parameter.type) or "" for parameter in definition.parameters)
            clash = names.overloads(name, self._target).get(kinds, 0)
            visible = names.is_device_function(name) and (name[:4] != "__nv" or names.is_implicit(name))
        else:
            clash, visible = self._declared.get(name, 0), definition.kind == "record" and names.is_implicit(name)
        if clash and visible:
            position = next(syntax.occurrences(self._text, name, definition.start), definition.start)
            reason = f"is defined here, and by the toolkit too in CUDA {releases.describe(clash)}"
            claim = Claim(position, len(name), Requirement("name", name, reason, clash))
            yield Site(position, When.PARSED, _constant([claim]))

    def sites(self, word: str, entries: set[str]) -> Iterator[Site]:
        for definition in self._unit.structure.of_kind(word, "function", "record") if word in entries else ():
            yield from self._redefinition(definition)
        for position in syntax.occurrences(self._text, word):
            use, scope = calls.use_at(self._text, position, word), self._unit.scope_at(position + 1)
            entry = self._entry_for(use, scope, entries)
            if entry is None:
                continue
            declared = self._declared.get(entry, self._available)
            # In a template, an unqualified call is looked up only when it is instantiated.
            when = When.INSTANTIATED if use.arguments is not None and not use.joint else When.PARSED
            doubt = self._unseen if entry == word else ""
            if claims := self._claim(position, word, entry.lstrip("."), declared, doubt):
                yield Site(position, when, _constant(claims), entry)
            if use.arguments is not None and names.overloads(entry, self._target):
                yield Site(position, When.INSTANTIATED, functools.partial(self._overload_claims, use, position))
            emitted = names.emitted(entry, self._target).get(len(use.arguments)) if use.arguments is not None else None
            if emitted is not None and (claims := self._claim(position, word, entry, emitted | ~declared)):
                yield Site(position, When.EMITTED, _constant(claims), (entry, emitted))


def _constant(claims: list[Claim]) -> Callable[[Scope], list[Claim]]:
    return lambda _: claims


def find(unit: Unit, suspect_words: Iterable[str]) -> Iterator[Site]:
    suspects = names.suspects(unit.run.target)
    finder = _Names(unit)
    for word in sorted(suspect_words):
        yield from finder.sites(word, {entry for entry, _ in suspects[word]})
