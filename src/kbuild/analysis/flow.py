"""Decides whether the compiler keeps the code at one place in a function.

nvcc drops a branch whose condition it can work out, before ptxas sees it. A condition on run-time values
keeps both branches. Only a condition that the compiler may know and we do not is a doubt.
"""

from __future__ import annotations

import bisect
import functools
import re
from typing import NamedTuple

from kbuild.analysis import syntax
from kbuild.analysis.expression import RUNTIME, UNKNOWN, Value
from kbuild.analysis.semantics import Program, Scope

# None: dropped. "": kept. Any other text: why it may be either.
Gate = str | None

_JUMPS = ("return", "break", "continue", "goto", "__trap", "__builtin_unreachable")
_CONTROL = re.compile(rf"\{{|\b(?:if|for|while|switch|do|{'|'.join(_JUMPS)})\b")
_LABEL = re.compile(r"[;{}]\s*(?:case\b((?:[^:;{}]|::)*)|[A-Za-z_]\w*\s*):(?!:)")
_CASE = re.compile(r"\b(?:case\b((?:[^:;{}]|::)*)|default\s*):(?!:)")
_ELSE = re.compile(r"\s*else\b")
_END_OF_STATEMENT = re.compile(r"[;{}]")
_NAMED_LAMBDA = re.compile(r"\bauto[\s&]+([\w$]+)\s*=\s*\[")
_UNEVALUATED = re.compile(r"\b(?:decltype|sizeof|noexcept)\s*\(")
_DEEPEST = 200


class Node(NamedTuple):
    kind: str  # a keyword, "constexpr" for `if constexpr`, "{", "jump" or "plain"
    start: int
    end: int
    header: tuple[int, int] = (0, 0)
    branches: tuple[Node, ...] = ()


def both(first: Gate, second: Gate) -> Gate:
    return None if first is None or second is None else first or second


def _between(positions: list[int], start: int, end: int) -> list[int]:
    """The first of the sorted positions in this range, or nothing."""
    index = bisect.bisect_left(positions, start)
    return positions[index : index + 1] if index < len(positions) and positions[index] < end else []


class Flow:
    def __init__(self, program: Program) -> None:
        self._text = program.text
        self._closer = program.structure.closer
        self._parsed: dict[tuple[str, int], list[Node]] = {}
        self._values: dict[object, Value] = {}

    def _positions(self, *keywords: str) -> list[int]:
        return sorted(position for keyword in keywords for position in syntax.occurrences(self._text, keyword))

    @functools.cached_property
    def _jumps(self) -> list[int]:
        return self._positions(*_JUMPS)

    @functools.cached_property
    def _controls(self) -> list[int]:
        return sorted((*self._closer, *self._jumps, *self._positions("if", "for", "while", "switch", "do")))

    def _statement_end(self, position: int) -> int:
        while (stop := _END_OF_STATEMENT.search(self._text, position)) and stop[0] == "{":
            position = self._closer[stop.start()] + 1
        return len(self._text) if stop is None else stop.end() - (stop[0] == "}")

    def _statement(self, position: int) -> Node:
        text, start = self._text, syntax.skip_space(self._text, position)
        control = _CONTROL.match(text, start)
        if control is None:
            return Node("plain", start, self._statement_end(start))
        keyword = control[0]
        if keyword == "{":
            return Node("{", start, self._closer[start] + 1)
        if keyword == "do":
            body = self._statement(control.end())
            return Node("do", start, self._statement_end(body.end), branches=(body,))
        if keyword in _JUMPS:
            return Node("jump", start, self._statement_end(start))
        paren = text.find("(", start, start + 200)
        if paren < 0:
            return Node("plain", start, control.end())
        header = (paren + 1, syntax.closing(text, paren))
        branches = [self._statement(header[1] + 1)]
        if keyword == "if" and (otherwise := _ELSE.match(text, branches[0].end)):
            branches.append(self._statement(otherwise.end()))
        kind = "constexpr" if "constexpr" in text[start:paren] else keyword
        return Node(kind, start, max(branches[-1].end, control.end()), header, tuple(branches))

    def _children(self, node: Node) -> list[Node]:
        """The control statements and the braces directly in a block or in a plain statement."""
        if node[:2] not in self._parsed:
            found, position = [], node.start + (node.kind != "plain")
            while control := _between(self._controls, position, node.end):
                child = self._statement(control[0])
                # In malformed code a keyword may start no statement, and must not become its own child.
                found += [child] if child.kind != "plain" else []
                position = max(child.end if child.kind != "plain" else 0, control[0] + 1)
            self._parsed[node[:2]] = found
        return self._parsed[node[:2]]

    def _is_statement(self, node: Node) -> bool:
        """False for the braces of a lambda, an initialiser or a local class."""
        return node.kind != "{" or self._text[syntax.skip_space_back(self._text, node.start) - 1] in ";{}:"

    def _condition(self, node: Node, scope: Scope, folding: bool) -> Value:
        if not folding and node.kind != "constexpr":
            return RUNTIME
        key = (node.start, *scope.bindings.items())
        if key not in self._values:
            self._values[key] = self._evaluated(node, scope)
        return self._values[key]

    def _evaluated(self, node: Node, scope: Scope) -> Value:
        start, end = node.header
        parts = self._text[start:end].split(";")
        if node.kind == "for":
            counter = re.fullmatch(r"[\w\s:]*?([\w$]+)\s*=([^,]*)", parts[0]) if len(parts) == 3 else None
            if counter is None or not parts[1].strip():
                return RUNTIME
            first = re.sub(rf"(?<![\w.]){re.escape(counter[1])}\b", lambda _: f"({counter[2]})", parts[1])
            return scope.at(start).value(first)
        value = scope.at(end).value(parts[-1])
        return UNKNOWN if node.kind == "constexpr" and value is RUNTIME else value

    def _doubt(self, node: Node) -> str:
        keyword = "if constexpr" if node.kind == "constexpr" else node.kind
        return f"the condition of the `{keyword}` around or before it could not be evaluated"

    def _falls_through(self, node: Node, scope: Scope) -> Gate:
        """Whether control may get past this statement."""
        if node.kind == "jump":
            return None
        if node.kind not in ("if", "constexpr", "{") or not _between(self._jumps, node.start, node.end):
            return ""
        if node.kind == "{":
            gate: Gate = ""
            for child in filter(self._is_statement, self._children(node)):
                gate = both(gate, self._falls_through(child, scope))
            return "" if gate != "" and _LABEL.search(self._text, node.start, node.end) else gate
        yes, no = [*(self._falls_through(branch, scope) for branch in node.branches), ""][:2]
        if yes == no:
            return yes
        value = self._condition(node, scope, True)
        if isinstance(value, int):
            return yes if value else no
        return "" if value is RUNTIME else self._doubt(node)

    def _case(self, node: Node, scope: Scope, position: int, selector: int) -> Gate:
        """Whether a switch on a known value gets to `position`."""
        body = node.branches[0]
        children = self._children(body)
        labels = [
            (label.start(), scope.at(label.start()).value(label[1]) if label[1] else None)
            for label in _CASE.finditer(self._text, body.start, body.end)
            if not any(child.start <= label.start() < child.end for child in children)
        ]
        if any(value in (UNKNOWN, RUNTIME) for _, value in labels):
            return self._doubt(node)
        entry = next((start for wanted in (selector, None) for start, value in labels if value == wanted), body.end)
        gate: Gate = "" if entry <= position else None
        for child in children:
            if entry < child.start and child.end <= position:
                gate = both(gate, self._falls_through(child, scope))
        return gate

    def _enclosed(self, braces: Node, scope: Scope, folding: bool, depth: int) -> Gate:
        """Whether the body of a lambda or of a local class is used."""
        text = self._text
        before = text[self._statement_start(braces.start) : braces.start]
        if re.search(r"\b(?:struct|class)\b", before):
            return "it is in a local class"
        named = _NAMED_LAMBDA.search(before)
        if named is None or text.startswith("(", syntax.skip_space(text, braces.end)):
            return ""
        uses = syntax.occurrences(text, named[1], braces.end, scope.definition.end)
        gates = [gate for use in uses if (gate := self._gate(scope, use, folding, depth + 16)) is not None]
        return min(gates, default=None if folding else "")

    def _statement_start(self, position: int) -> int:
        window = max(position - 2000, 0)
        return max(window, *(self._text.rfind(mark, window, position) + 1 for mark in ";{}"))

    def _within_expression(self, scope: Scope, position: int, folding: bool) -> Gate:
        """`a ? here : b`, `a && here` and `decltype(here)`."""
        start = self._statement_start(position)
        before = self._text[start:position]
        if any(syntax.closing(before, call.end() - 1) == len(before) for call in _UNEVALUATED.finditer(before)):
            return None
        if not folding or not re.search(r"\?|&&|\|\|", before):
            return ""
        while (opened := syntax.flattened(before).rfind("(")) >= 0 and syntax.closing(before, opened) == len(before):
            if re.search(r"\?|&&|\|\|", syntax.flattened(before[:opened])):
                before = before[:opened]
                break
            before = before[opened + 1 :]
        flat = syntax.flattened(before)
        guard = re.search(
            r"(?:^|\breturn\b|(?<![=!<>])=(?!=)|,)((?:(?!\breturn\b)[^?,=]|[=!<>]=)*)(\?|&&|\|\|)[^,]*$", flat
        )
        if guard is None:
            return ""
        value = scope.at(start).value(before[slice(*guard.span(1))])
        wanted = guard[2] == "&&" or (guard[2] == "?" and ":" not in flat[guard.end(2) :].replace("::", ""))
        if isinstance(value, int):
            return "" if bool(value) == wanted else None
        return "" if value is RUNTIME else "the condition before it could not be evaluated"

    def gate(self, scope: Scope, position: int, folding: bool) -> Gate:
        """Without `folding`, only `if constexpr` drops code: that is the rule for instantiating templates."""
        try:
            return self._gate(scope, position, folding, 0)
        except RecursionError:
            return "its function nests too deeply to follow"

    def _gate(self, scope: Scope, position: int, folding: bool, depth: int) -> Gate:
        definition = scope.definition
        if depth > _DEEPEST:
            return "its function nests too deeply to follow"
        node: Node | None = Node("plain", definition.body, definition.end)
        gate = self._within_expression(scope, position, folding)
        while node and gate is not None:
            children = node.branches if node.branches else self._children(node)
            inner = next((child for child in children if child.start <= position < child.end), None)
            if not node.branches:
                exits = folding and node.kind == "{" and _between(self._jumps, node.start, position)
                for child in children if exits else ():
                    if child.end <= position and self._is_statement(child):
                        past = self._falls_through(child, scope)
                        if past != "" and not _LABEL.search(self._text, child.end - 1, position):
                            gate = both(gate, past)
                if inner and inner.end < definition.end and not self._is_statement(inner):
                    gate = both(gate, self._enclosed(inner, scope, folding, depth))
            elif inner and node.kind != "do":
                value = self._condition(node, scope, folding)
                if value is UNKNOWN:
                    gate = both(gate, self._doubt(node))
                elif isinstance(value, int) and node.kind == "switch":
                    gate = both(gate, self._case(node, scope, position, value))
                elif isinstance(value, int) and bool(value) != (inner is children[0]):
                    gate = None
            node = inner
        return gate
