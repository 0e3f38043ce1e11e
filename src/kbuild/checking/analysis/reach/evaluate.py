"""Evaluates expressions, in the few forms whose value can be known for certain. Any other gives None."""

from __future__ import annotations

import re

from kbuild.checking.analysis import integers, syntax
from kbuild.checking.analysis.reach import assignments, calls, expressions, typeset, values
from kbuild.checking.analysis.reach.definitions import Definition, DefinitionKind
from kbuild.checking.analysis.reach.expression_types import (
    GEOMETRY,
    OPAQUE,
    callee_of,
    is_external,
    sole_return,
    type_of_node,
    type_of_variable,
    variable_scope,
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
_IS_SAME = re.compile(r"(?:[\w:]*::)?is_same(?:_v\s*<(.*)>|\s*<(.*)>\s*::\s*value)", re.S)
_VOTE = re.compile(r"__(?:all|any|ballot)_sync|__syncthreads_(?:and|or)|__isGlobal")
_MOST_THREADS = 1024
_MOST_THREADS_IN_Z = 64
_THREADS_UNDER_UNKNOWN_BOUNDS = 32
_MOST_BLOCKS = 65_535
# An address of shared memory is modelled as a number below this one. See `assignments`.
_SHARED_ADDRESS_LIMIT = 2048


def _value_of_literal(text: str) -> Value:
    if text in ("nullptr", "NULL"):
        return Constant(0, POINTER)
    kind = types.literal_type(text)
    if kind in ("float", "double"):
        return Constant(float(text.rstrip("fF")), kind)
    number = int(text == "true") if kind == "bool" else integers.literal(text)
    return Constant(int(number), kind) if isinstance(number, int) and kind else None


def _threads_per_block(scope: Scope) -> int:
    """Returns how many threads a block can certainly have. `__launch_bounds__` tells the compiler of a limit."""
    function = scope.definition
    unmasked = scope.program.unmasked
    start = syntax.skip_space_back(scope.program.text, function.start)
    bounds = _LAUNCH_BOUNDS.search(unmasked, start, function.body)
    if bounds is None:
        may_inherit_bounds = not function.is_kernel and "__launch_bounds__" in unmasked
        return _THREADS_UNDER_UNKNOWN_BOUNDS if may_inherit_bounds else _MOST_THREADS
    arguments = syntax.split_arguments(unmasked[bounds.end() : syntax.closing(unmasked, bounds.end() - 1)])
    limit = scope.at(function.body).value(arguments[0]) if arguments else None
    return max(int(limit.number), 1) if isinstance(limit, Constant) else _THREADS_UNDER_UNKNOWN_BOUNDS


def _value_of_geometry(name: str, axis: str, scope: Scope) -> Value:
    """Evaluates `threadIdx.x` and the like, for the largest launch that is certain to be allowed."""
    threads = min(_threads_per_block(scope), _MOST_THREADS_IN_Z if axis == "z" else _MOST_THREADS)
    count = threads if name in ("threadIdx", "blockDim") else _MOST_BLOCKS
    choices = range(count) if name in ("threadIdx", "blockIdx") else range(count, count + 1)
    return values.run_time_input((name, axis), "unsigned int", choices, is_index=True)


def _value_of_name(name: str, scope: Scope) -> Value:
    if (body := scope.program.macro(name)) is not None:
        node = expressions.parse(body)
        # A macro's body is pasted as text, so the operators around it could split an `a + b` without parentheses.
        if isinstance(node, Infix) and not _is_parenthesised(body):
            return None
        return _value_of_node(node, scope.at(scope.position))
    local = scope.local(name)
    if local or scope.parameter(name):
        return assignments.value_of(name, local, scope)
    if scope.is_template_parameter(name):
        argument = scope.bindings.get(name)
        return argument if isinstance(argument, Constant) else None
    if (trait := _IS_SAME.fullmatch(name)) and not _declares_is_same(scope):
        sides = scope.arguments(trait[1] or trait[2] or "")
        is_same = typeset.same(*sides) if len(sides) == 2 else None
        return None if is_same is None else Constant(int(is_same), "bool")
    declaration_scope = variable_scope(name, scope)
    if declaration_scope is None:
        return None
    variable = declaration_scope.definition
    if variable.kind is DefinitionKind.ENUMERATOR:
        base = _constant_or_none(declaration_scope.value(variable.signature))
        return values.binary("+", base, Constant(int(variable.tail)))
    declared_type = type_of_variable(declaration_scope)
    if variable.specifiers.isdisjoint(("const", "constexpr")):
        return _value_of_mutable_global(variable, declared_type, scope)
    if variable.record and "static" not in variable.specifiers:
        return None
    initialiser = variable.signature
    if initialiser.startswith("{"):
        initialiser = initialiser[1:].removesuffix("}")
    constant = _constant_or_none(declaration_scope.value(initialiser))
    return constant if "auto" in variable.specifiers else typeset.convert_value(constant, declared_type)


def _is_parenthesised(text: str) -> bool:
    return text.startswith("(") and syntax.closing(text, 0) == len(text) - 1


def _declares_is_same(scope: Scope) -> bool:
    """Tells whether the unit has an `is_same` of its own, which may differ from the standard one."""
    for name in ("is_same", "is_same_v"):
        if any(definition.kind is not DefinitionKind.USING for definition in scope.program.outline.named(name)):
            return True
    return False


def _value_of_mutable_global(variable: Definition, declared_type: Type | None, scope: Scope) -> Value:
    """Evaluates a variable that is not const. It is a run-time input if the host can set it and no device code does."""
    is_on_device = not variable.specifiers.isdisjoint(("__device__", "__constant__"))
    has_external_linkage = "static" not in variable.specifiers and not variable.is_anonymous
    is_read_only = not assignments.is_written_on_device(variable, scope)
    if declared_type and is_on_device and has_external_linkage and is_read_only:
        return values.run_time_input(variable, declared_type.kind)
    return None


def _constant_or_none(value: Value) -> Value:
    return value if isinstance(value, Constant) else None


def _base_operand(node: Node) -> Node:
    """Returns the operand that an access starts from, such as the `p` of `((int*)p + 1)[2].x`."""
    while True:
        if isinstance(node, Cast):
            node = node.operand
        elif isinstance(node, Infix):
            node = node.left
        elif isinstance(node, Element | Member):
            node = node.holder
        else:
            return node


def _value_of_access(node: Element | Member, scope: Scope) -> Value:
    """Evaluates an element or a member.

    Memory behind a run-time pointer, and a member of a kernel's argument, may hold anything: each is a run-time input.
    """
    if isinstance(node.holder, Name):
        name = node.holder.text
        if isinstance(node, Member):
            if name in GEOMETRY:
                return _value_of_geometry(name, node.name, scope) if is_external(name, scope) else None
        elif local := scope.local(name):
            is_local_array = "[" in local.type and "extern" not in local.type
            if is_local_array and (element_type := type_of_node(node, scope)):
                return assignments.value_of_element(name, local, f"[{node.subscript}]", element_type.kind, scope)
    holder = _value_of_node(node.holder, scope)
    holder_kind = POINTER if isinstance(node, Element) else AGGREGATE
    if not isinstance(holder, Term) or not holder.inputs or holder.kind != holder_kind:
        return None
    result_type = type_of_node(node, scope)
    base = _base_operand(node)
    if result_type is None or not isinstance(base, Name) or assignments.is_stored_to(base.text, scope):
        return None
    if isinstance(node, Element):
        index = scope.value(node.subscript)
        selector = str(index.number) if isinstance(index, Constant) else "".join(node.subscript.split())
    else:
        selector = node.name
    return values.run_time_input((tuple(holder.inputs), selector), result_type.kind)


def _value_of_vote(name: str, arguments: tuple[str, ...], scope: Scope) -> Value:
    """Evaluates a vote or `__isGlobal`, on a run where all threads vote alike and run-time pointers are global."""
    operand = values.on_some_run(scope.value(arguments[-1]))
    if name == "__ballot_sync":
        mask = values.on_some_run(scope.value(arguments[0]))
        return values.select(operand, mask, Constant(0, "unsigned int"))
    if name == "__isGlobal":
        if not isinstance(operand, Term):
            return None
        if any(variable.choices.stop <= _SHARED_ADDRESS_LIMIT for variable in operand.inputs):
            return None
    return values.convert(operand, "bool")


def _value_of_call(node: Call, scope: Scope) -> Value:
    name = node.callee.text if isinstance(node.callee, Name) else ""
    arguments = node.arguments
    if name == "sizeof" and len(arguments) == 1:
        operand_type = scope.type_of(arguments[0]) or scope.type(arguments[0])
        size = operand_type.size if operand_type else None
        return Constant(size, "unsigned long") if size else None
    bare_name = name.removeprefix("::").removeprefix("std::")
    if name and is_external(bare_name, scope):
        if OPAQUE.fullmatch(name):
            result_type = type_of_node(node, scope)
            if result_type is None:
                return None
            return values.run_time_input((scope.definition, scope.position, node), result_type.kind, is_index=True)
        if _VOTE.fullmatch(name) and arguments:
            return _value_of_vote(name, arguments, scope)
        if bare_name in ("min", "max") and len(arguments) == 2:
            left, right = map(scope.value, arguments)
            return values.select(values.binary("<" if bare_name == "min" else ">", left, right), left, right)
        if name == "__builtin_expect" and arguments:
            return scope.value(arguments[0])
    if name and len(arguments) == 1:
        cast_type = scope.type(name)
        if cast_type and cast_type.is_arithmetic:
            return values.convert(scope.value(arguments[0]), cast_type.kind)
    callee = callee_of(node, scope)
    if callee is None:
        return None
    return_statement = sole_return(callee.definition, scope)
    if return_statement is None:
        return None
    position, expression = return_statement
    # The call's position is bound too, so that each call has asm outputs of its own.
    bindings = {**calls.bind_arguments(callee, arguments, scope), assignments.CALL_KEY: Constant(scope.position)}
    result = scope.inside(callee.definition, bindings).at(position).value(expression)
    if result:
        result = typeset.convert_value(result, type_of_node(node, scope))
    return values.on_some_run(result) if "__noinline__" in callee.definition.specifiers else result


def _value_of_node(node: Node, scope: Scope) -> Value:
    match node:
        case Literal(text):
            return _value_of_literal(text)
        case Name(text):
            return _value_of_name(text, scope)
        case Cast(spelling, operand):
            target = scope.type(spelling) if "&" not in spelling else None
            return values.convert(_value_of_node(operand, scope), target.kind) if target else None
        case Element() | Member():
            return _value_of_access(node, scope)
        case Call():
            return _value_of_call(node, scope)
        case Unary(symbol, operand):
            return None if symbol == "&" else values.unary(symbol, _value_of_node(operand, scope))
        case Infix(symbol, left, right):
            left_value = _value_of_node(left, scope)
            if left_value is None and symbol not in ("&&", "||"):
                return None
            if left_value and left_value.kind == POINTER and symbol in "+-":
                return _offset_pointer(left_value, node, scope)
            return values.binary(symbol, left_value, _value_of_node(right, scope))
        case Ternary(condition, if_true, if_false):
            return values.select(
                _value_of_node(condition, scope), _value_of_node(if_true, scope), _value_of_node(if_false, scope)
            )
    return None


def _offset_pointer(pointer: Value, node: Infix, scope: Scope) -> Value:
    """Evaluates pointer arithmetic. With an unknown distance, the result still points to run-time memory."""
    pointer_type = type_of_node(node.left, scope)
    distance = _value_of_node(node.right, scope)
    pointee = pointer_type.pointee if pointer_type else None
    size = pointee.size if pointee else None
    if size and distance and distance.kind != POINTER:
        byte_offset = values.binary("*", values.convert(distance, "long"), Constant(size))
        return values.binary(node.symbol, pointer, byte_offset)
    if node.symbol == "+" and isinstance(pointer, Term):
        return Term(POINTER, lambda _: None, [pointer])
    return None


def value(scope: Scope, expression: str) -> Value:
    """Evaluates an expression. With `type_of`, this makes the module an `Evaluator` for `Program`."""
    return _value_of_node(expressions.parse(expression), scope)


def type_of(scope: Scope, expression: str) -> Type | None:
    return type_of_node(expressions.parse(expression), scope)
