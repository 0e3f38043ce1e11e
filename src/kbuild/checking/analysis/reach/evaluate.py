"""The values of expressions, for the few shapes in which they can be known for sure."""

from __future__ import annotations

import re

from kbuild.checking.analysis import integers, syntax
from kbuild.checking.analysis.reach import assignments, calls, expressions, typeset, values
from kbuild.checking.analysis.reach.definitions import Kind
from kbuild.checking.analysis.reach.expression_types import (
    GEOMETRY,
    OPAQUE,
    callee_of,
    is_foreign,
    only_return,
    type_of_node,
    type_of_variable,
    variable_named,
)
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
from kbuild.checking.analysis.reach.scope import Scope
from kbuild.checking.analysis.reach.typeset import Type
from kbuild.checking.analysis.reach.values import AGGREGATE, POINTER, Constant, Term, Value
from kbuild.cuda import types

_LAUNCH_BOUNDS = re.compile(r"__launch_bounds__\s*\(")
_SAME = re.compile(r"(?:[\w:]*::)?is_same(?:_v\s*<(.*)>|\s*<(.*)>\s*::\s*value)", re.S)
_VOTE = re.compile(r"__(?:all|any|ballot)_sync|__syncthreads_(?:and|or)|__isGlobal")


def _literal(text: str) -> Value:
    if text in ("nullptr", "NULL"):
        return Constant(0, POINTER)
    kind = types.of_literal(text)
    if kind in ("float", "double"):
        return Constant(float(text.rstrip("fF")), kind)
    number = int(text == "true") if kind == "bool" else integers.literal(text)
    return Constant(int(number), kind) if isinstance(number, int) and kind else None


def _geometry(name: str, axis: str, scope: Scope) -> Value:
    """Launch bounds tell the compiler how many threads there can be."""
    threads, function = 1024, scope.definition
    bounds = _LAUNCH_BOUNDS.search(
        scope.program.unmasked, syntax.skip_space_back(scope.program.text, function.start), function.body
    )
    if bounds or (not function.is_kernel and "__launch_bounds__" in scope.program.unmasked):
        unmasked = scope.program.unmasked
        first = (
            syntax.split_arguments(unmasked[bounds.end() : syntax.closing(unmasked, bounds.end() - 1)])
            if bounds
            else []
        )
        limit = scope.at(function.body).value(first[0]) if first else None
        threads = max(int(limit.number), 1) if isinstance(limit, Constant) else 32
    threads = min(threads, 64 if axis == "z" else 1024)
    choices = {"threadIdx": range(threads), "blockDim": range(threads, threads + 1), "blockIdx": range(65_535)}
    return values.free((name, axis), "unsigned int", choices.get(name, range(65_535, 65_536)), is_index=True)


def _value_of_name(name: str, scope: Scope) -> Value:
    if (body := scope.program.macro(name)) is not None:
        # A macro's body is text, so only one that holds together is a value.
        node = expressions.parse(body)
        is_whole = not isinstance(node, Infix) or (body.startswith("(") and syntax.closing(body, 0) == len(body) - 1)
        return _value(node, scope.at(scope.position)) if is_whole else None
    if (local := scope.local(name)) or scope.parameter(name):
        return assignments.value_of(name, local, scope)
    if scope.is_template_parameter(name):
        bound = scope.bindings.get(name)
        return bound if isinstance(bound, Constant) else None
    if (trait := _SAME.fullmatch(name)) and all(
        one.kind is Kind.USING for word in ("is_same", "is_same_v") for one in scope.program.outline.named(word)
    ):
        sides = scope.arguments(trait[1] or trait[2])
        alike = typeset.same(*sides) if len(sides) == 2 else None
        return None if alike is None else Constant(int(alike), "bool")
    inner = variable_named(name, scope)
    if inner is None:
        return None
    variable = inner.definition
    if variable.kind is Kind.ENUMERATOR:
        return values.binary("+", _constant(inner.value(variable.signature)), Constant(int(variable.tail)))
    kind = type_of_variable(inner)
    if not variable.specifiers & {"const", "constexpr"}:
        is_set_by_the_host = (
            variable.specifiers & {"__device__", "__constant__"} and "static" not in variable.specifiers
        )
        is_read_only = not assignments.is_written_anywhere(variable, scope)
        return (
            values.free(variable, kind.kind)
            if kind and is_set_by_the_host and is_read_only and not variable.is_anonymous
            else None
        )
    if variable.record and "static" not in variable.specifiers:
        return None
    value = _constant(
        inner.value(
            variable.signature.removeprefix("{").removesuffix("}")
            if variable.signature[:1] == "{"
            else variable.signature
        )
    )
    return value if "auto" in variable.specifiers else values.converted(value, kind and kind.kind)


def _constant(value: Value) -> Value:
    return value if isinstance(value, Constant) else None


def _loaded(node: Element | Member, scope: Scope) -> Value:
    """Memory behind a run-time pointer, and a member of a kernel's argument, may hold anything."""
    if isinstance(node, Member) and isinstance(node.holder, Name) and node.holder.text in GEOMETRY:
        return _geometry(node.holder.text, node.name, scope) if is_foreign(node.holder.text, scope) else None
    if isinstance(node, Element) and isinstance(node.holder, Name) and (local := scope.local(node.holder.text)):
        kind = type_of_node(node, scope) if "[" in local.type and "extern" not in local.type else None
        if kind:
            return assignments.element_of(node.holder.text, local, f"[{node.subscript}]", kind.kind, scope)
    root: Node = node
    while isinstance(root, Element | Member | Cast | Infix):
        root = root.operand if isinstance(root, Cast) else root.left if isinstance(root, Infix) else root.holder
    holder = _value(node.holder, scope)
    if (
        not isinstance(holder, Term)
        or not holder.inputs
        or holder.kind != (POINTER if isinstance(node, Element) else AGGREGATE)
    ):
        return None
    kind = type_of_node(node, scope)
    if kind is None or not isinstance(root, Name) or assignments.is_stored_to(root.text, scope):
        return None
    step = "".join(node.subscript.split()) if isinstance(node, Element) else node.name
    if isinstance(node, Element) and isinstance(index := scope.value(node.subscript), Constant):
        step = str(index.number)
    return values.free((tuple(holder.inputs), step), kind.kind)


def _value_of_call(node: Call, scope: Scope) -> Value:
    name = node.callee.text if isinstance(node.callee, Name) else ""
    if name == "sizeof" and len(node.arguments) == 1:
        kind = scope.type_of(node.arguments[0]) or scope.type(node.arguments[0])
        return Constant(kind.size, "unsigned long") if kind and kind.size else None
    word = name.removeprefix("::").removeprefix("std::")
    if name and is_foreign(word, scope):
        if OPAQUE.fullmatch(name):
            kind = type_of_node(node, scope)
            return values.free((scope.definition, scope.position, node), kind.kind, is_index=True) if kind else None
        if _VOTE.fullmatch(name) and node.arguments:
            # On some run all threads vote alike, and a run-time pointer is a global one.
            voted = values.on_some_run(scope.value(node.arguments[-1]))
            is_known = name != "__isGlobal" or (
                isinstance(voted, Term) and all(one.choices.stop > 2048 for one in voted.inputs)
            )
            if name == "__ballot_sync":
                return values.chosen(
                    voted, values.on_some_run(scope.value(node.arguments[0])), Constant(0, "unsigned int")
                )
            return values.converted(voted, "bool") if is_known else None
        if word in ("min", "max") and len(node.arguments) == 2:
            left, right = map(scope.value, node.arguments)
            return values.chosen(values.binary("<" if word == "min" else ">", left, right), left, right)
        if name == "__builtin_expect" and node.arguments:
            return scope.value(node.arguments[0])
    if name and len(node.arguments) == 1 and (made := scope.type(name)) and made.is_arithmetic:
        return values.converted(scope.value(node.arguments[0]), made.kind)
    callee = callee_of(node, scope)
    only = callee and only_return(callee.definition, scope)
    if not callee or not only:
        return None
    # Each call has asm outputs of its own.
    bindings = {**calls.with_arguments(callee, node.arguments, scope), assignments.CALL: Constant(scope.position)}
    value = scope.inside(callee.definition, bindings).at(only[0]).value(only[1])
    kind = type_of_node(node, scope) if value else None
    value = values.converted(value, kind and kind.kind)
    return values.on_some_run(value) if "__noinline__" in callee.definition.specifiers else value


def _value(node: Node, scope: Scope) -> Value:
    match node:
        case Literal(text):
            return _literal(text)
        case Name(text):
            return _value_of_name(text, scope)
        case Cast(spelled, operand):
            kind = scope.type(spelled) if "&" not in spelled else None
            return values.converted(_value(operand, scope), kind.kind) if kind else None
        case Element() | Member():
            return _loaded(node, scope)
        case Call():
            return _value_of_call(node, scope)
        case Unary(symbol, operand):
            return None if symbol == "&" else values.unary(symbol, _value(operand, scope))
        case Infix(symbol, left, right):
            first = _value(left, scope)
            if first is None and symbol not in ("&&", "||"):
                return None
            if first and first.kind == POINTER and symbol in "+-":
                return _moved(first, symbol, node, scope)
            return values.binary(symbol, first, _value(right, scope))
        case Ternary(condition, yes, no):
            return values.chosen(_value(condition, scope), _value(yes, scope), _value(no, scope))
    return None


def _moved(pointer: Value, symbol: str, node: Infix, scope: Scope) -> Value:
    """Pointer arithmetic. With a distance that is not known, the result still points to run-time memory."""
    kind, distance = type_of_node(node.left, scope), _value(node.right, scope)
    size = kind and kind.pointee and kind.pointee.size
    if size and distance and distance.kind != POINTER:
        return values.binary(symbol, pointer, values.binary("*", values.converted(distance, "long"), Constant(size)))
    is_offset = symbol == "+" and isinstance(pointer, Term)
    return Term(POINTER, lambda _: None, [pointer]) if is_offset else None


def value(scope: Scope, expression: str) -> Value:
    return _value(expressions.parse(expression), scope)


def type_of(scope: Scope, expression: str) -> Type | None:
    return type_of_node(expressions.parse(expression), scope)
