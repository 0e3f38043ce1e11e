"""Works out which of a unit's functions a name in some code refers to, and with what arguments."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple

from kbuild.analysis import syntax
from kbuild.analysis.expression import RUNTIME, UNKNOWN, Value
from kbuild.analysis.semantics import Bindings, Scope
from kbuild.analysis.structure import Definition
from kbuild.cuda import names, types

_ENABLE_IF = re.compile(r"\benable_if(?:_t)?\s*<")


class Use(NamedTuple):
    """A name with what is written around it."""

    name: str
    joint: str  # ".", "->", "::" or ""
    holder: str  # what precedes the joint
    template_arguments: str | None
    arguments: list[str] | None  # None if it is not called
    end: int


class Callee(NamedTuple):
    definition: Definition
    bindings: Bindings
    doubt: str = ""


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


def conversion(given: str | None, wanted: str | None) -> int | None:
    """2: the same type. 1: it may convert. 0: it cannot. None: one of the types is not known."""
    if given is None or wanted is None:
        return None
    if given == wanted:
        return 2
    if given.endswith("*") and wanted.endswith("*"):
        return int(wanted == "void*" or not (types.built_in(given[:-1]) or types.built_in(wanted[:-1])))
    scalars = [types.is_arithmetic(kind) or kind in ("__half", "__nv_bfloat16") for kind in (given, wanted)]
    plain = all(kind.endswith("*") or types.built_in(kind) for kind in (given, wanted))
    return int(all(scalars) or not plain or wanted == "bool" or given == "int")


def _takes(function: Definition, count: int, scope: Scope) -> bool:
    parameters = function.parameters
    if parameters and "..." in parameters[-1].type:
        return count >= len(parameters) - 1
    declarations = [function, *scope.program.structure.of_kind(function.name, "prototype")]
    alike = [other.parameters for other in declarations if len(other.parameters) == len(parameters)]
    return min(sum(not one.default for one in listed) for listed in alike) <= count <= len(parameters)


def _deduced(function: Definition, given: Sequence[str | None]) -> Bindings:
    own = {parameter.name for parameter in function.template_parameters}
    result: dict[str, Value | str] = {}
    for parameter, kind in zip(function.parameters, given, strict=False):
        pattern = types.without_qualifiers(parameter.type)
        base = pattern.rstrip("*")
        if base in own:
            fits = kind and kind.endswith(pattern[len(base) :])
            result.setdefault(base, kind[: len(kind) - len(pattern) + len(base)] if kind and fits else UNKNOWN)
        else:
            result.update(dict.fromkeys(own.intersection(syntax.NAME.findall(pattern)) - result.keys(), UNKNOWN))
    return result


def _is_disabled(function: Definition, inner: Scope) -> bool:
    header = inner.program.text[function.start : function.body]
    for match in _ENABLE_IF.finditer(header):
        closer = syntax.closing_angle(header, match.end() - 1)
        if inner.value(next(iter(syntax.split_arguments(header[match.end() : closer])), "")) == 0:
            return True
    constraint = re.search(r"\brequires\s*\(", header)
    return bool(
        constraint and inner.value(header[constraint.end() : syntax.closing(header, constraint.end() - 1)]) == 0
    )


def _members(holder: tuple[Definition, Bindings], name: str, scope: Scope) -> list[Callee] | None:
    """The members of this name in the class or its bases; None if a base is not known."""
    record, bindings = holder
    if any(member.name == name for member in record.members):
        return [
            Callee(member, bindings) for member in record.members if member.name == name and member.kind == "function"
        ]
    found: list[Callee] = []
    for base in syntax.split_arguments(re.sub(r"\b(?:public|private|protected|virtual)\b", "", record.signature)):
        inner = scope.inside(record, bindings)
        parent = inner.instance(inner.type(base))
        inherited = _members(parent, name, inner) if parent else None
        if inherited is None:
            return None
        found += inherited
    return found


def _in_view(use: Use, scope: Scope) -> tuple[list[Callee], bool]:
    """The functions that name lookup may find, and whether we are sure that it finds these."""
    structure = scope.program.structure
    functions = structure.of_kind(use.name, "function")
    # A template that is only declared still stands between a call and its specialisations.
    if all(not function.template for function in functions):
        functions = (
            functions + [prototype for prototype in structure.of_kind(use.name, "prototype") if prototype.template][:1]
        )
    free = [Callee(function, {}) for function in functions if not function.owner]
    members = [Callee(function, {}) for function in functions if function.owner]
    owner = scope.definition.owner
    if use.joint == "::" and not use.holder:
        return free, True
    if use.joint and use.holder != "this":
        kind = scope.type(use.holder) if use.joint == "::" else scope.type_of(use.holder)
        if (holder := scope.instance((kind or "").rstrip("*"))) and (
            found := _members(holder, use.name, scope)
        ) is not None:
            return found, True
        last = re.sub(r"<.*", "", use.holder, flags=re.S).split("::")[-1].strip()
        if use.joint == "::" and last in structure.namespaces:
            return [callee for callee in free if last in callee.definition.scope], True
        if use.joint == "::" and structure.of_kind(last, "record"):
            return [c for c in members if c.definition.owner and c.definition.owner.name == last] or members, False
        is_ours = last in structure.named or scope.is_template_parameter(last) or scope.local(last) or "<" in use.holder
        if use.joint == "::" and not is_ours:
            return [], True
        return members + (free if use.joint == "::" else []), False
    if owner:
        found = _members((owner, scope.bindings), use.name, scope)
        if found or (found is None and members):
            return found or members + free, bool(found)
        if owner.owner:
            free += [callee for callee in members if callee.definition.owner is owner.owner]
    return free, True


def callees(use: Use, scope: Scope) -> list[Callee]:
    if not use.joint and (scope.local(use.name) or scope.parameter(use.name)):
        return []
    if use.joint in (".", "->") and use.arguments is None:
        return []
    candidates, sure = _in_view(use, scope)
    chosen = choose(candidates, use, scope)
    # The toolkit may have the overload that is meant.
    if chosen and not use.joint and not chosen[0].definition.owner and names.is_device_function(use.name):
        given = [scope.type_of(argument) for argument in use.arguments or ()]
        wanted = [scope.type(parameter.type) for parameter in chosen[0].definition.parameters]
        sure = sure and bool(given) and conversion(given[0], next(iter(wanted), None)) == 2
    return chosen if sure else [callee._replace(doubt=f"`{use.name}` may name another function") for callee in chosen]


def choose(candidates: Sequence[Callee], use: Use, scope: Scope) -> list[Callee]:
    """Overload resolution, as far as the types are known."""
    arguments = use.arguments
    explicit = scope.arguments(use.template_arguments or "")
    fitting = [c for c in candidates if arguments is None or _takes(c.definition, len(arguments), scope)]
    if use.template_arguments is not None:
        fitting = [callee for callee in fitting if callee.definition.template is not None]
    needs_types = len(fitting) > 1 or any(callee.definition.template for callee in fitting)
    given = [
        scope.type_of(text) if needs_types or names.is_device_function(use.name) else None for text in arguments or ()
    ]
    ranked: list[tuple[Callee, list[int | None]]] = []
    for function, bindings, _ in fitting:
        bindings = {**bindings, **scope.bind(function, explicit, _deduced(function, given))}
        inner = scope.inside(function, bindings)
        ranks = [conversion(kind, inner.type(one.type)) for kind, one in zip(given, function.parameters, strict=False)]
        if 0 not in ranks and not (len(fitting) > 1 and _is_disabled(function, inner)):
            ranked.append((Callee(function, bindings), ranks))
    ranked = _most_special(ranked, scope)
    if len(ranked) > 1 and arguments:
        differing = [n for n in range(len(arguments)) if len({_spelling(c.definition, n) for c, _ in ranked}) > 1]
        exact = [item for item in ranked if differing and all(item[1][n : n + 1] == [2] for n in differing)]
        plain = [item for item in exact if not item[0].definition.template]
        if plain or (exact and all(None not in [ranks[n] for n in differing if n < len(ranks)] for _, ranks in ranked)):
            ranked = plain or exact
    doubt = f"`{use.name}` is overloaded" if len(ranked) > 1 else ""
    return [_with_values(callee, arguments, scope)._replace(doubt=doubt) for callee, _ in ranked]


def _spelling(function: Definition, index: int) -> str:
    return types.without_qualifiers(function.parameters[index].type) if index < len(function.parameters) else ""


def _most_special(ranked: list[tuple[Callee, list[int | None]]], scope: Scope) -> list[tuple[Callee, list[int | None]]]:
    """An explicit specialisation that fits replaces its template, and one that does not is no candidate."""
    special = [item for item in ranked if item[0].definition.template == "" and item[0].definition.specialises]
    general = [item for item in ranked if item not in special]
    name = special[0][0].definition.name if special else ""
    primaries = [d for d in scope.program.structure.of_kind(name, "function", "prototype") if d.template]
    bound = next((callee.bindings for callee, _ in general if callee.definition.template), None)
    if bound is None or not primaries:
        return ranked
    arguments = [bound.get(parameter.name, UNKNOWN) for parameter in primaries[-1].template_parameters]
    fits = [(item, scope.specialisation(item[0].definition, arguments)) for item in special]
    certain = [item for item, fit in fits if fit is not None and fit is not False]
    return certain or general + [item for item, fit in fits if fit is None]


def _with_values(callee: Callee, arguments: list[str] | None, scope: Scope) -> Callee:
    """Device calls are inlined, so a constant argument decides the callee's branches."""
    function, bindings = callee.definition, dict(callee.bindings)
    for index, parameter in enumerate(function.parameters if arguments is not None and not function.is_kernel else ()):
        if parameter.name and "*" not in parameter.type and arguments is not None:
            value = scope.value(arguments[index] if index < len(arguments) else parameter.default)
            if value is not RUNTIME:
                bindings[parameter.name] = value
    return callee._replace(bindings=bindings)
