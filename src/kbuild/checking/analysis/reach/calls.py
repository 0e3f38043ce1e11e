"""Works out which of a unit's functions a name in some code refers to, and with what arguments."""

from __future__ import annotations

import functools
import re
from collections.abc import Sequence
from typing import NamedTuple

from kbuild.checking.analysis import syntax
from kbuild.checking.analysis.reach import typeset, values
from kbuild.checking.analysis.reach.definitions import CALLABLE, Definition, Kind, Parameter
from kbuild.checking.analysis.reach.program import same_parameters
from kbuild.checking.analysis.reach.scope import Found, Instance, Scope
from kbuild.checking.analysis.reach.typeset import Argument, Bindings, Fit, Type
from kbuild.cuda import catalog, types
from kbuild.project.sources.text import words

NULLS = ("0", "NULL", "nullptr")
_MOST_OVERLOADS = 64
_ENABLE_IF = re.compile(r"\benable_if(?:_t)?\s*<")
_OVERRIDES = re.compile(r"\b(?:override|final)\b")
_REQUIRES = re.compile(r"\brequires\s*\(")
_CONSTRAINED = re.compile(r"\b(?:requires|decltype|enable_if\w*)\b|::\s*type\b|_t\s*<")


class Use(NamedTuple):
    """A name with what is written around it."""

    name: str
    joint: str = ""  # ".", "->" or "::"
    holder: str = ""  # what precedes the joint
    template_arguments: str | None = None
    arguments: Sequence[str] | None = None  # None if it is not called
    end: int = 0


class Callee(NamedTuple):
    definition: Definition  # a prototype, if the unit has no body for it
    bindings: Bindings
    doubt: str = ""


class _Candidate(NamedTuple):
    function: Definition
    bindings: Bindings
    fits: list[Fit | None]
    is_enabled: bool  # surely not removed by SFINAE or a constraint


def use_at(text: str, position: int, name: str) -> Use:
    word, word_start = syntax.name_before(text, position)
    before = syntax.skip_space_back(text, word_start if word == "template" else position)
    joint = next((joint for joint in (".", "->", "::") if text.endswith(joint, 0, before)), "")
    holder = text[syntax.postfix_before(text, before - len(joint)) : before - len(joint)].strip() if joint else ""
    after, template_arguments, arguments = syntax.skip_space(text, position + len(name)), None, None
    if text.startswith("<", after) and not text.startswith("<<", after):
        closer = syntax.closing_angle(text, after)
        if closer is not None:
            template_arguments, after = text[after + 1 : closer], syntax.skip_space(text, closer + 1)
    if text.startswith("<<<", after) and (launch_end := text.find(">>>", after, after + 2000)) >= 0:
        after = syntax.skip_space(text, launch_end + 3)
    if text.startswith("(", after):
        closer = syntax.closing(text, after)
        arguments, after = syntax.split_arguments(text[after + 1 : closer]), closer + 1
    return Use(name, joint, holder, template_arguments, arguments, after)


def object_of(use: Use, scope: Scope) -> Type | None:
    """The type of the object before `.` or `->`."""
    kind = scope.type_of(use.holder)
    return kind and (kind.pointee if use.joint == "->" else kind)


def in_view(use: Use, scope: Scope, holder: Type | None = None) -> Found:
    """What the name may mean. `holder` is the object's type, where the caller knows that."""
    found = _looked_up(use, scope, holder)
    is_virtual = any("virtual" in one.specifiers or _OVERRIDES.search(one.tail) for one in found.definitions)
    return scope.anything(use.name) if is_virtual else found


def _looked_up(use: Use, scope: Scope, holder: Type | None) -> Found:
    if use.joint in (".", "->"):
        owner = scope.program.owner(scope.definition)
        instance = scope.instance(holder or object_of(use, scope))
        if use.holder == "this" and owner:
            instance = Instance(owner, scope.bindings)
        found = scope.members(instance, use.name) if instance else scope.anything(use.name)
        members = filter(scope.program.namespaces.is_member, found.definitions)
        return found._replace(definitions=list(members))
    found = scope.find(use.holder if use.joint else None, use.name)
    spaces = scope.program.namespaces
    if use.joint or not use.arguments or (found.is_sure and any(map(spaces.is_member, found.definitions))):
        return found
    # Lookup by the arguments' types finds functions of other namespaces, and those that are declared later.
    seen = [one for one in found.definitions if one.start <= scope.position and found.is_sure]
    others = [
        one
        for one in spaces.free(use.name)
        if one.kind in CALLABLE and one not in seen and not any(_is_twin(one, known, scope) for known in seen)
    ]
    others = [one for one in others if one.template != "" or one not in found.definitions]
    if not others or not found.is_sure:
        return found
    if all(
        (kind := scope.type_of(text)) and not kind.definition and types.is_arithmetic(kind.name)
        for text in use.arguments
    ):
        return found._replace(definitions=[one for one in found.definitions if one not in others])
    return Found(list(dict.fromkeys((*found.definitions, *others))), {}, False)


def _is_twin(one: Definition, other: Definition, scope: Scope) -> bool:
    """Do these declare one function?"""
    if other.kind not in CALLABLE or Kind.PROTOTYPE not in (one.kind, other.kind) or not same_parameters(one, other):
        return False
    own = [
        len(f.template_parameters) - len(o.template_parameters if f.qualifier and (o := scope.program.owner(f)) else ())
        for f in (one, other)
    ]
    spaces = scope.program.namespaces
    is_alike = (
        own[0] == own[1] and one.specialises == other.specialises and ("const" in one.tail) == ("const" in other.tail)
    )
    return is_alike and spaces.of(one) == spaces.of(other)


def _functions(found: Found, scope: Scope) -> list[tuple[Definition, list[Parameter]]]:
    """Each function once, with the default arguments of all its declarations."""
    declared = [one for one in found.definitions if one.kind in CALLABLE]
    result: list[tuple[Definition, list[Parameter]]] = []
    for function in sorted(declared, key=lambda one: one.kind is Kind.PROTOTYPE):
        twin = next((listed for other, listed in result if _is_twin(function, other, scope)), None)
        if twin is None:
            result.append((function, list(function.parameters)))
        else:
            twin[:] = [
                one._replace(default=one.default or other.default)
                for one, other in zip(twin, function.parameters, strict=True)
            ]
    return result


def _takes(parameters: Sequence[Parameter], arguments: Sequence[str]) -> bool:
    if any("..." in text for text in (*arguments, *(parameter.type for parameter in parameters))):
        return True
    return sum(not parameter.default for parameter in parameters) <= len(arguments) <= len(parameters)


def _deduced(function: Definition, given: Sequence[Type | None]) -> dict[str, Argument]:
    own = {parameter.name for parameter in function.template_parameters}
    result: dict[str, Argument] = {}
    for parameter, kind in zip(function.parameters, given, strict=False):
        if not (named := own.intersection(syntax.NAME.findall(parameter.type))):
            continue
        pattern = types.without_qualifiers(parameter.type)
        found: dict[str, Argument] = dict.fromkeys(named)
        if kind and "&&" not in parameter.type and "..." not in parameter.type:
            is_const = "const" in words(parameter.type)
            if pattern in own:
                keeps_qualifiers = "&" in parameter.type and (not is_const or "[" in kind.suffix)
                found[pattern] = kind if keeps_qualifiers else kind.plain
            elif pattern[:-1] in own and pattern.endswith("*") and (pointee := kind.pointee):
                points_to_const = "const" in words(parameter.type.partition("*")[0])
                found[pattern[:-1]] = pointee.plain if points_to_const and "[" not in pointee.suffix else pointee
            elif kind.definition and pattern.startswith(f"{kind.name}<") and pattern.endswith(">"):
                inner = zip(syntax.split_arguments(pattern[len(kind.name) + 1 : -1]), kind.arguments, strict=False)
                found.update((name, argument) for name, argument in inner if name in own)
        result.update((name, bound) for name, bound in found.items() if result.get(name) is None)
    return result


@functools.lru_cache(maxsize=1 << 12)
def _constraints(header: str) -> tuple[list[str], bool]:
    """The conditions in a function's header, and whether it may have others."""
    conditions = [
        next(iter(syntax.split_arguments(header[match.end() : syntax.closing_angle(header, match.end() - 1)])), "")
        for match in _ENABLE_IF.finditer(header)
    ]
    for match in _REQUIRES.finditer(header):
        closer = syntax.closing(header, match.end() - 1)
        is_whole = not re.match(r"\s*(?:&&|\|\||and\b|or\b)", header[closer + 1 :])
        conditions.append(header[match.end() : closer] if is_whole else "")
    return conditions, _CONSTRAINED.search(header) is not None


def _is_enabled(function: Definition, inner: Scope) -> bool | None:
    conditions, is_constrained = _constraints(inner.program.text[function.start : function.body])
    results = [values.converted(inner.value(condition), "bool") for condition in conditions]
    if values.FALSE in results:
        return False
    if results:
        return all(result == values.TRUE for result in results) or None
    kinds = (parameter.type for parameter in function.template_parameters if inner.type(parameter.type) is None)
    has_concept = any(kind not in ("typename", "class", "auto") for kind in kinds)
    return None if function.template and (has_concept or is_constrained) else True


def _fit(text: str, given: Type | None, wanted: Type | None, scope: Scope) -> Fit | None:
    result = typeset.fit(given, wanted, is_null=text in NULLS)
    if result is not None or given is None or wanted is None or given.is_pointer or wanted.is_pointer:
        return result
    # Tags: classes with no bases and no functions convert to nothing else.
    for kind in (given, wanted):
        instance = scope.instance(kind)
        members = scope.program.outline.members(instance.record) if instance else []
        if not kind.is_built_in and (
            not instance or instance.record.signature or any(one.kind in CALLABLE for one in members)
        ):
            return None
    return Fit.NONE if typeset.same(given.plain, wanted.plain) is False else None


def _beats(winner: _Candidate, rival: _Candidate) -> bool:
    """It fits exactly wherever their parameters differ, and the rival surely does not, or is only a template."""
    are_plain = not winner.function.template and not rival.function.template
    is_better = bool(rival.function.template) and not winner.function.template and "&" not in rival.function.signature
    rows = zip(winner.fits, rival.fits, winner.function.parameters, rival.function.parameters, strict=False)
    for ours, theirs, one, other in rows:
        if ours is not Fit.EXACT and not (are_plain and one.type.split() == other.type.split()):
            return False
        is_better = is_better or (ours is Fit.EXACT and theirs is not None and theirs < ours)
    return is_better and winner.is_enabled and len(winner.fits) == len(rival.fits)


def _best(candidates: list[_Candidate]) -> list[_Candidate]:
    winners = [one for one in candidates if all(one is rival or _beats(one, rival) for rival in candidates)]
    return winners or candidates


def _specialised(callee: Callee, specials: Sequence[Definition], scope: Scope) -> list[Callee]:
    """An explicit specialisation that fits replaces its template."""
    template = callee.definition
    arguments = [
        one if isinstance(one := callee.bindings.get(p.name), Type | values.Constant) else None
        for p in template.template_parameters
    ]
    unclear = []
    if template.template:
        for special in specials:
            if len(special.parameters) != len(template.parameters):
                continue
            ours, theirs = scope.inside(template, callee.bindings), scope.inside(special, {})
            written = theirs.arguments(special.specialises or "")
            alike = [typeset.same(*pair) for pair in zip(written, arguments, strict=False)]
            for general, own in zip(template.parameters, special.parameters, strict=True):
                if "".join(general.type.split()) != "".join(own.type.split()):
                    kinds = (ours.type(general.type), theirs.type(own.type))
                    alike.append(typeset.same(*(kind and kind.plain for kind in kinds)))
            if all(alike) and (len(written) == len(arguments) or len(alike) >= len(arguments)):
                return [callee._replace(definition=special)]
            if False not in alike:
                unclear.append(special)
    doubt = callee.doubt or (f"`{template.name}` has specialisations" if unclear else "")
    return [Callee(one, callee.bindings, doubt) for one in (template, *unclear)]


def choose(found: Found, use: Use, scope: Scope, given: Sequence[Type | None] | None = None) -> list[Callee]:
    """Overload resolution, as far as the types are known. `given` stands for the types of the arguments."""
    if len(found.definitions) > _MOST_OVERLOADS or scope.is_spent():
        doubt = f"`{use.name}` has too many declarations to tell apart"
        return [Callee(one, {}, doubt) for one in found.definitions if one.kind is Kind.FUNCTION]
    functions = _functions(found, scope)
    specials = [function for function, _ in functions if function.template == "" and not function.is_generic]
    general = [pair for pair in functions if pair[0] not in specials]
    if not any(function.template for function, _ in general):
        general, specials = functions, []
    arguments = use.arguments or ()
    general = [pair for pair in general if use.arguments is None or _takes(pair[1], arguments)]
    general = [pair for pair in general if use.template_arguments is None or pair[0].template is not None]
    is_toolkits_too = not use.joint and use.name in catalog.of(catalog.Part.CORE).homes
    is_shared = is_toolkits_too or any(one.kind not in CALLABLE for one in found.definitions)
    if given is None:
        needs_types = len(general) > 1 or is_shared or any(function.template for function, _ in general)
        given = [scope.type_of(text) if needs_types else None for text in arguments]
    explicit = scope.arguments(use.template_arguments or "")
    candidates = []
    for function, _ in general:
        bindings = _bound(function, found.bindings, explicit, given, scope)
        inner = scope.inside(function, bindings)
        has_pack = any("..." in text for text in (*arguments, function.signature))
        pairs = zip(arguments, given, function.parameters, strict=False)
        fits = [
            None if has_pack else _fit(text, kind, kind and inner.type(one.type), scope) for text, kind, one in pairs
        ]
        is_enabled = _is_enabled(function, inner) if len(general) > 1 else True
        if Fit.NONE not in fits and is_enabled is not False:
            candidates.append(_Candidate(function, bindings, [*fits, None] if has_pack else fits, bool(is_enabled)))
    if not candidates and not is_shared:
        # The code is taken to be well-formed, so it is our reading that is wrong.
        return [
            Callee(one, {}, f"no overload of `{use.name}` was seen to fit") for one, _ in functions if found.is_sure
        ]
    candidates = _best(candidates) if use.arguments is not None else candidates
    doubt = f"`{use.name}` is overloaded" if len(candidates) > 1 else ""
    is_exact = (
        bool(candidates)
        and bool(arguments)
        and candidates[0].fits[0] is Fit.EXACT
        and not candidates[0].function.template
    )
    if not found.is_sure or (is_shared and not is_exact):
        doubt = f"`{use.name}` may name another function"
    return [
        callee
        for one in candidates
        for callee in _specialised(Callee(one.function, one.bindings, doubt), specials, scope)
    ]


def _bound(
    function: Definition, of_class: Bindings, explicit: Sequence[Argument], given: Sequence[Type | None], scope: Scope
) -> Bindings:
    owner = scope.program.owner(function)
    known = {name: of_class.get(name) for name in (scope.program.template_parameters(owner) if owner else ())}
    if not function.template:
        return known
    if function.qualifier and owner and owner.template:
        # Outside its class, a member names the class's parameters again, perhaps otherwise.
        names = [one.name for one in function.template_parameters]
        return known if names == [one.name for one in owner.template_parameters] else {}
    return scope.bind(function, explicit, {**known, **_deduced(function, given)})


def may_name_a_function(use: Use, scope: Scope) -> bool:
    return (
        use.arguments is not None if use.joint in (".", "->") else bool(use.joint) or not scope.is_local_name(use.name)
    )


def callees(use: Use, scope: Scope, holder: Type | None = None) -> list[Callee]:
    if not may_name_a_function(use, scope):
        return []
    found = in_view(use, scope, holder)
    return choose(found, use, scope) if any(one.kind in CALLABLE for one in found.definitions) else []


def with_arguments(callee: Callee, arguments: Sequence[str], scope: Scope, *, numbers_only: bool = False) -> Bindings:
    """Device calls are inlined, so a constant argument decides the callee's branches."""
    function, bindings = callee.definition, dict(callee.bindings)
    if any("..." in text for text in (*arguments, function.signature)):
        return bindings
    inner = scope.inside(function, callee.bindings)
    is_inlined = "__noinline__" not in function.specifiers
    for index, parameter in enumerate(function.parameters):
        is_number = types.built_in(types.without_qualifiers(parameter.type))
        if parameter.name and (is_number or not numbers_only):
            value = scope.value(arguments[index]) if index < len(arguments) else inner.value(parameter.default)
            kind = inner.type(parameter.type) if value else None
            value = values.converted(value, kind and kind.kind)
            bindings[parameter.name] = value if is_inlined else values.on_some_run(value)
    return bindings
