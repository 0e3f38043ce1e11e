"""Works out the values and the types of C++ expressions, as far as conditions and overloads need them.

A type is its canonical spelling without qualifiers, such as "float*" or "Tile<8>"; None is unknown.
"""

from __future__ import annotations

import bisect
import functools
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Literal, NamedTuple

from kbuild.analysis import syntax
from kbuild.analysis.expression import RUNTIME, TOKEN, UNKNOWN, MalformedError, Mystery, Parser, Value, is_name
from kbuild.analysis.structure import Definition, Parameter, Structure
from kbuild.cuda import types

Bindings = Mapping[str, "Value | str"]

_MAX_DEPTH = 48
_STEPS = 150_000
_KEYWORDS = {"return", "else", "case", "goto", "new", "delete", "sizeof", "throw", "do", "and", "or", "not"}
_CASTS = ("static_cast", "reinterpret_cast", "const_cast")
_BUILT_IN_VARIABLES = {"threadIdx", "blockIdx", "blockDim", "gridDim", "warpSize", "this"}
_AFTER_DECLARED = re.compile(r"\s*(=(?!=)|[{(;,\[:)])")
_ASSIGNED = re.compile(r"\s*(?:(?:[-+*/%&|^]|<<|>>)?=(?!=)|\+\+|--)")
_TYPE_NAME = re.compile(r"(?:[\w$]*::)*([\w$]+)(?:<(.*)>)?")


class Local(NamedTuple):
    position: int
    type: str
    initialiser: str | None
    scope_end: int


class Program:
    """A unit's structure, with what has been looked up in it."""

    def __init__(self, structure: Structure, macro_value: Callable[[str], Value | None]) -> None:
        self.structure = structure
        self.text = structure.text
        self.macro_value = macro_value
        self.steps_left = _STEPS
        self.values: dict[object, Value] = {}
        self._locals: dict[int, Local | None] = {}
        self._occurrences: dict[tuple[Definition, str], list[int]] = {}

    def _uses(self, function: Definition, name: str) -> list[int]:
        if (function, name) not in self._occurrences:
            self._occurrences[function, name] = list(syntax.occurrences(self.text, name, function.body, function.end))
        return self._occurrences[function, name]

    def local(self, function: Definition, name: str, position: int) -> Local | None:
        """The declaration of `name` that is in force at `position`."""
        uses = self._uses(function, name)
        for index in range(bisect.bisect_left(uses, position) - 1, -1, -1):
            if uses[index] not in self._locals:
                end = uses[index] + len(name)
                self._locals[uses[index]] = (
                    self._local(uses[index], end) if _AFTER_DECLARED.match(self.text, end) else None
                )
            if (local := self._locals[uses[index]]) and position < local.scope_end:
                return local
        return None

    def may_change(self, function: Definition, name: str, local: Local | None) -> bool:
        """May the function assign to this variable, or to this parameter?"""
        start, end = (local.position, local.scope_end) if local else (function.body, function.end)
        uses = self._uses(function, name)
        inside = uses[bisect.bisect_right(uses, start) : bisect.bisect_left(uses, end)]
        return any(
            self._may_change(use, use + len(name)) and self.local(function, name, use + 1) is local for use in inside
        )

    def _may_change(self, start: int, end: int) -> bool:
        text = self.text
        before = text[max(start - 24, 0) : start].rstrip()
        if _ASSIGNED.match(text, end) or before.endswith(("++", "--")) or re.search(r"[(,=]\s*&$", before):
            return True
        # A whole argument may be bound to a reference, or be the output of an asm.
        whole = before.endswith(("(", ",")) and text.startswith((")", ","), syntax.skip_space(text, end))
        return whole and syntax.name_before(before, len(before) - 1)[0] not in ("if", "while", "switch", "constexpr")

    def _local(self, start: int, end: int) -> Local | None:
        text = self.text
        last = syntax.skip_space_back(text, start)
        if not (last and (syntax.is_name_character(text[last - 1]) or text[last - 1] in "*&>")):
            return None
        after = _AFTER_DECLARED.match(text, end)
        window = text[max(last - 300, 0) : last]
        head = window[max(map(window.rfind, ";{}")) + 1 :]
        if not head.rstrip("*& ").endswith(">"):
            head = head[max(map(head.rfind, "(,")) + 1 :]
        head = re.sub(r"^\s*(?:for|if)\s*\(", "", head).strip()
        if not after or not re.fullmatch(
            r"[A-Za-z_:][\w$\s:]*(?:<\s*>[\w\s:]*)*[*&\s]*(?:(?:const|__restrict__)\s*)*", syntax.flattened(head)
        ):
            return None
        if head.endswith("::") or _KEYWORDS & set(head.split()) or (after[1] in ",)" and head[-1] in "*&"):
            return None
        initialiser = None
        if after[1] == "=":
            stop = text.find(";", after.end(), after.end() + 2000)
            initialiser = next(iter(syntax.split_arguments(text[after.end() : max(stop, 0)])), None)
        elif after[1] in "{(":
            initialiser = text[after.end() : syntax.closing(text, after.end() - 1)]
        return Local(start, head + "*" * (after[1] == "["), initialiser, self.structure.end_of_block(start))


class Scope(NamedTuple):
    """A place in a definition, in one instantiation or call of it."""

    program: Program
    definition: Definition
    bindings: Bindings
    position: int
    depth: int = 0

    def at(self, position: int) -> Scope:
        return self._replace(position=position, depth=self.depth + 1)

    def inside(self, definition: Definition, bindings: Bindings) -> Scope:
        return Scope(self.program, definition, bindings, definition.body, self.depth + 1)

    def _is_spent(self) -> bool:
        self.program.steps_left -= 1
        return self.depth > _MAX_DEPTH or self.program.steps_left < 0

    def value(self, expression: str) -> Value:
        return UNKNOWN if self._is_spent() else _Expression(expression, self).value()

    def local(self, name: str) -> Local | None:
        return self.program.local(self.definition, name, self.position) if self.definition.kind == "function" else None

    def parameter(self, name: str) -> Parameter | None:
        return next((parameter for parameter in self.definition.parameters if parameter.name == name), None)

    def is_template_parameter(self, name: str) -> bool:
        definition: Definition | None = self.definition
        while definition:
            if any(parameter.name == name for parameter in definition.template_parameters):
                return True
            definition = definition.owner
        return False

    def nearest(self, name: str, *kinds: str) -> list[Definition]:
        """What the unqualified name may mean here: members of the enclosing classes, else non-members."""
        found = self.program.structure.of_kind(name, *kinds)
        owner = self.definition if self.definition.kind == "record" else self.definition.owner
        while owner:
            if members := [definition for definition in found if definition.owner is owner]:
                return members
            owner = owner.owner
        free = [definition for definition in found if not definition.owner]
        here = self.definition.scope
        enclosing = [definition for definition in free if here[: len(definition.scope)] == definition.scope]
        deepest = max((len(definition.scope) for definition in enclosing), default=0)
        return [definition for definition in enclosing if len(definition.scope) == deepest] or free

    def variable(self, name: str) -> Value:
        if name in _BUILT_IN_VARIABLES:
            return RUNTIME
        if (value := self.program.macro_value(name)) is not None:
            return value
        local = self.local(name)
        key = (self.definition, name, local and local.position, *self.bindings.items())
        if key not in self.program.values:
            self.program.values[key] = UNKNOWN  # what it is to its own initialiser
            self.program.values[key] = self._variable(name, local)
        return self.program.values[key]

    def _variable(self, name: str, local: Local | None) -> Value:
        parameter = None if local else self.parameter(name)
        if declared := local or parameter:
            if "*" in declared.type or "volatile" in declared.type or (local and local.initialiser is None):
                return UNKNOWN if local and "auto" in local.type and local.initialiser is None else RUNTIME
            value = (
                self.at(local.position).value(local.initialiser or "0") if local else self.bindings.get(name, RUNTIME)
            )
            is_constant = re.search(r"\bconst(?:expr)?\b", declared.type) is not None
            if value is RUNTIME or (not is_constant and self.program.may_change(self.definition, name, local)):
                return RUNTIME
            return UNKNOWN if isinstance(value, str) else _converted(value, declared.type)
        if name in self.bindings or self.is_template_parameter(name):
            bound = self.bindings.get(name, UNKNOWN)
            return UNKNOWN if isinstance(bound, str) else bound
        return self.value_of(self.nearest(name, "variable"), self.bindings)

    def value_of(self, variables: Sequence[Definition], bindings: Bindings) -> Value:
        if len(variables) != 1:
            return UNKNOWN
        variable = variables[0]
        if not variable.specifiers & {"const", "constexpr"} or not variable.signature:
            return RUNTIME
        return _converted(self.inside(variable, bindings).value(variable.signature), variable.head)

    def type(self, spelled: str) -> str | None:
        if self._is_spent():
            return None
        text = types.without_qualifiers(spelled)
        base = text.rstrip("*")
        resolved = types.built_in(base) or self._named_type(base)
        return resolved and resolved + text[len(base) :]

    def _named_type(self, text: str) -> str | None:
        flat = syntax.flattened(text)
        qualifier, _, name = flat.rpartition("::")
        match = _TYPE_NAME.fullmatch(text[len(flat) - len(name) :])
        if match is None:
            return None
        name, structure = match[1], self.program.structure
        if qualifier and (outer := self.instance(self.type(text[: len(qualifier)]))):
            aliases = [member for member in outer[0].members if member.name == name and member.kind == "alias"]
            return self.inside(aliases[0], outer[1]).type(aliases[0].signature) if len(aliases) == 1 else None
        if qualifier and not set(qualifier.split("::")) <= {*structure.namespaces, ""}:
            return None
        if isinstance(bound := self.bindings.get(name), str):
            return bound
        if self.is_template_parameter(name):
            return None
        if (local := self.local(name)) and local.type == "using":
            return self.at(local.position).type(local.initialiser or "")
        arguments = self.arguments(match[2] or "")
        if aliases := self.nearest(name, "alias"):
            bindings = {**self.bindings, **self.bind(aliases[0], arguments)}
            return self.inside(aliases[0], bindings).type(aliases[0].signature) if len(aliases) == 1 else None
        records = structure.of_kind(name, "record")
        if not records or any(isinstance(argument, Mystery) for argument in arguments):
            return None
        if match[2] is None:
            return None if any(record.template for record in records) else name
        return f"{name}<{','.join(map(str, arguments))}>"

    def arguments(self, text: str) -> list[Value | str]:
        return [self.type(argument) or self.value(argument) for argument in syntax.split_arguments(text)]

    def bind(self, template: Definition, arguments: Sequence[Value | str], deduced: Bindings | None = None) -> Bindings:
        """A template's parameters: from the arguments, else from deduction, else from their defaults."""
        bindings: dict[str, Value | str] = {}
        declared = [other.template_parameters for other in self.program.structure.named[template.name][:8]]
        for index, parameter in enumerate(template.template_parameters):
            defaults = (
                others[index].default for others in declared if len(others) == len(template.template_parameters)
            )
            if "..." in parameter.type:
                break
            if index < len(arguments):
                bindings[parameter.name] = arguments[index]
            elif deduced and parameter.name in deduced:
                bindings[parameter.name] = deduced[parameter.name]
            elif default := parameter.default or next(filter(None, defaults), ""):
                bindings[parameter.name] = next(iter(self.inside(template, dict(bindings)).arguments(default)), UNKNOWN)
        return bindings

    def instance(self, spelled: str | None) -> tuple[Definition, Bindings] | None:
        """The class or the specialisation that a type is, with its template's parameters."""
        match = _TYPE_NAME.fullmatch(spelled or "")
        if match is None:
            return None
        structure = self.program.structure
        records = structure.of_kind(match[1], "record")
        primaries = [record for record in records if record.specialises is None]
        declarations = primaries or [d for d in structure.of_kind(match[1], "statement") if d.template][:1]
        if len(declarations) != 1:
            return None
        given = [int(a) if re.fullmatch(r"-?\d{1,20}", a) else a for a in syntax.split_arguments(match[2] or "")]
        bindings = self.bind(declarations[0], given)
        arguments = [bindings.get(parameter.name, UNKNOWN) for parameter in declarations[0].template_parameters]
        fitting = []
        for record in records:
            if record.specialises is not None:
                fit = self.specialisation(record, arguments)
                if fit is None:
                    return None
                fitting += [(record, fit)] if fit is not False else []
        if fitting or not primaries:
            return fitting[0] if len(fitting) == 1 else None
        return primaries[0], bindings

    def specialisation(self, special: Definition, arguments: Sequence[Value | str]) -> Bindings | Literal[False] | None:
        """The specialisation's own parameters if it fits the arguments; None if that is not clear."""
        own = {parameter.name for parameter in special.template_parameters}
        bindings: dict[str, Value | str] = {}
        patterns = syntax.split_arguments(special.specialises or "")
        clear = len(patterns) <= len(arguments)
        for pattern, argument in zip(patterns, arguments, strict=False):
            if pattern in own and pattern not in bindings:
                bindings[pattern] = argument
                continue
            wanted = next(iter(self.inside(special, dict(bindings)).arguments(pattern)), UNKNOWN)
            if isinstance(wanted, Mystery) or isinstance(argument, Mystery):
                clear = False
            elif wanted != argument:
                return False
        return bindings if clear else None

    def type_of(self, expression: str) -> str | None:
        text = expression.strip()
        if not text or self._is_spent():
            return None
        deeper, flat = self.at(self.position), syntax.flattened(text)
        if literal := types.of_literal(text):
            return literal
        if flat.replace(" ", "") == "()":
            return deeper.type_of(text[1:-1])
        if offset := re.search(r"(?<=[\w)\]])\s*[+-](?![>+-])", flat):
            left = deeper.type_of(text[: offset.start()])
            return left if left and left.endswith("*") and "?" not in flat else None
        if re.search(r"[?=/%|^!]|[\w)\]]\s*[*&]", flat.replace("->", ".")) and text[0] != "(":
            return None
        if text[0] == "&":
            return (inner := deeper.type_of(text[1:])) and inner + "*"
        if text[0] == "*" or flat[-1] == "]":
            inner = deeper.type_of(text[1:] if text[0] == "*" else text[: flat.rfind("[")])
            return inner[:-1] if inner and inner.endswith("*") else None
        if cast := re.fullmatch(
            r"(?:(?:static|reinterpret|const)_cast\s*<(\s*)>\s*\(\s*\))|\((\s*)\)\s*[\w&(][\w\s.()\[\]]*", flat
        ):
            return deeper.type(text[slice(*cast.span(1 if cast[1] is not None else 2))])
        if call := re.fullmatch(r"([\w$:]+(?:<\s*>)?)\s*[({]\s*[)}]", flat):
            callee = text[: call.end(1)]
            returned = {f.head for f in self.program.structure.of_kind(callee, "function") if not f.template}
            made = deeper.type(returned.pop()) if len(returned) == 1 else None
            return made or deeper.type(callee.removeprefix("make_"))
        if member := re.fullmatch(r"(.+?)\s*(?:\.|->)\s*([\w$]+)", flat):
            holder = self.instance((deeper.type_of(text[: member.end(1)]) or "").rstrip("*"))
            fields = [field for field in holder[0].members if field.name == member[2]] if holder else []
            return deeper.inside(fields[0], holder[1]).type(fields[0].head) if holder and len(fields) == 1 else None
        if local := self.local(text):
            there = self.at(local.position)
            return there.type_of(local.initialiser or "") if "auto" in local.type else there.type(local.type)
        if parameter := self.parameter(text):
            return deeper.type(parameter.type)
        variables = self.nearest(text, "variable")
        if len(variables) == 1:
            is_array = "[" in self.program.text[variables[0].start : variables[0].body]
            return deeper.type(variables[0].head + "*" * is_array)
        return None


def _converted(value: Value, kind: str) -> Value:
    return int(bool(value)) if isinstance(value, int) and re.search(r"\bbool\b", kind) else value


@functools.lru_cache(maxsize=4096)
def _tokens(text: str) -> tuple[list[str], list[int]]:
    matches = list(TOKEN.finditer(text))
    return [match[0] for match in matches], [match.start() for match in matches]


class _Expression(Parser):
    def __init__(self, text: str, scope: Scope) -> None:
        tokens, self._starts = _tokens(text)
        super().__init__(tokens)
        self._text = text
        self._scope = scope

    def _enclosed(self) -> str:
        """Take the brackets or the angles that open here, and return what is in them."""
        start = self._starts[self.position]
        end = (syntax.closing_angle if self.peek() == "<" else syntax.closing)(self._text, start)
        if end is None:
            raise MalformedError
        while self.position < len(self.tokens) and self._starts[self.position] <= end:
            self.position += 1
        return self._text[start + 1 : end]

    def unary(self) -> Value:
        if self.peek() in ("*", "&", "++", "--"):
            self.take()
            self.unary()
            return RUNTIME
        if self.peek() == "(":
            before, inside = self.position, self._enclosed()
            if types.built_in(types.without_qualifiers(inside).rstrip("*")):
                return _converted(self.unary(), inside)
            self.position = before
        return super().unary()

    def primary(self) -> Value:
        if self.peek() == "::":
            self.take()
        result = super().primary()
        while self.peek() in (".", "->", "[", "(", "++", "--"):
            if self.peek() in "[(":
                self._enclosed()
            elif self.take() in (".", "->"):
                self.take()
            result = RUNTIME if result is RUNTIME else UNKNOWN
        return result

    def _is_template(self, name: str) -> bool:
        definitions = self._scope.program.structure.named.get(name, ())
        return name in _CASTS or name.startswith("is_") or name.endswith("_v") or any(d.template for d in definitions)

    def name(self, token: str) -> Value:
        start, qualifier, arguments = self._starts[self.position - 1], "", None
        while True:
            if self.peek() == "<" and self._is_template(token) and not self._scope.local(token):
                arguments = self._enclosed()
            if self.peek() != "::":
                break
            if token == "is_same" and arguments is not None:
                self.position += 2
                return self._same(arguments)
            qualifier = self._text[start : self._starts[self.position]].strip()
            self.take()
            token, arguments = self.take(), None
            if not is_name(token):
                raise MalformedError
        if token == "is_same_v" and arguments is not None:
            return self._same(arguments)
        if self.peek() in ("(", "{"):
            return self._call(token, arguments, self._enclosed())
        if self.is_moot:
            return RUNTIME
        if token == "nullptr":
            return 0
        return self._qualified(qualifier, token, arguments) if qualifier or arguments else self._scope.variable(token)

    def _same(self, arguments: str) -> Value:
        sides = [self._scope.type(side) for side in syntax.split_arguments(arguments)]
        return UNKNOWN if None in sides or "const" in arguments else int(len(set(sides)) == 1)

    def _qualified(self, qualifier: str, name: str, arguments: str | None) -> Value:
        scope = self._scope
        if holder := scope.instance(scope.type(qualifier) if qualifier else None):
            return scope.value_of([member for member in holder[0].members if member.name == name], holder[1])
        variables = [
            variable
            for variable in scope.program.structure.of_kind(name, "variable")
            if not qualifier
            or (qualifier.split("::")[-1] in variable.scope and not (variable.owner and variable.is_generic))
        ]
        bindings = scope.bind(variables[0], scope.arguments(arguments)) if variables and arguments else {}
        return scope.value_of(variables, bindings)

    def _call(self, name: str, template_arguments: str | None, inside: str) -> Value:
        scope = self._scope
        if name == "sizeof":
            return types.size(scope.type(inside) or scope.type_of(inside) or "") or UNKNOWN
        if name in _CASTS or types.built_in(name) or name == "__builtin_expect":
            value = scope.at(scope.position).value(next(iter(syntax.split_arguments(inside)), "0"))
            return _converted(value, template_arguments or name)
        values = [scope.at(scope.position).value(argument) for argument in syntax.split_arguments(inside)]
        functions = scope.program.structure.of_kind(name, "function")
        if RUNTIME in values or (name.startswith("__") and not functions):
            return RUNTIME
        if len(functions) != 1:
            return UNKNOWN
        function = functions[0]
        body = scope.program.text[function.body : function.end]
        if only := re.fullmatch(r"\{\s*return\b([^;]*);\s*\}", body):
            bindings = dict(scope.bind(function, scope.arguments(template_arguments or "")))
            bindings.update(zip((parameter.name for parameter in function.parameters), values, strict=False))
            return _converted(scope.inside(function, bindings).value(only[1]), function.head)
        return RUNTIME if re.search(r"\b(?:asm|__asm__|threadIdx|blockIdx|__\w+_sync)\b", body) else UNKNOWN
