"""The types of expressions, for the few shapes in which they can be known for sure."""

from __future__ import annotations

import re

from kbuild.checking.analysis import integers, syntax
from kbuild.checking.analysis.reach import calls, values
from kbuild.checking.analysis.reach.calls import Callee, Use
from kbuild.checking.analysis.reach.definitions import Definition, Kind
from kbuild.checking.analysis.reach.expressions import (
    Call,
    Cast,
    Element,
    Infix,
    Literal,
    Member,
    Name,
    Node,
    Ternary,
    Unary,
)
from kbuild.checking.analysis.reach.scope import Found, Scope
from kbuild.checking.analysis.reach.typeset import Type
from kbuild.cuda import types

GEOMETRY = ("threadIdx", "blockIdx", "blockDim", "gridDim")
# The optimiser cannot see through these. The first kind gives the type of one of its arguments.
OPAQUE = re.compile(r"__shfl(?:_up|_down|_xor)?_sync|atomic[A-Z]\w+|__ld(?:g|c[agsv]|lu)|__reduce_\w+_sync")
_VECTOR = re.compile(r"(u?)(char|short|int|long|longlong|float|double)[1-4]")


def _use_of(name: str, arguments: tuple[str, ...] | None = None) -> Use:
    *qualifiers, last = syntax.split_qualified(name)
    word, angle, rest = last.partition("<")
    return Use(word.strip(), "::" if qualifiers else "", "::".join(qualifiers), rest[:-1] if angle else None, arguments)


def _variable_of(found: Found) -> Definition | None:
    meanings = [one for one in found.definitions if "extern" not in one.specifiers] or found.definitions
    is_one = found.is_sure and len(meanings) == 1 and meanings[0].kind in (Kind.VARIABLE, Kind.ENUMERATOR)
    return meanings[0] if is_one else None


def variable_named(name: str, scope: Scope) -> Scope | None:
    """The inside of the variable or the enumerator, not a local one, that this name means."""
    use = _use_of(name)
    found = scope.find(use.holder if use.joint else None, use.name)
    if variable := _variable_of(found):
        arguments = scope.arguments(use.template_arguments or "")
        return scope.inside(variable, scope.bind(variable, arguments, found.bindings))
    return None


def only_return(function: Definition, scope: Scope) -> tuple[int, str] | None:
    """The function's one `return`, if that stands in no branch."""
    program = scope.program
    returns = program.variables.uses(function, "return") if function.kind is Kind.FUNCTION else []
    if len(returns) != 1 or len(program.statements.around(function, returns[0])) > 1:
        return None
    return returns[0], program.text[returns[0] + len("return") : program.statements.end_of(returns[0]) - 1]


def callee_of(node: Call, scope: Scope) -> Callee | None:
    found: list[Callee] = []
    if isinstance(node.callee, Name):
        found = calls.callees(_use_of(node.callee.text, node.arguments), scope)
    elif isinstance(node.callee, Member) and (holder := type_of_node(node.callee.holder, scope)):
        found = calls.callees(_use_of(node.callee.name, node.arguments)._replace(joint="."), scope, holder)
    return found[0] if len(found) == 1 and not found[0].doubt else None


def is_foreign(name: str, scope: Scope) -> bool:
    """Is this the toolkit's or the language's name, and none of the unit's?"""
    word = syntax.last_name(name)
    return not scope.program.outline.named(word) and not scope.is_local_name(word)


def _type_of_name(name: str, scope: Scope) -> Type | None:
    if (body := scope.program.macro(name)) is not None:
        return scope.at(scope.position).type_of(body)
    if local := scope.local(name):
        there = scope.at(local.position)
        if "auto" not in local.type:
            return there.type(local.type)
        kind = there.type_of(local.initialiser or "") if "[" not in local.type else None
        if kind is None or "&" in local.type:
            return kind
        return (
            kind.plain.with_suffix("c" if "const" in local.type and "*" not in local.type else "")
            if not ("const" in local.type and "*" in local.type)
            else None
        )
    if parameter := scope.parameter(name):
        kind = scope.type(parameter.type)
        return kind.plain if kind and "[" in parameter.type and "&" not in parameter.type else kind
    if scope.is_template_parameter(name):
        declared = scope.program.template_parameters(scope.definition)[name]
        return None if declared.type in ("typename", "class") else scope.type(declared.type)
    if name == "warpSize":
        return Type("int")
    inner = variable_named(name, scope)
    return type_of_variable(inner) if inner else None


def type_of_variable(inner: Scope) -> Type | None:
    variable = inner.definition
    if variable.kind is Kind.ENUMERATOR:
        return (
            Type(variable.of_type.name, "", variable.of_type) if variable.of_type and not variable.is_generic else None
        )
    if variable.of_type:
        return (
            None
            if variable.is_generic
            else Type(
                variable.of_type.name,
                "*" * variable.head.count("*") + "[]" * variable.tail.count("["),
                variable.of_type,
            )
        )
    if "auto" in variable.specifiers:
        return inner.type_of(variable.signature)
    return inner.type(variable.head + variable.tail)


def _type_of_member(node: Member, scope: Scope) -> Type | None:
    if isinstance(node.holder, Name) and node.holder.text in GEOMETRY:
        return Type("unsigned int")
    holder = type_of_node(node.holder, scope)
    if holder is None or holder.is_pointer:
        return None
    if holder.is_built_in and node.name in ("x", "y", "z", "w"):
        vector = _VECTOR.match(holder.name)
        element = f"{'unsigned ' if vector[1] else ''}{vector[2]}".replace("longlong", "long long") if vector else ""
        return Type("signed char" if element == "char" else element or holder.name.removesuffix("2"), holder.suffix)
    instance = scope.instance(holder)
    found = scope.members(instance, node.name) if instance else None
    field = found and _variable_of(found)
    kind = type_of_variable(scope.inside(field, found.bindings)) if found and field else None
    if kind and holder.suffix.endswith("c"):
        return None if "[" in kind.suffix else kind.with_suffix("c")
    return kind


def _type_of_call(node: Call, scope: Scope) -> Type | None:
    name = node.callee.text if isinstance(node.callee, Name) else ""
    if name == "sizeof":
        return Type("unsigned long")
    if name and is_foreign(name, scope):
        if OPAQUE.fullmatch(name) and node.arguments:
            kind = scope.type_of(node.arguments[min(name.endswith("_sync"), len(node.arguments) - 1)])
            kind = kind and (kind if name.endswith("_sync") else kind.pointee)
            return kind.plain if kind and kind.is_built_in and (kind.size or 0) >= 4 else None
        built_in = types.built_in(name.removeprefix("make_")) or types.result_of(name)
        return Type(built_in) if built_in else None
    if name and (made := scope.type(name)) and (made.definition or made.is_built_in):
        return made
    callee = callee_of(node, scope)
    if callee is None:
        return None
    inner = scope.inside(callee.definition, callee.bindings)
    if "auto" not in callee.definition.specifiers:
        return inner.type(callee.definition.head.replace("constexpr", ""))
    only = only_return(callee.definition, scope) if "->" not in callee.definition.tail else None
    return inner.at(only[0]).type_of(only[1]) if only else None


def _type_of_binary(node: Infix, scope: Scope) -> Type | None:
    left, right = type_of_node(node.left, scope), type_of_node(node.right, scope)
    if left and left.is_pointer and node.symbol in "+-":
        return left.plain if node.symbol == "+" or (right and right.is_arithmetic) else None
    if not (left and right and left.is_arithmetic and right.is_arithmetic):
        return None
    if node.symbol in integers.COMPARISONS or node.symbol in ("&&", "||"):
        return Type("bool")
    return Type(values.common_kind(left.name, "int" if node.symbol in ("<<", ">>") else right.name))


def type_of_node(node: Node, scope: Scope) -> Type | None:
    match node:
        case Literal(text):
            kind = types.of_literal(text)
            return Type(kind) if kind else None
        case Name(text):
            return _type_of_name(text, scope)
        case Cast(spelled, _):
            return scope.type(spelled)
        case Element(holder, _):
            return (outer := type_of_node(holder, scope)) and outer.pointee
        case Member():
            return _type_of_member(node, scope)
        case Call():
            return _type_of_call(node, scope)
        case Infix():
            return _type_of_binary(node, scope)
        case Unary(symbol, operand) if inner := type_of_node(operand, scope):
            if symbol == "&":
                return inner.with_suffix("*")
            if inner.is_arithmetic:
                return Type("bool" if symbol == "!" else values.common_kind(inner.name, "int"))
        case Ternary(_, yes, no) if (first := type_of_node(yes, scope)) and (second := type_of_node(no, scope)):
            return first.plain if first.plain == second.plain else None
    return None
