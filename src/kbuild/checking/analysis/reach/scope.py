"""Resolves names, types and template arguments at one position in one instantiation."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple, TypeVar

from kbuild.checking.analysis import syntax
from kbuild.checking.analysis.reach import namespaces, typeset
from kbuild.checking.analysis.reach.definitions import Definition, DefinitionKind, Parameter
from kbuild.checking.analysis.reach.program import Program, same_parameters
from kbuild.checking.analysis.reach.typeset import Argument, Bindings, Type
from kbuild.checking.analysis.reach.values import Constant, Value
from kbuild.checking.analysis.reach.variables import Local
from kbuild.cuda import types
from kbuild.project.sources.text import words

T = TypeVar("T")
MAX_DEPTH = 40
# A pack expands to an unknown number of unknown arguments. This many stand for it.
_PACK_ARGUMENTS = (None,) * 16
_TYPE_KINDS = (DefinitionKind.RECORD, DefinitionKind.FORWARD, DefinitionKind.ENUM, DefinitionKind.ALIAS)
_SPECIFIERS = re.compile(
    r"\b(?:static|inline|extern|typename|struct|class|enum|union|register|mutable|friend|virtual|explicit|typedef|public"
    r"|private|protected|thread_local|__(?:restrict|restrict__|shared__|device__|host__|constant__|managed__|global__"
    r"|forceinline__|noinline__|inline__|grid_constant__))\b"
)
_QUALIFIER = re.compile(r"\b(?:const(?:expr)?|volatile)\b")
_DECLARATOR = re.compile(r"[*&\[]")
_MODIFIER = re.compile(r"\*|\bconst\b|\bvolatile\b")
_TEMPLATE_ID = re.compile(r"([\w$]+)\s*(?:<(.*)>)?", re.S)


class LookupResult(NamedTuple):
    """Holds the declarations that a name may refer to."""

    definitions: list[Definition]
    bindings: Bindings  # of the class that they are members of
    is_sure: bool = True  # if not, the name may mean any of these, or something else


class Instance(NamedTuple):
    """Pairs the class or the specialisation that a type selects with its template arguments."""

    record: Definition
    bindings: Bindings


class _ValueCache(dict[Hashable, Value]):
    """Caches the values of expressions outside functions."""


class _TypeCache(dict[Hashable, "Type | None"]):
    """Caches the types that are written outside functions."""


class _InstanceCache(dict[Hashable, "Instance | None"]):
    """Caches the specialisation that each instance of a class template selects."""


class Scope(NamedTuple):
    """Stands for one position inside a definition, with known arguments for the definition's parameters.

    Its methods return None for a value or a type that is unknown.
    """

    program: Program
    definition: Definition
    bindings: Bindings
    position: int
    depth: int = 0  # how many scopes this one was derived through, which bounds the recursion

    def at(self, position: int) -> Scope:
        """Returns the scope at another position of the same definition."""
        return Scope(self.program, self.definition, self.bindings, position, self.depth + 1)

    def inside(self, definition: Definition, bindings: Bindings) -> Scope:
        """Returns the scope at the start of another definition's body."""
        return Scope(self.program, definition, bindings, max(definition.body, definition.start), self.depth + 1)

    def take_step(self) -> bool:
        """Charges one step to the program's budget. Returns False if the budget or the depth limit is exceeded."""
        self.program.steps_left -= 1
        return self.depth <= MAX_DEPTH and self.program.steps_left >= 0

    def _cached(self, cache_class: type[dict[Hashable, T]], question: Hashable, compute: Callable[[], T]) -> T:
        """Calls `compute`. Outside a function the result depends only on the definition and bindings, and is cached."""
        if self.definition.kind is DefinitionKind.FUNCTION:
            return compute()
        key = (question, self.definition, *self.bindings.items())
        cache = self.program.memo.part(cache_class)
        if key not in cache:
            cache[key] = compute()
        return cache[key]

    def value(self, expression: str) -> Value:
        """Evaluates an expression."""
        if not self.take_step():
            return None
        return self._cached(_ValueCache, expression, lambda: self.program.evaluator.value(self, expression))

    def type_of(self, expression: str) -> Type | None:
        """Returns the type of an expression."""
        return self.program.evaluator.type_of(self, expression) if self.take_step() else None

    def local(self, name: str) -> Local | None:
        return self.program.variables.local(self.definition, name, self.position)

    def parameter(self, name: str) -> Parameter | None:
        return self.definition.parameters_by_name.get(name)

    def is_template_parameter(self, name: str) -> bool:
        return name in self.program.template_parameters(self.definition)

    def is_local_name(self, name: str) -> bool:
        """Tells whether the name is a local variable, a function parameter or a template parameter."""
        return bool(self.local(name) or self.parameter(name) or self.is_template_parameter(name))

    def members(self, instance: Instance, name: str, *, unqualified: bool = False) -> LookupResult:
        """Looks a member up in a class or, if the class has none of that name, in its bases.

        An `unqualified` lookup skips the bases that depend on a template parameter, as in C++.
        """
        record, bindings = instance
        program = self.program
        members = [member for member in program.outline.members(record) if member.name == name]
        is_sure = True
        if any(map(_may_be_defined_outside_class, members)):
            for member in program.outline.out_of_class_members(record.name):
                if member.name != name:
                    continue
                owner = program.owner(member)
                if owner in (record, None):
                    members.append(member)
                    is_explicit_specialisation = member.template == ""
                    if owner is None or is_explicit_specialisation:
                        is_sure = False
        if any(member.kind is DefinitionKind.USING for member in members) or not self.take_step():
            return self.unresolved(name)
        if members:
            return LookupResult(members, bindings, is_sure)
        class_scope = self.inside(record, bindings)
        inherited = []
        for base in syntax.split_arguments(record.signature):
            if unqualified and any(map(class_scope.is_template_parameter, words(base))):
                continue
            base_type = class_scope.type(base, in_base_list=True)
            if base_instance := class_scope.instance(base_type):
                result = class_scope.members(base_instance, name)
                if result.definitions or not result.is_sure:
                    inherited.append(result)
            elif base_type is None or base_type.definition:
                return self.unresolved(name)
        if not inherited:
            return LookupResult([], {})
        return inherited[0] if len(inherited) == 1 else self.unresolved(name)

    def unresolved(self, name: str) -> LookupResult:
        """Returns the result for a name that could not be resolved: it may mean any declaration of that name."""
        return LookupResult(self.program.outline.named(name), {}, is_sure=False)

    def find(self, qualifier: str | None, name: str, *, in_base_list: bool = False) -> LookupResult:
        """Looks up `qualifier::name`, or the plain name if `qualifier` is None.

        The caller must have ruled out locals and parameters. In a list of base classes, the members of the class
        that is being defined are not visible.
        """
        resolver = self.program.namespaces
        if qualifier and self._may_be_a_type(qualifier):
            holder = self.type(qualifier)
            if holder and holder.definition and holder.definition.kind is DefinitionKind.ENUM:
                candidates = self.program.outline.named(name)
                enumerators = [candidate for candidate in candidates if candidate.defined_type is holder.definition]
                return LookupResult(enumerators, dict(holder.outer))
            instance = self.instance(holder)
            return self.members(instance, name) if instance else self.unresolved(name)
        if qualifier is None:
            enclosing = self.program.enclosing(self.definition)
            for definition in enclosing:
                if definition.qualifier and resolver.is_member(definition) and not self.program.owner(definition):
                    return self.unresolved(name)  # the name may be a member of a class that was not identified
            searched = enclosing[1:] if in_base_list else enclosing
            for definition in searched:
                if definition.kind is DefinitionKind.RECORD:
                    result = self.members(Instance(definition, self.bindings), name, unqualified=True)
                    if result.definitions or not result.is_sure:
                        return result
        if not resolver.non_members(name):
            return LookupResult([], {})
        path: namespaces.Path = ()
        if qualifier is not None:
            path = namespaces.path_of(qualifier) or ("",)  # an empty qualifier is the global namespace
        elif name in self.program.variables.using_declarations(self.definition):
            return self.unresolved(name)
        definitions = resolver.find((*path, name), resolver.namespace_of(self.definition), self.position)
        if definitions or any(part in namespaces.EXTERNAL for part in path[:2]):
            return LookupResult(definitions, {})
        return LookupResult(resolver.non_members(name), {}, is_sure=False)

    def _may_be_a_type(self, qualifier: str) -> bool:
        """Tells whether a qualifier may name a type, as opposed to a namespace."""
        if "<" in qualifier or "(" in qualifier:
            return True
        name = syntax.last_name(qualifier)
        for definition in self.program.outline.named(name):
            may_declare_type = definition.kind in _TYPE_KINDS or definition.kind is DefinitionKind.USING
            if may_declare_type and not definition.head.startswith("namespace"):
                return True
        return self.is_template_parameter(name) or bool(self.local(name))

    def type(self, spelling: str, *, in_base_list: bool = False) -> Type | None:
        """Resolves the text of a type. A reference resolves to the type that it refers to."""
        return self._cached(_TypeCache, (spelling, in_base_list), lambda: self._resolve_type(spelling, in_base_list))

    def _resolve_type(self, spelling: str, in_base_list: bool) -> Type | None:
        parts = _split_type(spelling)
        if parts is None or not self.take_step():
            return None
        base, suffix, bounds = parts
        built_in = types.built_in(base)
        if built_in and not self._is_redeclared(base, built_in):
            base_type: Type | None = Type(built_in)
        else:
            base_type = self._named_type(base, in_base_list)
        for bound in reversed(bounds):
            length = self.value(bound) if bound.strip() else None
            suffix += f"[{length.number}]" if isinstance(length, Constant) else "[]"
        return base_type.with_suffix(suffix) if base_type else None

    def _is_redeclared(self, name: str, built_in: str) -> bool:
        """Tells whether the unit has its own meaning for an alias of a built-in type, such as `half` or `uint`."""
        if name == built_in or not name.isalnum() or name in ("unsigned", "signed"):
            return False
        return self.is_template_parameter(name) or bool(self.program.outline.named(name))

    def _named_type(self, spelling: str, in_base_list: bool) -> Type | None:
        """Resolves a type's name, which may have qualifiers and template arguments but has no modifiers."""
        *qualifiers, last = syntax.split_qualified(spelling)
        match = _TEMPLATE_ID.fullmatch(last)
        if match is None or last == "auto":
            return None
        name, argument_text = match.groups()
        qualifier = "::".join(qualifiers) if qualifiers else None
        if qualifier is None:
            if local := self.local(name):
                return self.at(local.position).type(local.initialiser or "") if local.type == "using" else None
            if self.is_template_parameter(name):
                argument = self.bindings.get(name)
                return argument if isinstance(argument, Type) and argument_text is None else None
            if self.parameter(name) or self.program.macro(name) is not None:
                return None
        lookup = self.find(qualifier, name, in_base_list=in_base_list)
        if not lookup.is_sure:
            return None
        declarations = [
            definition
            for definition in lookup.definitions
            if definition.kind in _TYPE_KINDS and definition.specialises is None
        ]
        if not declarations:
            if lookup.definitions and lookup.definitions[0].kind is not DefinitionKind.USING:
                return None
            return self._external_type(spelling, name, argument_text)
        declaration = _unambiguous_declaration(declarations)
        if declaration is None:
            return None
        class_parameters = self.program.template_parameters(declaration.record) if declaration.record else {}
        outer = {key: as_argument(lookup.bindings.get(key)) for key in class_parameters}
        bindings: Bindings = outer
        if declaration.template:
            if argument_text is None:
                return None
            bindings = self.bind(declaration, self.arguments(argument_text), outer)
        if declaration.kind is DefinitionKind.ALIAS and not declaration.defined_type:
            if "&" in declaration.signature:
                return None
            return self.inside(declaration, bindings).type(declaration.signature)
        arguments = tuple(
            as_argument(bindings.get(parameter.name or str(index)))
            for index, parameter in enumerate(declaration.template_parameters)
        )
        pointers = "*" * declaration.head.count("*")
        return Type(name, pointers, declaration.defined_type or declaration, arguments, tuple(outer.items()))

    def _external_type(self, spelling: str, name: str, argument_text: str | None) -> Type | None:
        """Resolves a type that the unit does not declare. Of such templates, only `conditional_t` is understood."""
        if name == "conditional_t" and len(arguments := self.arguments(argument_text or "")) == 3:
            condition, if_true, if_false = arguments
            if not isinstance(condition, Constant):
                return None
            choice = if_true if condition.number else if_false
            return choice if isinstance(choice, Type) else None
        if "<" in spelling:
            return None
        return Type(types.built_in(name) or "".join(spelling.split()).removeprefix("::"))

    def arguments(self, text: str) -> list[Argument]:
        """Resolves comma-separated template arguments, each to a constant, a type or None."""
        arguments: list[Argument] = []
        for argument in syntax.split_arguments(text):
            if "..." in argument:
                return [*arguments, *_PACK_ARGUMENTS]
            value = self.value(argument)
            if isinstance(value, Constant):
                arguments.append(value)
            elif value or argument.endswith("&"):
                arguments.append(None)
            else:
                arguments.append(self.type(argument))
        return arguments

    def bind(self, template: Definition, arguments: Sequence[Argument], known: Bindings) -> Bindings:
        """Binds a template's parameters: to the arguments, else to what is already `known`, else to their defaults."""
        bindings = dict(known)
        for index, parameter in enumerate(template.template_parameters):
            name = parameter.name or str(index)
            template_scope = self.inside(template, dict(bindings))
            if "..." in parameter.type:
                bindings[name] = None
                break
            if index < len(arguments):
                bindings[name] = arguments[index]
            elif name not in bindings:
                default = parameter.default or self._default_from_declaration(template, index)
                bindings[name] = next(iter(template_scope.arguments(default)), None)
            argument = bindings[name]
            if isinstance(argument, Constant) and parameter.type != "auto":
                bindings[name] = typeset.convert_value(argument, template_scope.type(parameter.type))
        return bindings

    def _default_from_declaration(self, template: Definition, index: int) -> str:
        """Returns the default that a forward declaration or a prototype gives a template parameter, or ""."""
        names = [parameter.name for parameter in template.template_parameters]
        for declaration in self.program.outline.named(template.name):
            if (
                declaration.kind not in (DefinitionKind.FORWARD, DefinitionKind.PROTOTYPE)
                or declaration.namespace != template.namespace
            ):
                continue
            declared_names = [parameter.name for parameter in declaration.template_parameters]
            if declared_names == names and same_parameters(declaration, template):
                return declaration.template_parameters[index].default
        return ""

    def instance(self, class_type: Type | None) -> Instance | None:
        """Returns the class or the specialisation that a type selects. Returns None if it is unknown or no class."""
        if class_type is None or class_type.plain.suffix:
            return None
        primary = class_type.definition
        if primary is None or primary.kind not in (DefinitionKind.RECORD, DefinitionKind.FORWARD):
            return None
        class_scope = self.inside(primary, {})
        return class_scope._cached(_InstanceCache, class_type.plain, lambda: self._select_class(primary, class_type))

    def _select_class(self, primary: Definition, class_type: Type) -> Instance | None:
        """Chooses among a primary template and its specialisations. Partial ones are not ranked against each other."""
        program = self.program
        outer: Bindings = dict(class_type.outer)
        matches = []
        if primary.template:
            for record in program.outline.named(primary.name):
                if record.kind is not DefinitionKind.RECORD or record.specialises is None:
                    continue
                if (
                    program.namespaces.namespace_of(record) != primary.namespace
                    or program.owner(record) is not primary.record
                ):
                    continue
                is_match, bindings = self._match_specialisation(record, class_type.arguments, outer)
                if is_match is None:
                    return None
                if is_match:
                    matches.append(Instance(record, bindings))
        for instance in matches:
            if not instance.record.template:
                return instance  # an explicit specialisation beats the partial ones
        if matches:
            return matches[0] if len(matches) == 1 else None
        if primary.kind is DefinitionKind.FORWARD:
            return None
        names = (parameter.name for parameter in primary.template_parameters)
        return Instance(primary, {**outer, **dict(zip(names, class_type.arguments, strict=True))})

    def _match_specialisation(
        self, record: Definition, arguments: Sequence[Argument], outer: Bindings
    ) -> tuple[bool | None, Bindings]:
        """Returns whether a specialisation matches the arguments (None if unknown), and its parameters' bindings."""
        parameter_names = {parameter.name for parameter in record.template_parameters}
        bindings = dict(outer)
        patterns = syntax.split_arguments(record.specialises or "")
        is_certain = len(patterns) == len(arguments) and "requires" not in self.program.text[record.start : record.body]
        for pattern, argument in zip(patterns, arguments, strict=False):
            if pattern in parameter_names and pattern not in bindings:
                bindings[pattern] = argument
                continue
            expected = next(iter(self.inside(record, dict(bindings)).arguments(pattern)), None)
            is_same = typeset.same(expected, argument)
            if is_same is False:
                return False, {}
            if is_same is None:
                is_certain = False
        return (True if is_certain else None), bindings


def scope_at(program: Program, position: int) -> Scope:
    """Returns the scope at a position, with no template or function arguments bound."""
    placeholder = Definition(DefinitionKind.OTHER, "", position, position, None, body=position)
    return Scope(program, program.outline.at(position) or placeholder, {}, position)


def as_argument(binding: Type | Value) -> Argument:
    """Returns the binding if it can be a template argument, which a run-time value cannot."""
    return binding if isinstance(binding, Type | Constant) else None


def _may_be_defined_outside_class(member: Definition) -> bool:
    """Tells whether the member may have a definition or a specialisation outside its class."""
    if member.kind is DefinitionKind.FUNCTION:
        return member.is_generic
    return member.kind is DefinitionKind.PROTOTYPE


def _unambiguous_declaration(declarations: list[Definition]) -> Definition | None:
    """Picks the declaration that defines a type's name. Returns None if the declarations disagree."""
    with_body = [
        declaration for declaration in declarations if declaration.kind in (DefinitionKind.RECORD, DefinitionKind.ENUM)
    ]
    if with_body:
        return with_body[0] if len(with_body) == 1 else None
    targets = {declaration.signature for declaration in declarations}
    return declarations[-1] if len(targets) == 1 else None


@functools.lru_cache(maxsize=1 << 13)
def _split_type(spelling: str) -> tuple[str, str, tuple[str, ...]] | None:
    """Splits a type into its name, its modifiers as in `Type.suffix`, and its array bounds. None if too complex."""
    flat = syntax.flattened(spelling)
    if "(" in flat or "..." in flat or not flat.strip():
        return None
    declarator = _DECLARATOR.search(flat)
    base_end = declarator.start() if declarator else len(flat)
    base = spelling[:base_end]
    base_qualifiers = set()
    for word in (*_SPECIFIERS.finditer(flat, 0, base_end), *_QUALIFIER.finditer(flat, 0, base_end)):
        base = base[: word.start()] + " " * len(word[0]) + base[word.end() :]
        if _QUALIFIER.fullmatch(word[0]):
            base_qualifiers.add(word[0][0])
    modifiers = "".join(sorted(base_qualifiers)) + "".join(word[0] for word in _MODIFIER.findall(flat, base_end))
    if words(flat[base_end:]) - {"const", "volatile", "__restrict__", "__restrict"}:
        return None
    bounds = tuple(spelling[bracket.start() + 1 : bracket.end() - 1] for bracket in re.finditer(r"\[\s*\]", flat))
    return " ".join(base.split()), modifiers, bounds
