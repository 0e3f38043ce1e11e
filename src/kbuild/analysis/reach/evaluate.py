"""The types and the values of expressions, for the few shapes in which they can be known for sure."""

from __future__ import annotations

import re

from kbuild.analysis.preprocess import expression as integers
from kbuild.analysis.reach import calls, expressions, history, syntax, typeset, values
from kbuild.analysis.reach.calls import Callee, Use
from kbuild.analysis.reach.definitions import Definition, Kind
from kbuild.analysis.reach.expressions import Binary, Call, Cast, Choice, Element, Literal, Member, Name, Node, Unary
from kbuild.analysis.reach.scope import Found, Scope
from kbuild.analysis.reach.typeset import Type
from kbuild.analysis.reach.values import AGGREGATE, POINTER, Constant, Term, Value
from kbuild.cuda import types

_GEOMETRY = ("threadIdx", "blockIdx", "blockDim", "gridDim")
_LAUNCH_BOUNDS = re.compile(r"__launch_bounds__\s*\(")
_SAME = re.compile(r"(?:[\w:]*::)?is_same(?:_v\s*<(.*)>|\s*<(.*)>\s*::\s*value)", re.S)
# The optimiser cannot see through these. The first kind gives the type of one of its arguments.
_OPAQUE = re.compile(r"__shfl(?:_up|_down|_xor)?_sync|atomic[A-Z]\w+|__ld(?:g|c[agsv]|lu)|__reduce_\w+_sync")
_VOTE = re.compile(r"__(?:all|any|ballot)_sync|__syncthreads_(?:and|or)|__isGlobal")
_VECTOR = re.compile(r"(u?)(char|short|int|long|longlong|float|double)[1-4]")


def _use_of(name: str, arguments: tuple[str, ...] | None = None) -> Use:
    *qualifiers, last = syntax.split_qualified(name)
    word, angle, rest = last.partition("<")
    return Use(word.strip(), "::" if qualifiers else "", "::".join(qualifiers), rest[:-1] if angle else None, arguments)


def _literal(text: str) -> Value:
    if text in ("nullptr", "NULL"):
        return Constant(0, POINTER)
    kind = types.of_literal(text)
    if kind in ("float", "double"):
        return Constant(float(text.rstrip("fF")), kind)
    number = int(text == "true") if kind == "bool" else integers.literal(text)
    return Constant(int(number), kind) if isinstance(number, int) and kind else None


def _variable_of(found: Found) -> Definition | None:
    meanings = [one for one in found.definitions if "extern" not in one.specifiers] or found.definitions
    is_one = found.is_sure and len(meanings) == 1 and meanings[0].kind in (Kind.VARIABLE, Kind.ENUMERATOR)
    return meanings[0] if is_one else None


def _variable(name: str, scope: Scope) -> Scope | None:
    """The inside of the variable or the enumerator, not a local one, that this name means."""
    use = _use_of(name)
    found = scope.find(use.holder if use.joint else None, use.name)
    if variable := _variable_of(found):
        arguments = scope.arguments(use.template_arguments or "")
        return scope.inside(variable, scope.bind(variable, arguments, found.bindings))
    return None


def _only_return(function: Definition, scope: Scope) -> tuple[int, str] | None:
    """The function's one `return`, if that stands in no branch."""
    program = scope.program
    returns = program.variables.uses(function, "return") if function.kind is Kind.FUNCTION else []
    if len(returns) != 1 or len(program.statements.around(function, returns[0])) > 1:
        return None
    return returns[0], program.text[returns[0] + len("return") : program.statements.end_of(returns[0]) - 1]


def _callee(node: Call, scope: Scope) -> Callee | None:
    found: list[Callee] = []
    if isinstance(node.callee, Name):
        found = calls.callees(_use_of(node.callee.text, node.arguments), scope)
    elif isinstance(node.callee, Member) and (holder := _type(node.callee.holder, scope)):
        found = calls.callees(_use_of(node.callee.name, node.arguments)._replace(joint="."), scope, holder)
    return found[0] if len(found) == 1 and not found[0].doubt else None


def _is_foreign(name: str, scope: Scope) -> bool:
    """Is this the toolkit's or the language's name, and none of the unit's?"""
    return not scope.program.outline.named(name) and not scope.is_local_name(name)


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
        return kind.plain.with_suffix("c" if "const" in local.type and "*" not in local.type else "") if not ("const" in local.type and "*" in local.type) else None
    if parameter := scope.parameter(name):
        kind = scope.type(parameter.type)
        return kind.plain if kind and "[" in parameter.type and "&" not in parameter.type else kind
    if scope.is_template_parameter(name):
        declared = scope.program.template_parameters(scope.definition)[name]
        return None if declared.type in ("typename", "class") else scope.type(declared.type)
    if name == "warpSize":
        return Type("int")
    inner = _variable(name, scope)
    return _type_of_variable(inner) if inner else None


def _type_of_variable(inner: Scope) -> Type | None:
    variable = inner.definition
    if variable.kind is Kind.ENUMERATOR:
        return Type(variable.of_type.name, "", variable.of_type) if variable.of_type and not variable.is_generic else None
    if variable.of_type:
        return None if variable.is_generic else Type(variable.of_type.name, "*" * variable.head.count("*") + "[]" * variable.tail.count("["), variable.of_type)
    if "auto" in variable.specifiers:
        return inner.type_of(variable.signature)
    return inner.type(variable.head + variable.tail)


def _type_of_member(node: Member, scope: Scope) -> Type | None:
    if isinstance(node.holder, Name) and node.holder.text in _GEOMETRY:
        return Type("unsigned int")
    holder = _type(node.holder, scope)
    if holder is None or holder.is_pointer:
        return None
    if holder.is_built_in and node.name in ("x", "y", "z", "w"):
        vector = _VECTOR.match(holder.name)
        element = f"{'unsigned ' if vector[1] else ''}{vector[2]}".replace("longlong", "long long") if vector else ""
        return Type("signed char" if element == "char" else element or holder.name.removesuffix("2"), holder.suffix)
    instance = scope.instance(holder)
    found = scope.members(instance, node.name) if instance else None
    field = found and _variable_of(found)
    kind = _type_of_variable(scope.inside(field, found.bindings)) if found and field else None
    if kind and holder.suffix.endswith("c"):
        return None if "[" in kind.suffix else kind.with_suffix("c")
    return kind


def _type_of_call(node: Call, scope: Scope) -> Type | None:
    name = node.callee.text if isinstance(node.callee, Name) else ""
    if name == "sizeof":
        return Type("unsigned long")
    if name and _is_foreign(name, scope):
        if _OPAQUE.fullmatch(name) and node.arguments:
            kind = scope.type_of(node.arguments[min(name.endswith("_sync"), len(node.arguments) - 1)])
            kind = kind and (kind if name.endswith("_sync") else kind.pointee)
            return kind.plain if kind and kind.is_built_in and (kind.size or 0) >= 4 else None
        built_in = types.built_in(name.removeprefix("make_")) or types.result_of(name)
        return Type(built_in) if built_in else None
    if name and (made := scope.type(name)) and (made.definition or made.is_built_in):
        return made
    callee = _callee(node, scope)
    if callee is None:
        return None
    inner = scope.inside(callee.definition, callee.bindings)
    if "auto" not in callee.definition.specifiers:
        return inner.type(callee.definition.head.replace("constexpr", ""))
    only = _only_return(callee.definition, scope) if "->" not in callee.definition.tail else None
    return inner.at(only[0]).type_of(only[1]) if only else None


def _type_of_binary(node: Binary, scope: Scope) -> Type | None:
    left, right = _type(node.left, scope), _type(node.right, scope)
    if left and left.is_pointer and node.symbol in "+-":
        return left.plain if node.symbol == "+" or (right and right.is_arithmetic) else None
    if not (left and right and left.is_arithmetic and right.is_arithmetic):
        return None
    if node.symbol in integers.COMPARISONS or node.symbol in ("&&", "||"):
        return Type("bool")
    return Type(values.common_kind(left.name, "int" if node.symbol in ("<<", ">>") else right.name))


def _type(node: Node, scope: Scope) -> Type | None:
    match node:
        case Literal(text):
            kind = types.of_literal(text)
            return Type(kind) if kind else None
        case Name(text):
            return _type_of_name(text, scope)
        case Cast(spelled, _):
            return scope.type(spelled)
        case Element(holder, _):
            return (outer := _type(holder, scope)) and outer.pointee
        case Member():
            return _type_of_member(node, scope)
        case Call():
            return _type_of_call(node, scope)
        case Binary():
            return _type_of_binary(node, scope)
        case Unary(symbol, operand) if inner := _type(operand, scope):
            if symbol == "&":
                return inner.with_suffix("*")
            if inner.is_arithmetic:
                return Type("bool" if symbol == "!" else values.common_kind(inner.name, "int"))
        case Choice(_, yes, no) if (first := _type(yes, scope)) and (second := _type(no, scope)):
            return first.plain if first.plain == second.plain else None
    return None


def _geometry(name: str, axis: str, scope: Scope) -> Value:
    """Launch bounds tell the compiler how many threads there can be."""
    threads, function = 1024, scope.definition
    bounds = _LAUNCH_BOUNDS.search(scope.program.unmasked, syntax.skip_space_back(scope.program.text, function.start), function.body)
    if bounds or (not function.is_kernel and "__launch_bounds__" in scope.program.unmasked):
        unmasked = scope.program.unmasked
        first = syntax.split_arguments(unmasked[bounds.end() : syntax.closing(unmasked, bounds.end() - 1)]) if bounds else []
        limit = scope.at(function.body).value(first[0]) if first else None
        threads = max(int(limit.number), 1) if isinstance(limit, Constant) else 32
    threads = min(threads, 64 if axis == "z" else 1024)
    choices = {"threadIdx": range(threads), "blockDim": range(threads, threads + 1), "blockIdx": range(65_535)}
    return values.free((name, axis), "unsigned int", choices.get(name, range(65_535, 65_536)), is_index=True)


def _value_of_name(name: str, scope: Scope) -> Value:
    if (body := scope.program.macro(name)) is not None:
        # A macro's body is text, so only one that holds together is a value.
        node = expressions.parse(body)
        is_whole = not isinstance(node, Binary) or (body.startswith("(") and syntax.closing(body, 0) == len(body) - 1)
        return _value(node, scope.at(scope.position)) if is_whole else None
    if (local := scope.local(name)) or scope.parameter(name):
        return history.value_of(name, local, scope)
    if scope.is_template_parameter(name):
        bound = scope.bindings.get(name)
        return bound if isinstance(bound, Constant) else None
    if (trait := _SAME.fullmatch(name)) and all(one.kind is Kind.USING for word in ("is_same", "is_same_v") for one in scope.program.outline.named(word)):
        sides = scope.arguments(trait[1] or trait[2])
        alike = typeset.same(*sides) if len(sides) == 2 else None
        return None if alike is None else Constant(int(alike), "bool")
    inner = _variable(name, scope)
    if inner is None:
        return None
    variable = inner.definition
    if variable.kind is Kind.ENUMERATOR:
        return values.binary("+", _constant(inner.value(variable.signature)), Constant(int(variable.tail)))
    kind = _type_of_variable(inner)
    if not variable.specifiers & {"const", "constexpr"}:
        is_set_by_the_host = variable.specifiers & {"__device__", "__constant__"} and "static" not in variable.specifiers
        is_read_only = not history.is_written_anywhere(variable, scope)
        return values.free(variable, kind.kind) if kind and is_set_by_the_host and is_read_only and not variable.is_anonymous else None
    if variable.record and "static" not in variable.specifiers:
        return None
    value = _constant(inner.value(variable.signature.removeprefix("{").removesuffix("}") if variable.signature[:1] == "{" else variable.signature))
    return value if "auto" in variable.specifiers else values.converted(value, kind and kind.kind)


def _constant(value: Value) -> Value:
    return value if isinstance(value, Constant) else None


def _loaded(node: Element | Member, scope: Scope) -> Value:
    """Memory behind a run-time pointer, and a member of a kernel's argument, may hold anything."""
    if isinstance(node, Member) and isinstance(node.holder, Name) and node.holder.text in _GEOMETRY:
        return _geometry(node.holder.text, node.name, scope) if _is_foreign(node.holder.text, scope) else None
    if isinstance(node, Element) and isinstance(node.holder, Name) and (kind := _type(node, scope)):
        if value := history.element_of(node.holder.text, f"[{node.index}]", kind.kind, scope):
            return value
    root: Node = node
    while isinstance(root, Element | Member | Cast | Binary):
        root = root.operand if isinstance(root, Cast) else root.left if isinstance(root, Binary) else root.holder
    holder = _value(node.holder, scope)
    if not isinstance(holder, Term) or not holder.inputs or holder.kind != (POINTER if isinstance(node, Element) else AGGREGATE):
        return None
    kind = _type(node, scope)
    if kind is None or not isinstance(root, Name) or history.is_stored_to(root.text, scope):
        return None
    step = "".join(node.index.split()) if isinstance(node, Element) else node.name
    if isinstance(node, Element) and isinstance(index := scope.value(node.index), Constant):
        step = str(index.number)
    return values.free((tuple(holder.inputs), step), kind.kind)


def _value_of_call(node: Call, scope: Scope) -> Value:
    name = node.callee.text if isinstance(node.callee, Name) else ""
    if name == "sizeof" and len(node.arguments) == 1:
        kind = scope.type_of(node.arguments[0]) or scope.type(node.arguments[0])
        return Constant(kind.size, "unsigned long") if kind and kind.size else None
    word = name.removeprefix("::").removeprefix("std::")
    if name and _is_foreign(word, scope):
        if _OPAQUE.fullmatch(name):
            kind = _type_of_call(node, scope)
            return values.free((scope.definition, scope.position, node), kind.kind, is_index=True) if kind else None
        if _VOTE.fullmatch(name) and node.arguments:
            # On some run all threads vote alike, and a run-time pointer is a global one.
            voted = values.on_some_run(scope.value(node.arguments[-1]))
            is_known = name != "__isGlobal" or (isinstance(voted, Term) and all(one.choices.stop > 2048 for one in voted.inputs))
            if name == "__ballot_sync":
                return values.chosen(voted, values.on_some_run(scope.value(node.arguments[0])), Constant(0, "unsigned int"))
            return values.converted(voted, "bool") if is_known else None
        if word in ("min", "max") and len(node.arguments) == 2:
            left, right = map(scope.value, node.arguments)
            return values.chosen(values.binary("<" if word == "min" else ">", left, right), left, right)
        if name == "__builtin_expect" and node.arguments:
            return scope.value(node.arguments[0])
    if name and len(node.arguments) == 1 and (made := scope.type(name)) and made.is_arithmetic:
        return values.converted(scope.value(node.arguments[0]), made.kind)
    callee = _callee(node, scope)
    only = callee and _only_return(callee.definition, scope)
    if not callee or not only:
        return None
    # Each call has asm outputs of its own.
    bindings = {**calls.with_arguments(callee, node.arguments, scope), history.CALL: Constant(scope.position)}
    value = scope.inside(callee.definition, bindings).at(only[0]).value(only[1])
    kind = _type_of_call(node, scope) if value else None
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
        case Binary(symbol, left, right):
            first = _value(left, scope)
            if first is None and symbol not in ("&&", "||"):
                return None
            if first and first.kind == POINTER and symbol in "+-":
                return _moved(first, symbol, node, scope)
            return values.binary(symbol, first, _value(right, scope))
        case Choice(condition, yes, no):
            return values.chosen(_value(condition, scope), _value(yes, scope), _value(no, scope))
    return None


def _moved(pointer: Value, symbol: str, node: Binary, scope: Scope) -> Value:
    """Pointer arithmetic. With a distance that is not known, the result still points to run-time memory."""
    kind, distance = _type(node.left, scope), _value(node.right, scope)
    size = kind and kind.pointee and kind.pointee.size
    if size and distance and distance.kind != POINTER:
        return values.binary(symbol, pointer, values.binary("*", values.converted(distance, "long"), Constant(size)))
    is_offset = symbol == "+" and isinstance(pointer, Term)
    return Term(POINTER, lambda _: None, [pointer]) if is_offset else None


def value(scope: Scope, expression: str) -> Value:
    return _value(expressions.parse(expression), scope)


def type_of(scope: Scope, expression: str) -> Type | None:
    return _type(expressions.parse(expression), scope)
