"""The conditions under which control gets to one place in a function."""

from __future__ import annotations

import bisect
import enum
import functools
import re
from typing import NamedTuple

from kbuild.checking.analysis import syntax
from kbuild.checking.analysis.reach import assignments, values
from kbuild.checking.analysis.reach.definitions import Definition, Kind
from kbuild.checking.analysis.reach.program import Program
from kbuild.checking.analysis.reach.scope import Scope
from kbuild.checking.analysis.reach.statements import LOOPS, Construct, Statement, holding
from kbuild.checking.analysis.reach.values import FALSE, TRUE, Constant, Term, Value

_TRAPS = ("__trap", "__builtin_trap", "__builtin_unreachable", "__assert_fail", "__assertfail", "abort", "exit")
_ASSUMPTIONS = ("assert", "__builtin_assume", "__assume")
_LOOP_JUMPS = ("break", "continue")
_CASE = re.compile(r"\b(?:case\b((?:[^:;{}]|::)*)|default\s*):(?!:)")
_FOREVER = re.compile(r"\s*(?:true|1|[^;]*;\s*(?:true|1)?\s*;.*)\s*", re.S)
_NAMED_LAMBDA = re.compile(r"\bauto[\s&]+([\w$]+)\s*=\s*$")
_UNEVALUATED = ("decltype", "sizeof", "noexcept", "alignof", "requires", "typeid")
_SHORT_CIRCUIT = re.compile(r"\?|&&|\|\||\b(?:and|or)\b|(?<!:):(?!:)")
_NEW_OPERAND = re.compile(r".*(?:\breturn\b|\belse\b|(?<![=!<>])=(?!=)|,|\b(?:case\b(?:[^:]|::)*|default\s*):)", re.S)
_DEEPEST_LAMBDA = 6


class Answer(enum.Enum):
    YES = enum.auto()
    NO = enum.auto()
    UNKNOWN = enum.auto()


class Folding(enum.Enum):
    NONE = "only `if constexpr` drops code: the rule for instantiating templates"
    DEBUG = "-G keeps both branches of a statement, and may drop what follows a jump or stands behind `&&`"
    FULL = "the optimiser drops whatever it can prove dead"


class Path(NamedTuple):
    """All that must hold for control to get somewhere."""

    conditions: tuple[Term, ...] = ()
    doubt: str = ""
    is_closed: bool = False

    def then(self, other: Path) -> Path:
        return Path(self.conditions + other.conditions, self.doubt or other.doubt, self.is_closed or other.is_closed)

    def requiring(self, condition: Value, what: str) -> Path:
        if isinstance(condition, Constant):
            return self if condition.number else CLOSED
        if condition is None or condition.kind == values.AGGREGATE:
            return self.doubting(f"the condition of {what} could not be evaluated")
        return self._replace(conditions=(*self.conditions, condition))

    def doubting(self, why: str) -> Path:
        return self._replace(doubt=self.doubt or why)

    def settled(self) -> Path:
        """Adds a doubt, unless there is a witness."""
        if self.is_closed or self.doubt or not self.conditions or values.has_witness(self.conditions):
            return self
        return self.doubting("no input was found that leads to it")

    @property
    def answer(self) -> Answer:
        return Answer.NO if self.is_closed else Answer.UNKNOWN if self.doubt else Answer.YES


OPEN, CLOSED = Path(), Path(is_closed=True)


def _as_folded(condition: Value, folding: Folding) -> Value:
    return values.on_some_run(condition) if folding is Folding.DEBUG else condition


class Flow:
    def __init__(self, program: Program) -> None:
        self._program = program
        self._text = program.text
        self._statements = program.statements
        self._jumps: dict[Definition, list[tuple[int, str]]] = {}

    @functools.cached_property
    def _stoppers(self) -> set[str]:
        """The unit's device functions that may never return, whatever happens at run time."""
        outline = self._program.outline
        holders = (outline.at(position) for trap in _TRAPS[:5] for position in outline.occurrences(trap))
        functions = (one for one in holders if one and one.kind is Kind.FUNCTION and not one.is_kernel)
        bodies = ((one.name, self._text[one.body : one.end]) for one in functions)
        return {name for name, body in bodies if "constexpr" in body or not re.search(r"\b(?:if|while|for)\b", body)}

    def _jumps_between(self, scope: Scope, start: int, end: int) -> list[tuple[int, str]]:
        function = scope.definition
        if function not in self._jumps:
            names = ("return", "goto", *_LOOP_JUMPS, *_TRAPS, *_ASSUMPTIONS, *self._stoppers)
            section = self._program.outline.section_at(function.body)
            present = (name for name in names if name in section.words)
            found = ((at, name) for name in present for at in self._program.variables.uses(function, name))
            self._jumps[function] = sorted(found)
        jumps = self._jumps[function]
        return jumps[bisect.bisect_left(jumps, (start,)) : bisect.bisect_left(jumps, (end,))]

    def _past_jump(self, position: int, name: str, scope: Scope) -> Value:
        if name in _ASSUMPTIONS:
            paren = syntax.skip_space(self._text, position + len(name))
            condition = scope.at(position).value(self._text[paren + 1 : syntax.closing(self._text, paren)])
            return values.on_some_run(condition)
        # Whether the optimiser drops what follows a trap differs from case to case.
        return FALSE if name in ("return", *_LOOP_JUMPS) else None

    def _past_sequence(self, holder: Statement, start: int, end: int, scope: Scope, caught: tuple[str, ...]) -> Value:
        """The condition that control gets from `start` to `end`, both directly in `holder`."""
        result: Value = TRUE
        jumps = [jump for jump in self._jumps_between(scope, start, end) if jump[1] not in caught]
        children = self._statements.children(holder)
        for child in children:
            if start <= child.start and child.end <= end and (jumps or child.form in LOOPS):
                result = values.both(result, self._past(child, scope, caught))
        for position, name in jumps:
            if holding(children, position) is None and self._statements.end_of(position) <= end:
                result = values.both(result, self._past_jump(position, name, scope))
        return result

    def _past(self, statement: Statement, scope: Scope, caught: tuple[str, ...]) -> Value:
        """The condition that control gets past this statement. The jumps in `caught` do not leave it."""
        if statement.form in (Construct.LAMBDA, Construct.BRACES):
            return TRUE
        names = {name for _, name in self._jumps_between(scope, statement.start, statement.end)}
        if statement.form in LOOPS and "break" not in names and _FOREVER.fullmatch(self._text, *statement.header):
            return FALSE
        if statement.form in (*LOOPS, Construct.SWITCH):
            caught = (*caught, *(_LOOP_JUMPS if statement.form in LOOPS else ("break",)))
        if not names.difference(caught):
            return TRUE
        if statement.form in (Construct.BLOCK, Construct.PLAIN):
            return self._past_sequence(statement, statement.start, statement.end, scope, caught)
        if statement.form is Construct.SWITCH:
            return None
        first, second = [*(self._past(branch, scope, caught) for branch in statement.branches), TRUE][:2]
        if statement.form not in LOOPS:
            return (
                first if first == second else values.chosen(assignments.condition_of(statement, scope), first, second)
            )
        # Every trip must get through, and we know only what holds on all trips alike.
        is_steady = isinstance(first, Term) and first.inputs and not any(one.is_counter for one in first.inputs)
        return first if first == TRUE or is_steady else None

    def _in_switch(self, switch: Statement, position: int, scope: Scope) -> Value:
        body = switch.branches[0]
        children, selector = self._statements.children(body), assignments.condition_of(switch, scope)
        labels = [
            label
            for label in _CASE.finditer(self._text, body.start, body.end)
            if holding(children, label.start()) is None
        ]
        matches = {
            label: values.binary("==", selector, scope.at(label.start()).value(label[1]))
            for label in labels
            if label[1]
        }
        default: Value = TRUE
        for match in matches.values():
            default = values.both(default, values.negated(match))
        result: Value = FALSE
        before = [label for label in labels if label.end() <= position]
        for label, end in zip(before, [*(label.start() for label in before[1:]), position], strict=False):
            result = values.either(matches.get(label, default), result)
            result = values.both(self._past_sequence(body, label.end(), end, scope, ()), result)
        return result

    def is_unevaluated(self, position: int) -> bool:
        while (paren := self._program.variables.open_parenthesis(position)) is not None:
            if syntax.name_before(self._text, position := paren)[0] in _UNEVALUATED:
                return True
        return False

    def _within_expression(self, position: int, floor: int, scope: Scope, folding: Folding) -> Path:
        """`a ? here : b`, `a && here` and `decltype(here)`."""
        if self.is_unevaluated(position):
            return OPEN.doubting("it is in an operand that is not evaluated") if folding is Folding.NONE else CLOSED
        path, end = OPEN, position
        start = max(self._statements.start_of(position), floor)
        while end > start:
            paren = self._program.variables.open_parenthesis(end)
            begin = start if paren is None or paren < start else paren + 1
            flat = syntax.flattened(self._text[begin:end])
            skipped = operand.end() if (operand := _NEW_OPERAND.match(flat)) else 0
            marks = list(_SHORT_CIRCUIT.finditer(flat, skipped)) if folding is not Folding.NONE else []
            symbols = [{"and": "&&", "or": "||"}.get(mark[0], mark[0]) for mark in marks]
            if marks:
                conditional = [symbol for symbol in symbols if symbol in "?:"]
                cut = marks[symbols.index("?")] if "?" in symbols else marks[-1]
                condition = scope.at(begin).value(self._text[begin + skipped : begin + cut.start()])
                if conditional not in (["?"], ["?", ":"], []) or (symbols[-1] not in "?:" and len(set(symbols)) > 1):
                    condition = None
                holds = values.negated(condition) if symbols[-1] in (":", "||") else condition
                path = path.requiring(_as_folded(holds, folding), "the operator before it")
            end = begin - 1
        return path

    def _into_lambda(self, body: Statement, scope: Scope, folding: Folding, depth: int) -> Path:
        """The path to a call of the lambda, in place of the path to its definition."""
        text, header = self._text, self._text[slice(*body.header)]
        is_generic = re.search(r"\bauto\b[^)]*\)|\]\s*<", header) is not None
        if folding is Folding.NONE and not is_generic:
            return OPEN
        if text.startswith("(", syntax.skip_space(text, body.end)):
            return OPEN
        named = _NAMED_LAMBDA.search(text, self._statements.start_of(body.header[0]), body.header[0])
        if named is None or depth > _DEEPEST_LAMBDA:
            return OPEN.doubting("it is in a lambda that is handed on")
        result = CLOSED
        local = scope.at(body.end).local(named[1])
        for use in self._program.variables.uses(scope.definition, named[1]):
            if use > body.end and scope.at(use + 1).local(named[1]) is local:
                path = self.path(scope, use, folding, depth + 1)
                if not text.startswith("(", syntax.skip_space(text, use + len(named[1]))):
                    path = path.doubting("it is in a lambda that is handed on")
                if path.answer is Answer.YES:
                    return path
                result = result if path.is_closed else path
        return result

    def path(self, scope: Scope, position: int, folding: Folding, depth: int = 0) -> Path:
        function = scope.definition
        if function.kind is not Kind.FUNCTION or position < function.body:
            return OPEN
        around = self._statements.around(function, position)
        path = self._within_expression(position, around[-1].start, scope, folding)
        for outer, statement, inner in zip([None, *around], around, [*around[1:], None], strict=False):
            if path.is_closed:
                break
            what = f"the `{statement.form.value}` around it"
            if statement.form is Construct.LAMBDA:
                path = path.then(self._into_lambda(statement, scope, folding, depth))
            if statement.form in (Construct.LAMBDA, Construct.BRACES):
                start = statement.header[0] or statement.start
                path = path.then(self._within_expression(start, outer.start if outer else start, scope, folding))
                if re.search(r"\b(?:struct|class|catch)\b", self._text[self._statements.start_of(start) : start]):
                    path = path.doubting("it is in a local class or a handler")
            if inner not in statement.branches:
                if (
                    statement.form is Construct.FOR
                    and folding is not Folding.NONE
                    and self._text.count(";", statement.header[0], position) > 1
                ):
                    path = path.doubting("it is in the step of a loop")
                if (
                    folding is not Folding.NONE
                    and not statement.branches
                    and not (outer and outer.form is Construct.SWITCH)
                ):
                    end = inner.start if inner else position
                    passes = self._past_sequence(statement, statement.start, end, scope, ())
                    path = path.requiring(_as_folded(passes, folding), "a jump before it")
            elif statement.form is Construct.SWITCH and folding is not Folding.NONE:
                end = around[around.index(statement) + 2].start if inner is not around[-1] else position
                path = path.requiring(_as_folded(self._in_switch(statement, end, scope), folding), what)
            elif statement.form is Construct.CONSTEXPR or (
                folding is Folding.FULL and statement.form is not Construct.DO
            ):
                condition = assignments.condition_of(statement, scope)
                if statement.form is Construct.CONSTEXPR and not isinstance(condition, Constant):
                    condition = None
                path = path.requiring(condition if inner is statement.branches[0] else values.negated(condition), what)
        if folding is not Folding.NONE and path != OPEN and self._program.variables.uses(function, "goto"):
            return OPEN.doubting("its function has a `goto`")
        return path
