"""Works out the types of expressions, in the few forms whose type can be known for certain. Any other gives None."""

from __future__ import annotations

import re

from kbuild.checking.analysis import integers, syntax
from kbuild.checking.analysis.reach import calls, values
from kbuild.checking.analysis.reach.calls import Callee, Use
from kbuild.checking.analysis.reach.definitions import Definition, DefinitionKind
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
from kbuild.checking.analysis.reach.scope import LookupResult, Scope
from kbuild.checking.analysis.reach.typeset import Type
from kbuild.checking.analysis.reach.variables import Local
from kbuild.cuda import types

GEOMETRY = ("threadIdx", "blockIdx", "blockDim", "gridDim")
# The optimiser cannot see through these functions. Each returns the type of an argument, or the type that it points to.
OPAQUE = re.compile(r"__shfl(?:_up|_down|_xor)?_sync|atomic[A-Z]\w+|__ld(?:g|c[agsv]|lu)|__reduce_\w+_sync")
_VECTOR = re.compile(r"(u?)(char|short|int|long|longlong|float|double)[1-4]")


def _use_of(name: str, arguments: tuple[str, ...] | None = None) -> Use:
    """Splits a name such as `a::b<c>` into a `Use`."""
    *qualifiers, last = syntax.split_qualified(name)
    word, angle, rest = last.partition("<")
    joint = "::" if qualifiers else ""
    template_arguments = rest[:-1] if angle else None
    return Use(word.strip(), joint, "::".join(qualifiers), template_arguments, arguments)


def _sole_variable(lookup: LookupResult) -> Definition | None:
    """Returns the variable or the enumerator that a lookup found, if it certainly found exactly one."""
    not_extern = [definition for definition in lookup.definitions if "extern" not in definition.specifiers]
    candidates = not_extern or lookup.definitions
    if (
        lookup.is_sure
        and len(candidates) == 1
        and candidates[0].kind in (DefinitionKind.VARIABLE, DefinitionKind.ENUMERATOR)
    ):
        return candidates[0]
    return None


def variable_scope(name: str, scope: Scope) -> Scope | None:
    """Returns the scope inside the declaration of the non-local variable or the enumerator that this name means."""
    use = _use_of(name)
    lookup = scope.find(use.holder if use.joint else None, use.name)
    if variable := _sole_variable(lookup):
        arguments = scope.arguments(use.template_arguments or "")
        return scope.inside(variable, scope.bind(variable, arguments, lookup.bindings))
    return None


def sole_return(function: Definition, scope: Scope) -> tuple[int, str] | None:
    """Returns the position and the expression of the function's `return`, if it has only one, outside any branch."""
    if function.kind is not DefinitionKind.FUNCTION:
        return None
    program = scope.program
    returns = program.variables.uses(function, "return")
    if len(returns) != 1:
        return None
    position = returns[0]
    if len(program.statements.around(function, position)) > 1:
        return None
    return position, program.text[position + len("return") : program.statements.end_of(position) - 1]


def callee_of(node: Call, scope: Scope) -> Callee | None:
    """Returns the function that a call runs, if that is certain."""
    callees: list[Callee] = []
    if isinstance(node.callee, Name):
        callees = calls.callees(_use_of(node.callee.text, node.arguments), scope)
    elif isinstance(node.callee, Member) and (holder := type_of_node(node.callee.holder, scope)):
        callees = calls.callees(_use_of(node.callee.name, node.arguments)._replace(joint="."), scope, holder)
    return callees[0] if len(callees) == 1 and not callees[0].doubt else None


def is_external(name: str, scope: Scope) -> bool:
    """Tells whether the unit does not declare the name, which then belongs to the toolkit or the language."""
    word = syntax.last_name(name)
    return not scope.program.outline.named(word) and not scope.is_local_name(word)


def _deduce_auto(local: Local, declaration_scope: Scope) -> Type | None:
    """Returns the type of a local variable that is declared with `auto`."""
    if "[" in local.type:
        return None
    initialiser_type = declaration_scope.type_of(local.initialiser or "")
    if initialiser_type is None or "&" in local.type:
        return initialiser_type
    if "const" not in local.type:
        return initialiser_type.plain
    return None if "*" in local.type else initialiser_type.plain.with_suffix("c")


def _type_of_name(name: str, scope: Scope) -> Type | None:
    if (body := scope.program.macro(name)) is not None:
        return scope.at(scope.position).type_of(body)
    if local := scope.local(name):
        local_scope = scope.at(local.position)
        return _deduce_auto(local, local_scope) if "auto" in local.type else local_scope.type(local.type)
    if parameter := scope.parameter(name):
        declared_type = scope.type(parameter.type)
        decays_to_pointer = "[" in parameter.type and "&" not in parameter.type
        return declared_type.plain if declared_type and decays_to_pointer else declared_type
    if scope.is_template_parameter(name):
        parameter = scope.program.template_parameters(scope.definition)[name]
        return None if parameter.type in ("typename", "class") else scope.type(parameter.type)
    if name == "warpSize":
        return Type("int")
    declaration_scope = variable_scope(name, scope)
    return type_of_variable(declaration_scope) if declaration_scope else None


def type_of_variable(declaration_scope: Scope) -> Type | None:
    """Returns the type of the variable, the field or the enumerator whose declaration the scope is inside."""
    variable = declaration_scope.definition
    if variable.defined_type:
        if variable.is_generic:
            return None
        if variable.kind is DefinitionKind.ENUMERATOR:
            return Type(variable.defined_type.name, "", variable.defined_type)
        suffix = "*" * variable.head.count("*") + "[]" * variable.tail.count("[")
        return Type(variable.defined_type.name, suffix, variable.defined_type)
    if "auto" in variable.specifiers:
        return declaration_scope.type_of(variable.signature)
    return declaration_scope.type(variable.head + variable.tail)


def _component_type_name(vector_name: str) -> str:
    """Returns the name of the type of `.x` in a built-in vector such as `uint4` or `__half2`."""
    vector = _VECTOR.match(vector_name)
    if vector is None:
        return vector_name.removesuffix("2")
    component = vector[2].replace("longlong", "long long")
    if vector[1]:
        return f"unsigned {component}"
    return "signed char" if component == "char" else component


def _type_of_member(node: Member, scope: Scope) -> Type | None:
    if isinstance(node.holder, Name) and node.holder.text in GEOMETRY:
        return Type("unsigned int")
    holder = type_of_node(node.holder, scope)
    if holder is None or holder.is_pointer:
        return None
    if holder.is_built_in and node.name in ("x", "y", "z", "w"):
        return Type(_component_type_name(holder.name), holder.suffix)
    instance = scope.instance(holder)
    if instance is None:
        return None
    lookup = scope.members(instance, node.name)
    field = _sole_variable(lookup)
    if field is None:
        return None
    field_type = type_of_variable(scope.inside(field, lookup.bindings))
    if field_type and holder.suffix.endswith("c"):
        return None if "[" in field_type.suffix else field_type.with_suffix("c")
    return field_type


def _type_of_opaque_call(name: str, arguments: tuple[str, ...], scope: Scope) -> Type | None:
    """Returns the result type of a function that matches `OPAQUE`, if it is a built-in type of at least four bytes."""
    if name.endswith("_sync"):
        # The value comes after the mask.
        result_type = scope.type_of(arguments[1] if len(arguments) > 1 else arguments[0])
    else:
        pointer_type = scope.type_of(arguments[0])
        result_type = pointer_type.pointee if pointer_type else None
    if result_type and result_type.is_built_in and (result_type.size or 0) >= 4:
        return result_type.plain
    return None


def _type_of_call(node: Call, scope: Scope) -> Type | None:
    name = node.callee.text if isinstance(node.callee, Name) else ""
    if name == "sizeof":
        return Type("unsigned long")
    if name and is_external(name, scope):
        if OPAQUE.fullmatch(name) and node.arguments:
            return _type_of_opaque_call(name, node.arguments, scope)
        built_in = types.built_in(name.removeprefix("make_")) or types.result_of(name)
        return Type(built_in) if built_in else None
    constructed_type = scope.type(name) if name else None
    if constructed_type and (constructed_type.definition or constructed_type.is_built_in):
        return constructed_type
    callee = callee_of(node, scope)
    if callee is None:
        return None
    function = callee.definition
    callee_scope = scope.inside(function, callee.bindings)
    if "auto" not in function.specifiers:
        return callee_scope.type(function.head.replace("constexpr", ""))
    return_statement = sole_return(function, scope) if "->" not in function.tail else None
    if return_statement is None:
        return None
    position, expression = return_statement
    return callee_scope.at(position).type_of(expression)


def _type_of_binary(node: Infix, scope: Scope) -> Type | None:
    left = type_of_node(node.left, scope)
    right = type_of_node(node.right, scope)
    if left and left.is_pointer and node.symbol in "+-":
        is_number_on_right = right is not None and right.is_arithmetic
        return left.plain if node.symbol == "+" or is_number_on_right else None
    if not (left and right and left.is_arithmetic and right.is_arithmetic):
        return None
    if node.symbol in integers.COMPARISONS or node.symbol in ("&&", "||"):
        return Type("bool")
    return Type(values.common_kind(left.name, "int" if node.symbol in ("<<", ">>") else right.name))


def type_of_node(node: Node, scope: Scope) -> Type | None:
    match node:
        case Literal(text):
            type_name = types.literal_type(text)
            return Type(type_name) if type_name else None
        case Name(text):
            return _type_of_name(text, scope)
        case Cast(spelling, _):
            return scope.type(spelling)
        case Element(holder, _):
            holder_type = type_of_node(holder, scope)
            return holder_type.pointee if holder_type else None
        case Member():
            return _type_of_member(node, scope)
        case Call():
            return _type_of_call(node, scope)
        case Infix():
            return _type_of_binary(node, scope)
        case Unary(symbol, operand):
            operand_type = type_of_node(operand, scope)
            if operand_type is None:
                return None
            if symbol == "&":
                return operand_type.with_suffix("*")
            if operand_type.is_arithmetic:
                return Type("bool" if symbol == "!" else values.common_kind(operand_type.name, "int"))
        case Ternary(_, if_true, if_false):
            true_type = type_of_node(if_true, scope)
            if true_type is None:
                return None
            false_type = type_of_node(if_false, scope)
            if false_type and true_type.plain == false_type.plain:
                return true_type.plain
    return None
