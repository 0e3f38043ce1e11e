"""Works out the conditions under which control reaches one position in a function.

A doubt is the reason, worded for the user, why it is unknown whether code is reached. An empty string means no doubt.
"""

from __future__ import annotations

import bisect
import enum
import functools
import re
from typing import NamedTuple

from kbuild.checking.analysis import syntax
from kbuild.checking.analysis.reach import assignments, values
from kbuild.checking.analysis.reach.definitions import Definition, DefinitionKind
from kbuild.checking.analysis.reach.program import Program
from kbuild.checking.analysis.reach.scope import Scope
from kbuild.checking.analysis.reach.statements import LOOPS, Construct, Statement, statement_at
from kbuild.checking.analysis.reach.values import FALSE, TRUE, Constant, Term, Value

_DEVICE_TRAPS = ("__trap", "__builtin_trap", "__builtin_unreachable", "__assert_fail", "__assertfail")
_TRAPS = (*_DEVICE_TRAPS, "abort", "exit")
_ASSUMPTIONS = ("assert", "__builtin_assume", "__assume")
_LOOP_JUMPS = ("break", "continue")
_CASE = re.compile(r"\b(?:case\b((?:[^:;{}]|::)*)|default\s*):(?!:)")
_ENDLESS_LOOP_HEADER = re.compile(r"\s*(?:true|1|[^;]*;\s*(?:true|1)?\s*;.*)\s*", re.S)
_NAMED_LAMBDA = re.compile(r"\bauto[\s&]+([\w$]+)\s*=\s*$")
_UNEVALUATED = ("decltype", "sizeof", "noexcept", "alignof", "requires", "typeid")
_SHORT_CIRCUIT = re.compile(r"\?|&&|\|\||\b(?:and|or)\b|(?<!:):(?!:)")
_NEW_OPERAND = re.compile(r".*(?:\breturn\b|\belse\b|(?<![=!<>])=(?!=)|,|\b(?:case\b(?:[^:]|::)*|default\s*):)", re.S)
_OPERATOR_SYMBOLS = {"and": "&&", "or": "||"}
_BRANCH_OR_LOOP = re.compile(r"\b(?:if|while|for)\b")
_GENERIC_LAMBDA = re.compile(r"\bauto\b[^)]*\)|\]\s*<")
_CLASS_OR_HANDLER = re.compile(r"\b(?:struct|class|catch)\b")
_DEEPEST_LAMBDA = 6


class Answer(enum.Enum):
    """Tells whether code is reached."""

    YES = enum.auto()
    NO = enum.auto()
    UNKNOWN = enum.auto()


class Folding(enum.Enum):
    """Tells which dead code the compiler removes."""

    NONE = "only `if constexpr` drops code: the rule for instantiating templates"
    DEBUG = "-G keeps both branches of a statement, and may drop what follows a jump or stands behind `&&`"
    FULL = "the optimiser drops whatever it can prove dead"


class Path(NamedTuple):
    """Holds all that must be true for control to reach a position."""

    conditions: tuple[Term, ...] = ()
    doubt: str = ""
    is_closed: bool = False  # control certainly does not get there

    def then(self, rest: Path) -> Path:
        """Returns this path followed by another."""
        return Path(self.conditions + rest.conditions, self.doubt or rest.doubt, self.is_closed or rest.is_closed)

    def with_condition(self, condition: Value, description: str) -> Path:
        """Adds a condition. If its value is unknown, adds a doubt that names it by `description` instead."""
        if isinstance(condition, Constant):
            return self if condition.number else CLOSED
        if condition is None or condition.kind == values.AGGREGATE:
            return self.with_doubt(f"the condition of {description} could not be evaluated")
        return self._replace(conditions=(*self.conditions, condition))

    def with_doubt(self, doubt: str) -> Path:
        """Adds a doubt, unless the path has one already."""
        return self._replace(doubt=self.doubt or doubt)

    def check_for_witness(self) -> Path:
        """Searches for inputs that satisfy the conditions, and adds a doubt if it finds none."""
        if self.is_closed or self.doubt or not self.conditions or values.has_witness(self.conditions):
            return self
        return self.with_doubt("no input was found that leads to it")

    @property
    def answer(self) -> Answer:
        """Tells whether control gets there. The conditions count only after the search for a witness."""
        if self.is_closed:
            return Answer.NO
        return Answer.UNKNOWN if self.doubt else Answer.YES


OPEN = Path()
CLOSED = Path(is_closed=True)


def _as_folded(condition: Value, folding: Folding) -> Value:
    """Weakens a constant condition under -G, where the compiler may keep the code that the condition rules out."""
    return values.on_some_run(condition) if folding is Folding.DEBUG else condition


def _is_simple_short_circuit(symbols: list[str]) -> bool:
    """Tells whether these operators before an operand are one `?:` around it, or a chain of only `&&` or only `||`."""
    ternary_symbols = [symbol for symbol in symbols if symbol in ("?", ":")]
    if ternary_symbols not in ([], ["?"], ["?", ":"]):
        return False
    return symbols[-1] in ("?", ":") or len(set(symbols)) == 1


class Flow:
    """Analyses control flow in the functions of one unit.

    Here a jump is anything that may keep control from the next statement: `return`, `break`, a trap, an assertion.
    `caught` names the jumps that do not leave the code in question, such as `break` for a whole loop.
    """

    def __init__(self, program: Program) -> None:
        self._program = program
        self._text = program.text
        self._statements = program.statements
        self._jumps: dict[Definition, list[tuple[int, str]]] = {}

    @functools.cached_property
    def _trapping_functions(self) -> set[str]:
        """Returns the names of the unit's device functions that may never return, whatever happens at run time."""
        outline = self._program.outline
        names = set()
        for trap in _DEVICE_TRAPS:
            for position in outline.occurrences(trap):
                function = outline.at(position)
                if function is None or function.kind is not DefinitionKind.FUNCTION or function.is_kernel:
                    continue
                body = self._text[function.body : function.end]
                if "constexpr" in body or not _BRANCH_OR_LOOP.search(body):
                    names.add(function.name)
        return names

    def _jumps_between(self, scope: Scope, start: int, end: int) -> list[tuple[int, str]]:
        """Returns the position and the name of each jump in this part of the scope's function."""
        function = scope.definition
        if function not in self._jumps:
            section = self._program.outline.section_at(function.body)
            jumps = []
            for name in ("return", "goto", *_LOOP_JUMPS, *_TRAPS, *_ASSUMPTIONS, *self._trapping_functions):
                if name in section.words:
                    jumps += [(position, name) for position in self._program.variables.uses(function, name)]
            self._jumps[function] = sorted(jumps)
        jumps = self._jumps[function]
        return jumps[bisect.bisect_left(jumps, (start,)) : bisect.bisect_left(jumps, (end,))]

    def _passes_jump(self, position: int, name: str, scope: Scope) -> Value:
        """Returns the condition under which control gets past this jump."""
        if name in _ASSUMPTIONS:
            paren = syntax.skip_space(self._text, position + len(name))
            condition = scope.at(position).value(self._text[paren + 1 : syntax.closing(self._text, paren)])
            return values.on_some_run(condition)
        # Whether the optimiser drops what follows a trap differs from case to case.
        return FALSE if name in ("return", *_LOOP_JUMPS) else None

    def _passes_sequence(self, parent: Statement, start: int, end: int, scope: Scope, caught: tuple[str, ...]) -> Value:
        """Returns the condition under which control gets from `start` to `end`, which are both directly in `parent`."""
        result: Value = TRUE
        jumps = [(position, name) for position, name in self._jumps_between(scope, start, end) if name not in caught]
        children = self._statements.children(parent)
        for child in children:
            if child.start < start or child.end > end:
                continue
            if jumps or child.form in LOOPS:
                result = values.logical_and(result, self._passes_statement(child, scope, caught))
        for position, name in jumps:
            if statement_at(children, position) is None and self._statements.end_of(position) <= end:
                result = values.logical_and(result, self._passes_jump(position, name, scope))
        return result

    def _passes_statement(self, statement: Statement, scope: Scope, caught: tuple[str, ...]) -> Value:
        """Returns the condition under which control gets past this statement."""
        if statement.form in (Construct.LAMBDA, Construct.BRACES):
            return TRUE
        jump_names = {name for _, name in self._jumps_between(scope, statement.start, statement.end)}
        if statement.form in LOOPS:
            if "break" not in jump_names and _ENDLESS_LOOP_HEADER.fullmatch(self._text, *statement.header):
                return FALSE
            caught = (*caught, *_LOOP_JUMPS)
        elif statement.form is Construct.SWITCH:
            caught = (*caught, "break")
        if not jump_names.difference(caught):
            return TRUE
        if statement.form in (Construct.BLOCK, Construct.PLAIN):
            return self._passes_sequence(statement, statement.start, statement.end, scope, caught)
        if statement.form is Construct.SWITCH:
            return None
        passes_body, *remaining = (self._passes_statement(branch, scope, caught) for branch in statement.branches)
        if statement.form not in LOOPS:
            passes_else = remaining[0] if remaining else TRUE
            if passes_body == passes_else:
                return passes_body
            return values.select(assignments.condition_of(statement, scope), passes_body, passes_else)
        # Every trip must get through the body, so the condition is known only if it is the same on all trips.
        if isinstance(passes_body, Term):
            depends_on_trip = any(variable.is_counter for variable in passes_body.inputs)
            return passes_body if passes_body.inputs and not depends_on_trip else None
        return passes_body if passes_body == TRUE else None

    def _reaches_in_switch(self, switch: Statement, position: int, scope: Scope) -> Value:
        """Returns the condition under which a `switch` reaches a position in its body, falling through included."""
        body = switch.branches[0]
        children = self._statements.children(body)
        selector = assignments.condition_of(switch, scope)
        labels = [
            label
            for label in _CASE.finditer(self._text, body.start, body.end)
            if statement_at(children, label.start()) is None
        ]
        takes_case = {
            label: values.binary("==", selector, scope.at(label.start()).value(label[1]))
            for label in labels
            if label[1]
        }
        takes_default: Value = TRUE
        for condition in takes_case.values():
            takes_default = values.logical_and(takes_default, values.logical_not(condition))
        result: Value = FALSE
        earlier_labels = [label for label in labels if label.end() <= position]
        case_ends = [*(label.start() for label in earlier_labels[1:]), position]
        for label, end in zip(earlier_labels, case_ends, strict=False):
            result = values.logical_or(takes_case.get(label, takes_default), result)
            result = values.logical_and(self._passes_sequence(body, label.end(), end, scope, ()), result)
        return result

    def is_unevaluated(self, position: int) -> bool:
        """Tells whether the position is inside the operand of `decltype`, `sizeof` or the like."""
        paren = self._program.variables.open_parenthesis(position)
        while paren is not None:
            if syntax.name_before(self._text, paren)[0] in _UNEVALUATED:
                return True
            paren = self._program.variables.open_parenthesis(paren)
        return False

    def _enter_operand(self, path: Path, start: int, end: int, scope: Scope, folding: Folding) -> Path:
        """Adds to the path the condition that any `?:`, `&&` or `||` from `start` to `end` puts on what follows."""
        flat = syntax.flattened(self._text[start:end])
        prefix = _NEW_OPERAND.match(flat)
        expression_start = prefix.end() if prefix else 0
        operators = list(_SHORT_CIRCUIT.finditer(flat, expression_start))
        if not operators:
            return path
        symbols = [_OPERATOR_SYMBOLS.get(operator[0], operator[0]) for operator in operators]
        deciding = operators[symbols.index("?")] if "?" in symbols else operators[-1]
        condition = scope.at(start).value(self._text[start + expression_start : start + deciding.start()])
        if not _is_simple_short_circuit(symbols):
            condition = None
        if symbols[-1] in (":", "||"):
            condition = values.logical_not(condition)
        return path.with_condition(_as_folded(condition, folding), "the operator before it")

    def _path_in_expression(self, position: int, earliest: int, scope: Scope, folding: Folding) -> Path:
        """Returns the path to a position inside its expression: `a ? here : b`, `a && here` or `decltype(here)`.

        The expression starts no sooner than `earliest`.
        """
        if self.is_unevaluated(position):
            return OPEN.with_doubt("it is in an operand that is not evaluated") if folding is Folding.NONE else CLOSED
        if folding is Folding.NONE:
            return OPEN
        path = OPEN
        start = max(self._statements.start_of(position), earliest)
        end = position
        # Go outwards, one level of parentheses at a time.
        while end > start:
            paren = self._program.variables.open_parenthesis(end)
            level_start = start if paren is None or paren < start else paren + 1
            path = self._enter_operand(path, level_start, end, scope, folding)
            end = level_start - 1
        return path

    def _path_to_lambda_call(self, body: Statement, scope: Scope, folding: Folding, depth: int) -> Path:
        """Returns the path to a call of the lambda, which must be open as well as the path to its definition."""
        text = self._text
        is_generic = _GENERIC_LAMBDA.search(text[slice(*body.header)]) is not None
        if folding is Folding.NONE and not is_generic:
            return OPEN
        if text.startswith("(", syntax.skip_space(text, body.end)):
            return OPEN  # it is called at once
        declaration = _NAMED_LAMBDA.search(text, self._statements.start_of(body.header[0]), body.header[0])
        if declaration is None or depth > _DEEPEST_LAMBDA:
            return OPEN.with_doubt("it is in a lambda that is handed on")
        name = declaration[1]
        local = scope.at(body.end).local(name)
        result = CLOSED
        for use in self._program.variables.uses(scope.definition, name):
            if use > body.end and scope.at(use + 1).local(name) is local:
                path = self.path(scope, use, folding, depth + 1)
                if not text.startswith("(", syntax.skip_space(text, use + len(name))):
                    path = path.with_doubt("it is in a lambda that is handed on")
                if path.answer is Answer.YES:
                    return path
                if not path.is_closed:
                    result = path
        return result

    def _path_to_braces(self, braces: Statement, parent: Statement | None, scope: Scope, folding: Folding) -> Path:
        """Returns the path to a lambda, an initialiser or a local class, inside the expression that contains it."""
        start = braces.header[0] or braces.start
        path = self._path_in_expression(start, parent.start if parent else start, scope, folding)
        if _CLASS_OR_HANDLER.search(self._text[self._statements.start_of(start) : start]):
            return path.with_doubt("it is in a local class or a handler")
        return path

    def _enter_branch(self, path: Path, statement: Statement, branch: Statement, scope: Scope) -> Path:
        """Adds to the path the condition under which an `if` or a loop runs this branch."""
        condition = assignments.condition_of(statement, scope)
        if statement.form is Construct.CONSTEXPR and not isinstance(condition, Constant):
            condition = None
        if branch is not statement.branches[0]:
            condition = values.logical_not(condition)
        return path.with_condition(condition, f"the `{statement.form.value}` around it")

    def path(self, scope: Scope, position: int, folding: Folding, depth: int = 0) -> Path:
        """Returns the path from the start of the scope's function to this position. `depth` counts lambdas."""
        function = scope.definition
        if function.kind is not DefinitionKind.FUNCTION or position < function.body:
            return OPEN
        drops_dead_code = folding is not Folding.NONE
        around = self._statements.around(function, position)
        path = self._path_in_expression(position, around[-1].start, scope, folding)
        for parent, statement, child in zip([None, *around], around, [*around[1:], None], strict=False):
            if path.is_closed:
                break
            form = statement.form
            if form is Construct.LAMBDA:
                path = path.then(self._path_to_lambda_call(statement, scope, folding, depth))
            if form in (Construct.LAMBDA, Construct.BRACES):
                path = path.then(self._path_to_braces(statement, parent, scope, folding))
            if child is None or child not in statement.branches:
                # The position is in a control statement's header, or in a sequence of statements.
                if not drops_dead_code:
                    continue
                if form is Construct.FOR and self._text.count(";", statement.header[0], position) > 1:
                    path = path.with_doubt("it is in the step of a loop")
                is_switch_body = parent is not None and parent.form is Construct.SWITCH
                if not statement.branches and not is_switch_body:
                    end = child.start if child else position
                    passes = self._passes_sequence(statement, statement.start, end, scope, ())
                    path = path.with_condition(_as_folded(passes, folding), "a jump before it")
            elif form is Construct.SWITCH:
                if drops_dead_code:
                    # Stop at the statement in the switch's body that contains the position.
                    end = position if child is around[-1] else around[around.index(statement) + 2].start
                    reaches = self._reaches_in_switch(statement, end, scope)
                    path = path.with_condition(_as_folded(reaches, folding), "the `switch` around it")
            elif form is Construct.DO:
                continue  # its body always runs
            elif form is Construct.CONSTEXPR or folding is Folding.FULL:
                path = self._enter_branch(path, statement, child, scope)
        if drops_dead_code and path != OPEN and self._program.variables.uses(function, "goto"):
            return OPEN.with_doubt("its function has a `goto`")
        return path
