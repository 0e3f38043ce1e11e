"""What names mean at one place in one instantiation: declarations, types and template arguments."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple, TypeVar

from kbuild.checking.analysis import syntax
from kbuild.checking.analysis.reach import namespaces, typeset, values
from kbuild.checking.analysis.reach.definitions import Definition, Kind, Parameter
from kbuild.checking.analysis.reach.program import Program, same_parameters
from kbuild.checking.analysis.reach.typeset import Argument, Bindings, Type
from kbuild.checking.analysis.reach.values import Constant, Value
from kbuild.checking.analysis.reach.variables import Local
from kbuild.cuda import types
from kbuild.project.sources.text import words

T = TypeVar("T")
MAX_DEPTH = 40
_TYPES = (Kind.RECORD, Kind.FORWARD, Kind.ENUM, Kind.ALIAS)
_SPECIFIERS = re.compile(
    r"\b(?:static|inline|extern|typename|struct|class|enum|union|register|mutable|friend|virtual|explicit|typedef|public"
    r"|private|protected|thread_local|__(?:restrict|restrict__|shared__|device__|host__|constant__|managed__|global__"
    r"|forceinline__|noinline__|inline__|grid_constant__))\b"
)
_QUALIFIER = re.compile(r"\b(?:const(?:expr)?|volatile)\b")
_DECLARATOR = re.compile(r"[*&\[]")
_MODIFIER = re.compile(r"\*|\bconst\b|\bvolatile\b")
_TEMPLATE_ID = re.compile(r"([\w$]+)\s*(?:<(.*)>)?", re.S)


class Found(NamedTuple):
    definitions: list[Definition]
    bindings: Bindings  # of the class that they are members of
    is_sure: bool = True  # if not, the name may mean any of these, or something else


class Instance(NamedTuple):
    """A class or the specialisation that a type selects."""

    record: Definition
    bindings: Bindings


class _Values(dict[Hashable, Value]):
    """Of the expressions outside functions."""


class _Types(dict[Hashable, "Type | None"]):
    """Of the spellings outside functions."""


class _Specialisations(dict[Hashable, "Instance | None"]):
    """The one that each instance of a class template selects."""


class Scope(NamedTuple):
    program: Program
    definition: Definition
    bindings: Bindings
    position: int
    depth: int = 0

    def at(self, position: int) -> Scope:
        return Scope(self.program, self.definition, self.bindings, position, self.depth + 1)

    def inside(self, definition: Definition, bindings: Bindings) -> Scope:
        return Scope(self.program, definition, bindings, max(definition.body, definition.start), self.depth + 1)

    def is_spent(self) -> bool:
        self.program.steps_left -= 1
        return self.depth > MAX_DEPTH or self.program.steps_left < 0

    def once(self, table: type[dict[Hashable, T]], question: Hashable, answer: Callable[[], T]) -> T:
        """Outside a function, an answer depends only on the definition and its bindings."""
        if self.definition.kind is Kind.FUNCTION:
            return answer()
        key, known = (question, self.definition, *self.bindings.items()), self.program.memo.part(table)
        if key not in known:
            known[key] = answer()
        return known[key]

    def value(self, expression: str) -> Value:
        if self.is_spent():
            return None
        return self.once(_Values, expression, lambda: self.program.evaluator.value(self, expression))

    def type_of(self, expression: str) -> Type | None:
        return None if self.is_spent() else self.program.evaluator.type_of(self, expression)

    def local(self, name: str) -> Local | None:
        return self.program.variables.local(self.definition, name, self.position)

    def parameter(self, name: str) -> Parameter | None:
        return self.definition.parameters_by_name.get(name)

    def is_template_parameter(self, name: str) -> bool:
        return name in self.program.template_parameters(self.definition)

    def is_local_name(self, name: str) -> bool:
        return bool(self.local(name) or self.parameter(name) or self.is_template_parameter(name))

    def members(self, instance: Instance, name: str, *, unqualified: bool = False) -> Found:
        """The members of this name in the class or, if it has none, in its bases."""
        record, bindings = instance
        outline = self.program.outline
        found = [one for one in outline.members(record) if one.name == name]
        # A member may be defined outside its class, or be specialised there.
        if any(one.kind is Kind.PROTOTYPE or (one.kind is Kind.FUNCTION and one.is_generic) for one in found):
            outside = [one for one in outline.qualified(record.name) if one.name == name]
            outside = [one for one in outside if self.program.owner(one) in (record, None)]
            is_sure = all(self.program.owner(one) and one.template != "" for one in outside)
            found += outside
        else:
            is_sure = True
        if any(one.kind is Kind.USING for one in found) or self.is_spent():
            return self.anything(name)
        if found:
            return Found(found, bindings, is_sure)
        inner = self.inside(record, bindings)
        inherited = []
        for base in syntax.split_arguments(record.signature):
            if unqualified and any(map(inner.is_template_parameter, words(base))):
                continue
            kind = inner.type(base, in_base_list=True)
            if parent := inner.instance(kind):
                inherited.append(inner.members(parent, name))
            elif kind is None or kind.definition:
                return self.anything(name)
        inherited = [one for one in inherited if one.definitions or not one.is_sure]
        return inherited[0] if len(inherited) == 1 else self.anything(name) if inherited else Found([], {})

    def anything(self, name: str) -> Found:
        return Found(self.program.outline.named(name), {}, False)

    def find(self, qualifier: str | None, name: str, *, in_base_list: bool = False) -> Found:
        """What `qualifier::name` means, or the plain name. The caller has ruled out locals and parameters."""
        spaces = self.program.namespaces
        if qualifier and self._may_be_a_type(qualifier):
            holder = self.type(qualifier)
            if holder and holder.definition and holder.definition.kind is Kind.ENUM:
                enumerators = [one for one in self.program.outline.named(name) if one.of_type is holder.definition]
                return Found(enumerators, dict(holder.outer))
            instance = self.instance(holder)
            return self.members(instance, name) if instance else self.anything(name)
        if qualifier is None:
            enclosing = self.program.enclosing(self.definition)
            if any(one.qualifier and spaces.is_member(one) and not self.program.owner(one) for one in enclosing):
                return self.anything(name)
            for record in enclosing[in_base_list:]:
                if record.kind is Kind.RECORD:
                    found = self.members(Instance(record, self.bindings), name, unqualified=True)
                    if found.definitions or not found.is_sure:
                        return found
        if not spaces.free(name):
            return Found([], {})
        if qualifier is None and name in self.program.variables.brought_in(self.definition):
            return self.anything(name)
        path = () if qualifier is None else namespaces.path_of(qualifier) or ("",)
        definitions = spaces.find((*path, name), spaces.of(self.definition), self.position)
        is_sure = bool(definitions) or any(part in namespaces.EXTERNAL for part in path[:2])
        return Found(definitions, {}) if is_sure else Found(spaces.free(name), {}, False)

    def _may_be_a_type(self, qualifier: str) -> bool:
        if "<" in qualifier or "(" in qualifier:
            return True
        name = syntax.last_name(qualifier)
        kinds = (one.kind for one in self.program.outline.named(name) if not one.head.startswith("namespace"))
        return (
            any(kind in (*_TYPES, Kind.USING) for kind in kinds)
            or self.is_template_parameter(name)
            or bool(self.local(name))
        )

    def type(self, spelled: str, *, in_base_list: bool = False) -> Type | None:
        """A reference is taken for what it refers to."""
        return self.once(_Types, (spelled, in_base_list), lambda: self._type(spelled, in_base_list))

    def _type(self, spelled: str, in_base_list: bool) -> Type | None:
        parts = _split_type(spelled)
        if parts is None or self.is_spent():
            return None
        base, suffix, bounds = parts
        built_in = types.built_in(base)
        # A unit may have a `half` or a `uint` of its own.
        is_free_word = base != built_in and base.isalnum() and base not in ("unsigned", "signed")
        is_own = built_in and is_free_word and (self.is_template_parameter(base) or self.program.outline.named(base))
        kind = Type(built_in) if built_in and not is_own else self._named_type(base, in_base_list)
        for bound in reversed(bounds):
            length = self.value(bound) if bound.strip() else None
            suffix += f"[{length.number}]" if isinstance(length, Constant) else "[]"
        return kind and kind.with_suffix(suffix)

    def _named_type(self, spelled: str, in_base_list: bool) -> Type | None:
        *qualifiers, last = syntax.split_qualified(spelled)
        match = _TEMPLATE_ID.fullmatch(last)
        if match is None or last == "auto":
            return None
        name, qualifier = match[1], "::".join(qualifiers) if qualifiers else None
        if qualifier is None:
            if local := self.local(name):
                return self.at(local.position).type(local.initialiser or "") if local.type == "using" else None
            if self.is_template_parameter(name):
                bound = self.bindings.get(name)
                return bound if isinstance(bound, Type) and match[2] is None else None
            if self.parameter(name) or self.program.macro(name) is not None:
                return None
        found = self.find(qualifier, name, in_base_list=in_base_list)
        meanings = [one for one in found.definitions if one.kind in _TYPES and one.specialises is None]
        if not found.is_sure or (found.definitions and not meanings and found.definitions[0].kind is not Kind.USING):
            return None
        if not meanings:
            if name == "conditional_t" and len(choice := self.arguments(match[2] or "")) == 3:
                picked = choice[1 if choice[0].number else 2] if isinstance(choice[0], Constant) else None
                return picked if isinstance(picked, Type) else None
            return None if "<" in spelled else Type(types.built_in(name) or "".join(spelled.split()).removeprefix("::"))
        defined = [one for one in meanings if one.kind in (Kind.RECORD, Kind.ENUM)]
        meant = (defined or meanings)[-1]
        if len(defined) > 1 or (not defined and len({one.signature for one in meanings}) > 1):
            return None
        around = self.program.template_parameters(meant.record) if meant.record else {}
        outer = {key: _as_argument(found.bindings.get(key)) for key in around}
        if meant.template and match[2] is None:
            return None
        bindings = self.bind(meant, self.arguments(match[2] or ""), outer) if meant.template else outer
        if meant.kind is Kind.ALIAS and not meant.of_type:
            return None if "&" in meant.signature else self.inside(meant, bindings).type(meant.signature)
        arguments = tuple(
            _as_argument(bindings.get(parameter.name or str(index)))
            for index, parameter in enumerate(meant.template_parameters)
        )
        return Type(name, "*" * meant.head.count("*"), meant.of_type or meant, arguments, tuple(outer.items()))

    def arguments(self, text: str) -> list[Argument]:
        found: list[Argument] = []
        for argument in syntax.split_arguments(text):
            if "..." in argument:
                return [*found, *[None] * 16]
            value = self.value(argument)
            is_reference = argument.endswith("&")
            found.append(
                value if isinstance(value, Constant) else None if is_reference or value else self.type(argument)
            )
        return found

    def bind(self, template: Definition, arguments: Sequence[Argument], known: Bindings) -> Bindings:
        """A template's parameters: from the arguments, else from what is `known`, else from their defaults."""
        bindings = dict(known)
        parameters = template.template_parameters
        for index, parameter in enumerate(parameters):
            name, inner = parameter.name or str(index), self.inside(template, dict(bindings))
            if "..." in parameter.type:
                bindings[name] = None
                break
            if index < len(arguments):
                bindings[name] = arguments[index]
            elif name not in bindings:
                default = parameter.default or self._default_elsewhere(template, index)
                bindings[name] = next(iter(inner.arguments(default)), None)
            if isinstance(bound := bindings[name], Constant) and parameter.type != "auto":
                kind = inner.type(parameter.type)
                bindings[name] = values.converted(bound, kind and kind.kind)
        return bindings

    def _default_elsewhere(self, template: Definition, index: int) -> str:
        names = [parameter.name for parameter in template.template_parameters]
        for other in self.program.outline.named(template.name):
            is_twin = other.kind in (Kind.FORWARD, Kind.PROTOTYPE) and other.namespace == template.namespace
            if (
                is_twin
                and [one.name for one in other.template_parameters] == names
                and same_parameters(other, template)
            ):
                return other.template_parameters[index].default
        return ""

    def instance(self, kind: Type | None) -> Instance | None:
        primary = kind.definition if kind and not kind.plain.suffix else None
        if kind is None or primary is None or primary.kind not in (Kind.RECORD, Kind.FORWARD):
            return None
        return self.inside(primary, {}).once(_Specialisations, kind.plain, lambda: self._selected(primary, kind))

    def _selected(self, primary: Definition, kind: Type) -> Instance | None:
        outer: Bindings = dict(kind.outer)
        fitting = []
        if primary.template:
            for special in self.program.outline.named(primary.name):
                if special.kind is not Kind.RECORD or special.specialises is None:
                    continue
                if (
                    self.program.namespaces.of(special) == primary.namespace
                    and self.program.owner(special) is primary.record
                ):
                    fits, bindings = self.specialisation(special, kind.arguments, outer)
                    if fits is None:
                        return None
                    if fits:
                        fitting.append(Instance(special, bindings))
        full = [one for one in fitting if not one.record.template]
        if fitting or primary.kind is Kind.FORWARD:
            return full[0] if full else fitting[0] if len(fitting) == 1 else None
        names = (parameter.name for parameter in primary.template_parameters)
        return Instance(primary, {**outer, **dict(zip(names, kind.arguments, strict=True))})

    def specialisation(
        self, special: Definition, arguments: Sequence[Argument], outer: Bindings
    ) -> tuple[bool | None, Bindings]:
        """Whether the specialisation fits these arguments, None if that is not clear, and its own parameters."""
        own = {parameter.name for parameter in special.template_parameters}
        bindings = dict(outer)
        patterns = syntax.split_arguments(special.specialises or "")
        is_clear = len(patterns) == len(arguments) and "requires" not in self.program.text[special.start : special.body]
        for pattern, argument in zip(patterns, arguments, strict=False):
            if pattern in own and pattern not in bindings:
                bindings[pattern] = argument
                continue
            alike = typeset.same(next(iter(self.inside(special, dict(bindings)).arguments(pattern)), None), argument)
            if alike is False:
                return False, {}
            is_clear = is_clear and alike is True
        return is_clear or None, bindings


def scope_at(program: Program, position: int) -> Scope:
    nowhere = Definition(Kind.OTHER, "", position, position, None, body=position)
    return Scope(program, program.outline.at(position) or nowhere, {}, position)


def _as_argument(bound: Type | Value) -> Argument:
    return bound if isinstance(bound, Type | Constant) else None


@functools.lru_cache(maxsize=1 << 13)
def _split_type(spelled: str) -> tuple[str, str, tuple[str, ...]] | None:
    """The name, the modifiers and the array bounds."""
    flat = syntax.flattened(spelled)
    if "(" in flat or "..." in flat or not flat.strip():
        return None
    cut = mark.start() if (mark := _DECLARATOR.search(flat)) else len(flat)
    base, modifiers = spelled[:cut], ""
    for word in (*_SPECIFIERS.finditer(flat, 0, cut), *_QUALIFIER.finditer(flat, 0, cut)):
        base = base[: word.start()] + " " * len(word[0]) + base[word.end() :]
        modifiers += word[0][0] if _QUALIFIER.fullmatch(word[0]) else ""
    modifiers = "".join(sorted(set(modifiers))) + "".join(word[0] for word in _MODIFIER.findall(flat, cut))
    if words(flat[cut:]) - {"const", "volatile", "__restrict__", "__restrict"}:
        return None
    bounds = tuple(spelled[bracket.start() + 1 : bracket.end() - 1] for bracket in re.finditer(r"\[\s*\]", flat))
    return " ".join(base.split()), modifiers, bounds
