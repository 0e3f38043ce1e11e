"""Works out which of a unit's functions a name in some code refers to, and with what arguments."""

from __future__ import annotations

import functools
import re
from collections.abc import Sequence
from typing import NamedTuple

from kbuild.checking.analysis import syntax
from kbuild.checking.analysis.reach import typeset, values
from kbuild.checking.analysis.reach.definitions import CALLABLE, Definition, DefinitionKind, Parameter
from kbuild.checking.analysis.reach.program import same_parameters
from kbuild.checking.analysis.reach.scope import Instance, LookupResult, Scope, as_argument
from kbuild.checking.analysis.reach.typeset import Argument, Bindings, Fit, Type
from kbuild.cuda import catalog, types
from kbuild.project.sources.text import words

NULLS = ("0", "NULL", "nullptr")
_MOST_OVERLOADS = 64
_LONGEST_LAUNCH_CONFIGURATION = 2000
_ENABLE_IF = re.compile(r"\benable_if(?:_t)?\s*<")
_OVERRIDES = re.compile(r"\b(?:override|final)\b")
_REQUIRES = re.compile(r"\brequires\s*\(")
_LOGICAL_OPERATOR = re.compile(r"\s*(?:&&|\|\||and\b|or\b)")
_CONSTRAINED = re.compile(r"\b(?:requires|decltype|enable_if\w*)\b|::\s*type\b|_t\s*<")


class Use(NamedTuple):
    """Describes one occurrence of a name, with the qualifier or object before it and the arguments after it."""

    name: str
    joint: str = ""  # the ".", "->" or "::" before the name
    holder: str = ""  # the object or the qualifier before the joint
    template_arguments: str | None = None
    arguments: Sequence[str] | None = None  # None if it is not called
    end: int = 0


class Callee(NamedTuple):
    """Describes a function that a use may call."""

    definition: Definition  # a prototype, if the unit has no body for it
    bindings: Bindings
    doubt: str = ""  # why the use may call something else; empty if it is certain


class _Candidate(NamedTuple):
    """Describes an overload that the arguments may fit."""

    function: Definition
    bindings: Bindings
    fits: list[Fit | None]  # for each argument
    is_enabled: bool  # certainly not removed by SFINAE or a constraint


def use_at(text: str, position: int, name: str) -> Use:
    """Parses the text around the name at this position."""
    word, word_start = syntax.name_before(text, position)
    before = syntax.skip_space_back(text, word_start if word == "template" else position)
    joint = next((joint for joint in (".", "->", "::") if text.endswith(joint, 0, before)), "")
    holder = ""
    if joint:
        holder_end = before - len(joint)
        holder = text[syntax.postfix_before(text, holder_end) : holder_end].strip()
    after = syntax.skip_space(text, position + len(name))
    template_arguments = None
    if text.startswith("<", after) and not text.startswith("<<", after):
        closer = syntax.closing_angle(text, after)
        if closer is not None:
            template_arguments = text[after + 1 : closer]
            after = syntax.skip_space(text, closer + 1)
    if text.startswith("<<<", after):
        launch_end = text.find(">>>", after, after + _LONGEST_LAUNCH_CONFIGURATION)
        if launch_end >= 0:
            after = syntax.skip_space(text, launch_end + 3)
    arguments = None
    if text.startswith("(", after):
        closer = syntax.closing(text, after)
        arguments = syntax.split_arguments(text[after + 1 : closer])
        after = closer + 1
    return Use(name, joint, holder, template_arguments, arguments, after)


def object_of(use: Use, scope: Scope) -> Type | None:
    """Returns the type of the object before `.` or `->`."""
    holder_type = scope.type_of(use.holder)
    if holder_type and use.joint == "->":
        return holder_type.pointee
    return holder_type


def look_up(use: Use, scope: Scope, object_type: Type | None = None) -> LookupResult:
    """Returns the declarations that a use may refer to. Pass `object_type` if it is known already."""
    has_object = use.joint in (".", "->")
    lookup = _look_up_member(use, scope, object_type) if has_object else _look_up_name(use, scope)
    is_virtual = any(
        "virtual" in definition.specifiers or _OVERRIDES.search(definition.tail) for definition in lookup.definitions
    )
    return scope.unresolved(use.name) if is_virtual else lookup


def _look_up_member(use: Use, scope: Scope, object_type: Type | None) -> LookupResult:
    owner = scope.program.owner(scope.definition)
    instance = scope.instance(object_type or object_of(use, scope))
    if use.holder == "this" and owner:
        instance = Instance(owner, scope.bindings)
    lookup = scope.members(instance, use.name) if instance else scope.unresolved(use.name)
    members = filter(scope.program.namespaces.is_member, lookup.definitions)
    return lookup._replace(definitions=list(members))


def _look_up_name(use: Use, scope: Scope) -> LookupResult:
    """Looks up a name that has no object before it, and allows for argument-dependent lookup."""
    lookup = scope.find(use.holder if use.joint else None, use.name)
    resolver = scope.program.namespaces
    if use.joint or not use.arguments:
        return lookup
    if lookup.is_sure and any(map(resolver.is_member, lookup.definitions)):
        return lookup
    hidden = _hidden_overloads(use.name, lookup, scope)
    if not hidden or not lookup.is_sure:
        return lookup
    if all(_has_no_namespace(scope.type_of(argument)) for argument in use.arguments):
        visible = [definition for definition in lookup.definitions if definition not in hidden]
        return lookup._replace(definitions=visible)
    return LookupResult(list(dict.fromkeys((*lookup.definitions, *hidden))), {}, is_sure=False)


def _hidden_overloads(name: str, lookup: LookupResult, scope: Scope) -> list[Definition]:
    """Returns the functions that only argument-dependent lookup could find: those of other namespaces, or later."""
    visible = []
    if lookup.is_sure:
        visible = [definition for definition in lookup.definitions if definition.start <= scope.position]
    hidden = []
    for function in scope.program.namespaces.non_members(name):
        if function.kind not in CALLABLE or function in visible:
            continue
        if any(_declare_same_function(function, definition, scope) for definition in visible):
            continue
        is_explicit_specialisation = function.template == ""
        if is_explicit_specialisation and function in lookup.definitions:
            continue
        hidden.append(function)
    return hidden


def _has_no_namespace(argument_type: Type | None) -> bool:
    """Tells whether the type is made from an arithmetic type, so that argument-dependent lookup finds nothing."""
    return argument_type is not None and not argument_type.definition and types.is_arithmetic(argument_type.name)


def _own_template_parameter_count(function: Definition, scope: Scope) -> int:
    """Counts a function's template parameters, without those that a definition outside its class repeats."""
    owner = scope.program.owner(function) if function.qualifier else None
    repeated = len(owner.template_parameters) if owner else 0
    return len(function.template_parameters) - repeated


def _declare_same_function(first: Definition, second: Definition, scope: Scope) -> bool:
    """Tells whether one of the two is a prototype of the other. `first` must be a function or a prototype."""
    if second.kind not in CALLABLE or DefinitionKind.PROTOTYPE not in (first.kind, second.kind):
        return False
    if not same_parameters(first, second):
        return False
    resolver = scope.program.namespaces
    return (
        _own_template_parameter_count(first, scope) == _own_template_parameter_count(second, scope)
        and first.specialises == second.specialises
        and ("const" in first.tail) == ("const" in second.tail)
        and resolver.namespace_of(first) == resolver.namespace_of(second)
    )


def _distinct_functions(lookup: LookupResult, scope: Scope) -> list[tuple[Definition, list[Parameter]]]:
    """Returns each function once, with parameters that have the default arguments of all its declarations."""
    declarations = [definition for definition in lookup.definitions if definition.kind in CALLABLE]
    # Prototypes go last, so that a function is represented by its body where it has one.
    declarations.sort(key=lambda declaration: declaration.kind is DefinitionKind.PROTOTYPE)
    functions: list[tuple[Definition, list[Parameter]]] = []
    for declaration in declarations:
        for function, parameters in functions:
            if _declare_same_function(declaration, function, scope):
                parameters[:] = [
                    parameter._replace(default=parameter.default or redeclared.default)
                    for parameter, redeclared in zip(parameters, declaration.parameters, strict=True)
                ]
                break
        else:
            functions.append((declaration, list(declaration.parameters)))
    return functions


def _accepts_argument_count(parameters: Sequence[Parameter], arguments: Sequence[str]) -> bool:
    if any("..." in argument for argument in arguments) or any("..." in parameter.type for parameter in parameters):
        return True
    required = sum(not parameter.default for parameter in parameters)
    return required <= len(arguments) <= len(parameters)


def _deduce_from_argument(parameter_type: str, argument_type: Type, template_names: set[str]) -> dict[str, Argument]:
    """Deduces template arguments from one argument, for a parameter of the form `T`, `T&`, `T*` or `X<T>`."""
    if "&&" in parameter_type or "..." in parameter_type:
        return {}
    pattern = types.without_qualifiers(parameter_type)
    if pattern in template_names:
        if "&" not in parameter_type:
            return {pattern: argument_type.plain}
        drops_const = "const" in words(parameter_type) and "[" not in argument_type.suffix
        return {pattern: argument_type.plain if drops_const else argument_type}
    if pattern[:-1] in template_names and pattern.endswith("*") and (pointee := argument_type.pointee):
        drops_const = "const" in words(parameter_type.partition("*")[0]) and "[" not in pointee.suffix
        return {pattern[:-1]: pointee.plain if drops_const else pointee}
    if argument_type.definition and pattern.startswith(f"{argument_type.name}<") and pattern.endswith(">"):
        names = syntax.split_arguments(pattern[len(argument_type.name) + 1 : -1])
        pairs = zip(names, argument_type.arguments, strict=False)
        return {name: argument for name, argument in pairs if name in template_names}
    return {}


def _deduce(function: Definition, argument_types: Sequence[Type | None]) -> dict[str, Argument]:
    """Deduces a function's template arguments. One that a parameter names, but that was not deduced, maps to None."""
    template_names = {parameter.name for parameter in function.template_parameters}
    bindings: dict[str, Argument] = {}
    for parameter, argument_type in zip(function.parameters, argument_types, strict=False):
        mentioned_names = template_names.intersection(syntax.NAME.findall(parameter.type))
        if not mentioned_names:
            continue
        deduced: dict[str, Argument] = dict.fromkeys(mentioned_names)
        if argument_type:
            deduced |= _deduce_from_argument(parameter.type, argument_type, template_names)
        for name, argument in deduced.items():
            if bindings.get(name) is None:
                bindings[name] = argument
    return bindings


@functools.lru_cache(maxsize=1 << 12)
def _constraints(header: str) -> tuple[list[str], bool]:
    """Returns the `enable_if` and `requires` conditions in a function's header, and whether it may have others.

    A condition that could not be extracted is an empty string.
    """
    conditions = []
    for match in _ENABLE_IF.finditer(header):
        arguments = syntax.split_arguments(header[match.end() : syntax.closing_angle(header, match.end() - 1)])
        conditions.append(arguments[0] if arguments else "")
    for match in _REQUIRES.finditer(header):
        closer = syntax.closing(header, match.end() - 1)
        continues = _LOGICAL_OPERATOR.match(header, closer + 1)
        conditions.append("" if continues else header[match.end() : closer])
    return conditions, _CONSTRAINED.search(header) is not None


def _is_enabled(function: Definition, callee_scope: Scope) -> bool | None:
    """Tells whether an overload survives SFINAE and its constraints. Returns None if that is unknown."""
    conditions, is_constrained = _constraints(callee_scope.program.text[function.start : function.body])
    results = [values.convert(callee_scope.value(condition), "bool") for condition in conditions]
    if values.FALSE in results:
        return False
    if results:
        return True if all(result == values.TRUE for result in results) else None
    may_have_concept = any(
        callee_scope.type(parameter.type) is None and parameter.type not in ("typename", "class", "auto")
        for parameter in function.template_parameters
    )
    if not function.template:
        return True
    return None if may_have_concept or is_constrained else True


def _may_have_conversions(type_: Type, scope: Scope) -> bool:
    """Tells whether the type may define conversions. A tag class, with no bases and no functions, does not."""
    instance = scope.instance(type_)
    if instance is None:
        return not type_.is_built_in
    members = scope.program.outline.members(instance.record)
    return bool(instance.record.signature) or any(member.kind in CALLABLE for member in members)


def _fit(argument: str, given: Type | None, wanted: Type | None, scope: Scope) -> Fit | None:
    """Ranks an argument as `typeset.fit` does, and also rules out conversions to and from tag classes."""
    result = typeset.fit(given, wanted, is_null=argument in NULLS)
    if result is not None or given is None or wanted is None or given.is_pointer or wanted.is_pointer:
        return result
    if _may_have_conversions(given, scope) or _may_have_conversions(wanted, scope):
        return None
    return Fit.NONE if typeset.same(given.plain, wanted.plain) is False else None


def _beats(candidate: _Candidate, rival: _Candidate) -> bool:
    """Tells whether the candidate is certainly a better overload than the rival.

    It must fit exactly wherever their parameters differ. The rival must certainly fit worse somewhere, or else be a
    template where the candidate is not.
    """
    is_template = bool(candidate.function.template)
    rival_is_template = bool(rival.function.template)
    is_better = rival_is_template and not is_template and "&" not in rival.function.signature
    rows = zip(candidate.fits, rival.fits, candidate.function.parameters, rival.function.parameters, strict=False)
    for fit, rival_fit, parameter, rival_parameter in rows:
        if fit is Fit.EXACT:
            if rival_fit is not None and rival_fit < fit:
                is_better = True
        elif is_template or rival_is_template or parameter.type.split() != rival_parameter.type.split():
            return False
    return is_better and candidate.is_enabled and len(candidate.fits) == len(rival.fits)


def _best_candidates(candidates: list[_Candidate]) -> list[_Candidate]:
    """Returns the candidate that beats all the others or, if none does, all of them."""
    winners = []
    for candidate in candidates:
        if all(candidate is rival or _beats(candidate, rival) for rival in candidates):
            winners.append(candidate)
    return winners or candidates


def _matches_specialisation(callee: Callee, specialisation: Definition, scope: Scope) -> bool | None:
    """Tells whether an explicit specialisation is the one for this callee. Returns None if that is unknown."""
    template = callee.definition
    if len(specialisation.parameters) != len(template.parameters):
        return False
    arguments = [as_argument(callee.bindings.get(parameter.name)) for parameter in template.template_parameters]
    template_scope = scope.inside(template, callee.bindings)
    special_scope = scope.inside(specialisation, {})
    written_arguments = special_scope.arguments(specialisation.specialises or "")
    comparisons = [typeset.same(*pair) for pair in zip(written_arguments, arguments, strict=False)]
    # The arguments that the specialisation does not write out show in the types of its parameters.
    for general, special in zip(template.parameters, specialisation.parameters, strict=True):
        if "".join(general.type.split()) != "".join(special.type.split()):
            general_type = template_scope.type(general.type)
            special_type = special_scope.type(special.type)
            if general_type and special_type:
                comparisons.append(typeset.same(general_type.plain, special_type.plain))
            else:
                comparisons.append(None)
    if all(comparisons) and len(comparisons) >= len(arguments):
        return True
    return False if False in comparisons else None


def _apply_specialisations(callee: Callee, specialisations: Sequence[Definition], scope: Scope) -> list[Callee]:
    """Replaces a template by the explicit specialisation that matches, or else adds those that may match."""
    template = callee.definition
    if not template.template:
        return [callee]
    possible = []
    for specialisation in specialisations:
        is_match = _matches_specialisation(callee, specialisation, scope)
        if is_match:
            return [callee._replace(definition=specialisation)]
        if is_match is None:
            possible.append(specialisation)
    doubt = callee.doubt
    if possible and not doubt:
        doubt = f"`{template.name}` has specialisations"
    return [Callee(function, callee.bindings, doubt) for function in (template, *possible)]


def _split_overloads(
    functions: list[tuple[Definition, list[Parameter]]], use: Use
) -> tuple[list[Definition], list[Definition]]:
    """Returns the overloads that accept the form of this use, and the explicit specialisations of templates."""
    specialisations = [function for function, _ in functions if function.template == "" and not function.is_generic]
    if not any(function.template for function, _ in functions):
        specialisations = []  # their template was not read, so they compete as overloads
    overloads = []
    for function, parameters in functions:
        if function in specialisations:
            continue
        if use.arguments is not None and not _accepts_argument_count(parameters, use.arguments):
            continue
        if use.template_arguments is not None and function.template is None:
            continue
        overloads.append(function)
    return overloads, specialisations


def _rank_arguments(
    arguments: Sequence[str], argument_types: Sequence[Type | None], callee_scope: Scope, scope: Scope
) -> list[Fit | None]:
    """Ranks each argument against its parameter. With a pack, every rank is unknown, and there is one more."""
    function = callee_scope.definition
    has_pack = any("..." in text for text in (*arguments, function.signature))
    fits: list[Fit | None] = []
    for argument, given, parameter in zip(arguments, argument_types, function.parameters, strict=False):
        if has_pack:
            fits.append(None)
        else:
            wanted = callee_scope.type(parameter.type) if given else None
            fits.append(_fit(argument, given, wanted, scope))
    if has_pack:
        fits.append(None)
    return fits


def resolve_overloads(
    lookup: LookupResult, use: Use, scope: Scope, argument_types: Sequence[Type | None] | None = None
) -> list[Callee]:
    """Returns the functions that a use may call, narrowed down as far as the types are known.

    If `argument_types` is given, it replaces the types of the use's arguments.
    """
    if len(lookup.definitions) > _MOST_OVERLOADS or not scope.take_step():
        doubt = f"`{use.name}` has too many declarations to tell apart"
        return [
            Callee(function, {}, doubt) for function in lookup.definitions if function.kind is DefinitionKind.FUNCTION
        ]
    functions = _distinct_functions(lookup, scope)
    overloads, specialisations = _split_overloads(functions, use)
    arguments = use.arguments or ()
    is_toolkit_name = not use.joint and use.name in catalog.for_part(catalog.Part.CORE).homes
    has_other_meanings = is_toolkit_name or any(definition.kind not in CALLABLE for definition in lookup.definitions)
    if argument_types is None:
        needs_types = len(overloads) > 1 or has_other_meanings or any(function.template for function in overloads)
        argument_types = [scope.type_of(argument) if needs_types else None for argument in arguments]
    explicit_arguments = scope.arguments(use.template_arguments or "")

    candidates = []
    for function in overloads:
        bindings = _bind_templates(function, lookup.bindings, explicit_arguments, argument_types, scope)
        callee_scope = scope.inside(function, bindings)
        fits = _rank_arguments(arguments, argument_types, callee_scope, scope)
        is_enabled = _is_enabled(function, callee_scope) if len(overloads) > 1 else True
        if Fit.NONE not in fits and is_enabled is not False:
            candidates.append(_Candidate(function, bindings, fits, bool(is_enabled)))
    if not candidates:
        if has_other_meanings or not lookup.is_sure:
            return []
        # The code is assumed to be well-formed, so the analysis must have rejected an overload wrongly.
        return [Callee(function, {}, f"no overload of `{use.name}` was seen to fit") for function, _ in functions]
    if use.arguments is not None:
        candidates = _best_candidates(candidates)

    first = candidates[0]
    is_exact = bool(arguments) and first.fits[0] is Fit.EXACT and not first.function.template
    may_lose_to_other_meaning = has_other_meanings and not is_exact
    if not lookup.is_sure or may_lose_to_other_meaning:
        doubt = f"`{use.name}` may name another function"
    elif len(candidates) > 1:
        doubt = f"`{use.name}` is overloaded"
    else:
        doubt = ""
    result = []
    for candidate in candidates:
        result += _apply_specialisations(Callee(candidate.function, candidate.bindings, doubt), specialisations, scope)
    return result


def _bind_templates(
    function: Definition,
    class_bindings: Bindings,
    explicit_arguments: Sequence[Argument],
    argument_types: Sequence[Type | None],
    scope: Scope,
) -> Bindings:
    """Binds the template parameters of a function and of its class, for one call."""
    owner = scope.program.owner(function)
    class_parameters = scope.program.template_parameters(owner) if owner else {}
    bindings = {name: class_bindings.get(name) for name in class_parameters}
    if not function.template:
        return bindings
    if function.qualifier and owner and owner.template:
        # A member that is defined outside its class declares the class's parameters again, perhaps under other names.
        names = [parameter.name for parameter in function.template_parameters]
        names_in_class = [parameter.name for parameter in owner.template_parameters]
        return bindings if names == names_in_class else {}
    return scope.bind(function, explicit_arguments, {**bindings, **_deduce(function, argument_types)})


def may_name_a_function(use: Use, scope: Scope) -> bool:
    """Returns False for a member that is not called, and for the name of a local or a parameter."""
    if use.joint in (".", "->"):
        return use.arguments is not None
    return bool(use.joint) or not scope.is_local_name(use.name)


def callees(use: Use, scope: Scope, object_type: Type | None = None) -> list[Callee]:
    """Returns the unit's functions that a use may refer to. Pass `object_type` if it is known already."""
    if not may_name_a_function(use, scope):
        return []
    lookup = look_up(use, scope, object_type)
    if not any(definition.kind in CALLABLE for definition in lookup.definitions):
        return []
    return resolve_overloads(lookup, use, scope)


def bind_arguments(callee: Callee, arguments: Sequence[str], scope: Scope, *, numbers_only: bool = False) -> Bindings:
    """Returns the callee's bindings with the values of the call's arguments added.

    Device calls are inlined, so a constant argument decides the callee's branches. With `numbers_only`, only the
    parameters of built-in types are bound.
    """
    function = callee.definition
    bindings = dict(callee.bindings)
    if any("..." in text for text in (*arguments, function.signature)):
        return bindings
    callee_scope = scope.inside(function, callee.bindings)
    is_inlined = "__noinline__" not in function.specifiers
    for index, parameter in enumerate(function.parameters):
        if not parameter.name:
            continue
        if numbers_only and not types.built_in(types.without_qualifiers(parameter.type)):
            continue
        value = scope.value(arguments[index]) if index < len(arguments) else callee_scope.value(parameter.default)
        if value:
            value = typeset.convert_value(value, callee_scope.type(parameter.type))
        bindings[parameter.name] = value if is_inlined else values.on_some_run(value)
    return bindings
