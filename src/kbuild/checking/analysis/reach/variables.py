"""A function's local names: where each is declared, and what may change it."""

from __future__ import annotations

import bisect
import enum
import re
from typing import NamedTuple

from kbuild.checking.analysis import syntax
from kbuild.checking.analysis.reach.definitions import CALLABLE, Definition, Kind
from kbuild.checking.analysis.reach.outline import Outline
from kbuild.checking.analysis.reach.statements import UNEXPANDED, Construct, Statement, Statements
from kbuild.project.sources.text import words

_NOT_TYPES = words("return else case goto new delete sizeof throw do and or not co_return namespace")
_LOOKS_AT_ITS_VALUE = words("if while switch constexpr for return sizeof static_assert decltype")
_AFTER_DECLARED = re.compile(r"\s*((?:\[[^\]]*\]\s*)*)(=(?!=)|[{(;,)\]]|:(?!:))")
_TYPE = r"[A-Za-z_:][\w$\s:]*(?:(?:<\s*>|(?<=decltype)\(\s*\))[\w\s:]*)*"
_POINTERS = r"(?:[*&.\s]|const\b|__restrict(?:__)?\b)*"
_HEAD = re.compile(_TYPE + _POINTERS)
_LATER_DECLARATOR = re.compile(rf"({_TYPE}){_POINTERS}(?<![\w$:])[\w$]+\s*(?:[=\[({{].*)?,({_POINTERS})", re.S)
_LEAD = re.compile(r"\s*(?:(?:case\b(?:[^:]|::)*|default\s*):(?!:)\s*)*")
_USING = re.compile(r"using\s+[\w\s:]*::\s*([\w$]+)\s*;")
_BINDING = re.compile(r"\bauto[\s&]*\[[\w\s,]*$")
_ASSIGNED = re.compile(r"\s*(?:((?:[-+*/%&|^]|<<|>>)?)=(?!=)|(\+\+|--))")
_PATH = re.compile(r"\s*(?:(?:\.|(->))\s*[\w$]+|(\[))")
_TAKES_VALUES = re.compile(
    r"__\w+|atomic\w+|make_\w+|f?(?:min|max|abs)f?|printf|assert|u?int\d*(?:_t)?|unsigned|long|float|double|bool|size_t"
)
_ASM_OUTPUT = re.compile(r'"\s*\(\s*$')


class Local(NamedTuple):
    position: int
    type: str  # "" if it is not known; "using" for an alias
    initialiser: str | None
    scope_end: int
    statement: Statement | None = None  # the `for` or the `if` in whose header it is declared


class Effect(enum.Enum):
    ASSIGNS = enum.auto()
    ASM_OUTPUT = enum.auto()
    STORES = enum.auto()  # to a member, to an element or through it
    ESCAPES = enum.auto()  # it may change where we do not see it


class Change(NamedTuple):
    position: int
    effect: Effect
    symbol: str = ""  # the `+` of `+=`
    expression: str = ""
    part: str = ""  # the `[1]` or the `.x` that is stored to


class _LocalsSoFar(dict[str, tuple[list[Local], int]]):
    """For each name, its declarations among the first so many of its uses."""


def _unqualified(text: str, name: str, start: int, end: int) -> list[int]:
    return [at for at in syntax.occurrences(text, name, start, end) if not text.endswith((".", "->", "::"), 0, at)]


class Variables:
    def __init__(self, outline: Outline, statements: Statements, unmasked: str) -> None:
        self._outline = outline
        self._text = outline.text
        self._unmasked = unmasked
        self._statements = statements
        self._changes: dict[tuple[Definition, str, int], list[Change]] = {}

    def uses(self, function: Definition, name: str) -> list[int]:
        """Where the name stands in the body, other than as a member or behind a qualifier."""
        return function.memo.once(_unqualified, self._text, name, function.body, function.end)

    def brought_in(self, function: Definition) -> list[str]:
        """The names of the using-declarations in its body."""
        uses = self.uses(function, "using") if function.kind is Kind.FUNCTION else ()
        return [match[1] for use in uses if (match := _USING.match(self._text, use))]

    def local(self, function: Definition, name: str, position: int) -> Local | None:
        """The declaration of `name` that is in force at `position`."""
        if function.kind is not Kind.FUNCTION or not (uses := self.uses(function, name)):
            return None
        known = function.memo.part(_LocalsSoFar)
        found, looked_at = known.get(name, ([], 0))
        wanted = bisect.bisect_left(uses, position)
        if wanted > looked_at:
            found += filter(None, (self._declaration(function, at, at + len(name)) for at in uses[looked_at:wanted]))
            known[name] = (found, wanted)
        for index in range(bisect.bisect_left(found, (position,)) - 1, -1, -1):
            if position < found[index].scope_end:
                return found[index]
        return None

    def open_parenthesis(self, position: int) -> int | None:
        """The bracket that is open at this position, within its statement."""
        return self._outline.section_at(position).memo.once(Variables._open_parenthesis, self, position)

    def _open_parenthesis(self, position: int) -> int | None:
        start, depth = self._statements.start_of(position), 0
        for mark in reversed(list(syntax.BRACKET.finditer(self._text, start, position))):
            depth += 1 if mark[1] else -1
            if depth < 0:
                return mark.start()
        return None

    def _declaration(self, function: Definition, start: int, end: int) -> Local | None:
        text, last = self._text, syntax.skip_space_back(self._text, start)
        if not (syntax.is_name_character(text[last - 1]) or text[last - 1] in "*&>,[)"):
            return None
        if not (after := _AFTER_DECLARED.match(text, end)):
            return None
        begin, bracket = self._statements.start_of(start), self.open_parenthesis(start)
        block_end = self._outline.braces.closer(self._outline.braces.open_at(start))
        if bracket is not None and text[bracket] == "[":
            is_capture = after[2] == "=" and text[last - 1] in "[,&"
            if is_capture or _BINDING.search(text, begin, start):
                return Local(start, "", None, block_end)
            return None
        if bracket is not None and (word := syntax.name_before(text, bracket)[0]) not in (
            "for",
            "if",
            "while",
            "switch",
        ):
            is_lambda = word in ("", "__device__", "__host__") or (
                UNEXPANDED.fullmatch(word) and text[begin:bracket].rstrip().removesuffix(word).rstrip()[-1:] == "]"
            )
            return self._parameter(bracket, start, after[1]) if is_lambda or word == "catch" else None
        if after[2] in ")]" or (bracket is not None and after[2] not in "=:{"):
            return None
        lead = _LEAD.match(text, begin if bracket is None else bracket + 1, start)
        spelled = self._spelled_type(text[lead.end() if lead else begin : start], text[begin - 1] == "}")
        if spelled is None:
            return None
        initialiser = None
        if after[2] == "=":
            stop = min(
                self._statements.end_of(after.end()) - 1, syntax.closing(text, bracket) if bracket else block_end
            )
            initialiser = next(iter(syntax.split_arguments(text[after.end() : stop])), None)
        elif after[2] in "{(":
            initialiser = text[after.end() : syntax.closing(text, after.end() - 1)].strip() or "0"
        owner = None
        if bracket is not None:
            owner = next((s for s in self._statements.around(function, start) if s.header[0] == bracket + 1), None)
        return Local(
            start, spelled and spelled + after[1].strip(), initialiser, owner.end if owner else block_end, owner
        )

    def _spelled_type(self, head: str, follows_brace: bool) -> str | None:
        """The type that this text gives the name after it; None if it is no start of a declaration."""
        flat = syntax.flattened(head)
        if _HEAD.fullmatch(flat):
            is_type = not flat.rstrip().endswith((":", ".")) and _NOT_TYPES.isdisjoint(flat.split())
            return head.strip() if is_type else None
        if "," not in flat:
            return None
        if later := _LATER_DECLARATOR.fullmatch(flat):
            return head[: later.end(1)] + later[2] if _NOT_TYPES.isdisjoint(later[1].split()) else None
        return "" if follows_brace and flat.startswith(",") and flat.rstrip("*& ").endswith(",") else None

    def _parameter(self, paren: int, start: int, bounds: str) -> Local | None:
        """Of a lambda or a handler."""
        text = self._text
        head = next(reversed(syntax.split_arguments(text[paren + 1 : start])), "")
        if not _HEAD.fullmatch(syntax.flattened(head)) or head.endswith(":"):
            return None
        closer = syntax.closing(text, paren)
        brace = text.find("{", closer, self._statements.end_of(closer))
        if brace < 0 or (
            (self._statements.lambda_start(brace) or paren) >= paren and "catch" not in text[paren - 8 : paren]
        ):
            return None
        return Local(start, head + bounds, None, self._outline.braces.closer(brace))

    def changes(self, function: Definition, name: str, local: Local | None) -> list[Change]:
        """Lists what may change this local or, without one, the parameter."""
        start, end = (local.position, local.scope_end) if local else (function.body, function.end)
        if (function, name, start) not in self._changes:
            uses = self.uses(function, name)
            inside = uses[bisect.bisect_right(uses, start) : bisect.bisect_left(uses, end)]
            changes = (change for at in inside if (change := self._change(at, at + len(name))))
            mine = [change for change in changes if self.local(function, name, change.position + 1) is local]
            self._changes[function, name, start] = mine
        return self._changes[function, name, start]

    def _change(self, start: int, name_end: int) -> Change | None:
        text, end = self._text, name_end
        while step := _PATH.match(text, end):
            end = syntax.closing(text, step.end() - 1) + 1 if step[2] else step.end()
        last = syntax.skip_space_back(text, start)
        before = text[max(last - 2, 0) : last]
        after = text[(following := syntax.skip_space(text, end)) : following + 1]
        is_dereferenced = before.endswith("*") and not self._ends_operand(last - 1)
        is_whole = end == name_end and not is_dereferenced
        if assigned := _ASSIGNED.match(text, end):
            if assigned[2] and is_dereferenced and end == name_end:
                return Change(start, Effect.ESCAPES)
            value = "1" if assigned[2] else text[assigned.end() : self._statements.end_of(end) - 1]
            symbol, part = assigned[2][0] if assigned[2] else assigned[1], "".join(text[name_end:end].split())
            return Change(start, Effect.ASSIGNS if is_whole else Effect.STORES, symbol, value, part)
        indirect = Effect.ESCAPES if is_whole else Effect.STORES
        if before in ("++", "--"):
            return Change(start, Effect.ASSIGNS, before[0], "1") if is_whole else Change(start, indirect)
        if (before.endswith("&") and before != "&&" and not self._ends_operand(last - 1)) or before == ">>":
            return Change(start, indirect) if before != ">>" or "cin" in text[max(last - 80, 0) : last] else None
        if after == "(":
            return None if is_whole else Change(start, Effect.STORES)
        if before.endswith("(") and after == ")" and _ASM_OUTPUT.search(text, max(last - 8, 0), last):
            constraint = self._unmasked[text.rfind('"', 0, text.rfind('"', 0, last)) : last]
            is_output = "=" in constraint or "+" in constraint
            return Change(start, Effect.ASM_OUTPUT if is_whole else Effect.STORES) if is_output else None
        if (
            before[-1:] in ("(", ",", "{", "=", "?", ":")
            and after in (")", ",", "}", ";", ":")
            and self._may_bind(start)
        ):
            return Change(start, indirect)
        return None

    def _ends_operand(self, position: int) -> bool:
        """Is the operator at this position a binary one?"""
        word, start = syntax.name_before(self._text, position)
        if word:
            return word not in _NOT_TYPES
        if self._text.endswith(")", 0, start):
            opener = syntax.opening(self._text, start - 1)
            is_cast = self._text[opener : start - 1].rstrip().endswith("*")
            return not is_cast and syntax.name_before(self._text, opener)[0] not in ("if", "for", "while", "constexpr")
        return self._text.endswith("]", 0, start)

    def _may_bind(self, position: int) -> bool:
        """May the whole operand at this position be bound to a reference that can change it?"""
        text = self._text
        start, paren = self._statements.start_of(position), self.open_parenthesis(position)
        if paren is None:
            if text[start - 1] == "{" and not re.search(r"[=;]|\breturn\b", text[start:position]):
                return True
            return (
                re.search(r"&\s*[\w$]+\s*[={]", text[start:position]) is not None
                and "const" not in text[start:position]
            )
        is_grouped = not syntax.is_name_character(text[syntax.skip_space_back(text, paren) - 1].replace(">", "x"))
        callee = (
            "" if is_grouped or text.endswith(" > ", 0, paren) else text[syntax.postfix_before(text, paren) : paren]
        )
        name = syntax.last_name(callee)
        if not name or name in _LOOKS_AT_ITS_VALUE or name.endswith("_cast"):
            closer = syntax.closing(text, paren)
            return "&" in callee or (not name and _ASSIGNED.match(text, closer + 1) is not None)
        functions = [one for one in self._outline.named(name) if one.kind in CALLABLE]
        if not functions:
            # The toolkit's functions and the built-in types take numbers by value.
            return not _TAKES_VALUES.fullmatch(name)
        index = len(syntax.split_arguments(text[paren + 1 : position] + "x")) - 1
        spellings = (one.parameters[min(index, len(one.parameters) - 1)].type for one in functions if one.parameters)
        return any("&" in spelled and "const" not in spelled for spelled in spellings)


def is_loop_counter(local: Local) -> bool:
    return local.statement is not None and local.statement.form is Construct.FOR
