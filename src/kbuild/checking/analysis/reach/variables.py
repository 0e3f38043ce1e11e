"""Finds where a function's local variables are declared, and which statements may change them."""

from __future__ import annotations

import bisect
import enum
import re
from typing import NamedTuple

from kbuild.checking.analysis import syntax
from kbuild.checking.analysis.reach.definitions import CALLABLE, Definition, DefinitionKind
from kbuild.checking.analysis.reach.outline import Outline
from kbuild.checking.analysis.reach.statements import UNEXPANDED_MACRO, Construct, Statement, Statements
from kbuild.project.sources.text import words

_NOT_TYPES = words("return else case goto new delete sizeof throw do and or not co_return namespace")
_READS_ITS_OPERAND = words("if while switch constexpr for return sizeof static_assert decltype")
_AFTER_DECLARED = re.compile(r"\s*((?:\[[^\]]*\]\s*)*)(=(?!=)|[{(;,)\]]|:(?!:))")
_TYPE = r"[A-Za-z_:][\w$\s:]*(?:(?:<\s*>|(?<=decltype)\(\s*\))[\w\s:]*)*"
_POINTERS = r"(?:[*&.\s]|const\b|__restrict(?:__)?\b)*"
_HEAD = re.compile(_TYPE + _POINTERS)
_LATER_DECLARATOR = re.compile(rf"({_TYPE}){_POINTERS}(?<![\w$:])[\w$]+\s*(?:[=\[({{].*)?,({_POINTERS})", re.S)
_CASE_LABELS = re.compile(r"\s*(?:(?:case\b(?:[^:]|::)*|default\s*):(?!:)\s*)*")
_USING = re.compile(r"using\s+[\w\s:]*::\s*([\w$]+)\s*;")
_STRUCTURED_BINDING = re.compile(r"\bauto[\s&]*\[[\w\s,]*$")
_ASSIGNMENT = re.compile(r"\s*(?:((?:[-+*/%&|^]|<<|>>)?)=(?!=)|(\+\+|--))")
_MEMBER_OR_SUBSCRIPT = re.compile(r"\s*(?:(?:\.|(->))\s*[\w$]+|(\[))")
_TAKES_VALUES = re.compile(
    r"__\w+|atomic\w+|make_\w+|f?(?:min|max|abs)f?|printf|assert|u?int\d*(?:_t)?|unsigned|long|float|double|bool|size_t"
)
_ASM_OPERAND = re.compile(r'"\s*\(\s*$')
_NOT_IN_AN_INITIALISER_LIST = re.compile(r"[=;]|\breturn\b")
_REFERENCE_DECLARATION = re.compile(r"&\s*[\w$]+\s*[={]")


class Local(NamedTuple):
    """Describes the declaration of a local variable or alias, or of a parameter of a lambda or a handler."""

    position: int
    type: str  # "" if it is not known; "using" for an alias
    initialiser: str | None
    scope_end: int
    statement: Statement | None = None  # the `for` or the `if` in whose header it is declared


class Effect(enum.Enum):
    """Tells how a statement may change a variable."""

    ASSIGNS = enum.auto()
    ASM_OUTPUT = enum.auto()
    STORES = enum.auto()  # to one of its members or elements, or through it as a pointer
    ESCAPES = enum.auto()  # it may change later, as through a pointer or a reference to it


class Change(NamedTuple):
    """Describes one occurrence of a variable that may change it."""

    position: int
    effect: Effect
    symbol: str = ""  # the `+` of `+=`
    expression: str = ""  # the right side of the assignment
    part: str = ""  # the `[1]` or the `.x` that is stored to


class _DeclarationCache(dict[str, tuple[list[Local], int]]):
    """Holds, for each name, the declarations found so far and how many of its occurrences have been examined."""


def _unqualified_occurrences(text: str, name: str, start: int, end: int) -> list[int]:
    return [at for at in syntax.occurrences(text, name, start, end) if not text.endswith((".", "->", "::"), 0, at)]


class Variables:
    """Analyses the local variables in the functions of one unit."""

    def __init__(self, outline: Outline, statements: Statements, unmasked: str) -> None:
        self._outline = outline
        self._text = outline.text
        self._unmasked = unmasked
        self._statements = statements
        self._changes: dict[tuple[Definition, str, int], list[Change]] = {}

    def uses(self, function: Definition, name: str) -> list[int]:
        """Returns the positions of the name in the function's body, except after `.`, `->` or `::`."""
        return function.memo.once(_unqualified_occurrences, self._text, name, function.body, function.end)

    def using_declarations(self, function: Definition) -> list[str]:
        """Returns the names that the using-declarations in the function's body bring in."""
        if function.kind is not DefinitionKind.FUNCTION:
            return []
        return [match[1] for use in self.uses(function, "using") if (match := _USING.match(self._text, use))]

    def local(self, function: Definition, name: str, position: int) -> Local | None:
        """Returns the local declaration of the name that is in scope at this position."""
        if function.kind is not DefinitionKind.FUNCTION or not (uses := self.uses(function, name)):
            return None
        cache = function.memo.part(_DeclarationCache)
        declarations, examined_count = cache.get(name, ([], 0))
        earlier_count = bisect.bisect_left(uses, position)
        if earlier_count > examined_count:
            for use in uses[examined_count:earlier_count]:
                if declaration := self._parse_declaration(function, use, use + len(name)):
                    declarations.append(declaration)
            cache[name] = (declarations, earlier_count)
        for index in range(bisect.bisect_left(declarations, (position,)) - 1, -1, -1):
            if position < declarations[index].scope_end:
                return declarations[index]
        return None

    def open_parenthesis(self, position: int) -> int | None:
        """Returns the innermost `(` or `[` that is still open at this position, within its statement."""
        return self._outline.section_at(position).memo.once(Variables._find_open_parenthesis, self, position)

    def _find_open_parenthesis(self, position: int) -> int | None:
        start = self._statements.start_of(position)
        depth = 0
        for mark in reversed(list(syntax.BRACKET.finditer(self._text, start, position))):
            depth += 1 if mark[1] else -1
            if depth < 0:
                return mark.start()
        return None

    def _parse_declaration(self, function: Definition, start: int, end: int) -> Local | None:
        """Returns the local that the name from `start` to `end` declares, or None if it is no declaration."""
        text = self._text
        previous = text[syntax.skip_space_back(text, start) - 1]
        if not (syntax.is_name_character(previous) or previous in "*&>,[)"):
            return None
        if not (after := _AFTER_DECLARED.match(text, end)):
            return None
        bounds, following = after.groups()
        statement_start = self._statements.start_of(start)
        bracket = self.open_parenthesis(start)
        block_end = self._outline.braces.closer(self._outline.braces.open_at(start))
        if bracket is not None:
            if text[bracket] == "[":
                is_capture = following == "=" and previous in "[,&"
                if is_capture or _STRUCTURED_BINDING.search(text, statement_start, start):
                    return Local(start, "", None, block_end)
                return None
            word = syntax.name_before(text, bracket)[0]
            if word not in ("for", "if", "while", "switch"):
                if word == "catch" or self._may_open_lambda_parameters(statement_start, bracket, word):
                    return self._parse_parameter(bracket, start, bounds)
                return None
            if following not in "=:{":
                return None
        if following in ")]":
            return None

        labels = _CASE_LABELS.match(text, statement_start if bracket is None else bracket + 1, start)
        head_start = labels.end() if labels else statement_start
        type_text = self._declared_type(text[head_start:start], follows_brace=text[statement_start - 1] == "}")
        if type_text is None:
            return None
        if type_text:
            type_text += bounds.strip()

        initialiser = None
        if following == "=":
            limit = syntax.closing(text, bracket) if bracket else block_end
            stop = min(self._statements.end_of(after.end()) - 1, limit)
            initialiser = next(iter(syntax.split_arguments(text[after.end() : stop])), None)
        elif following in "{(":
            initialiser = text[after.end() : syntax.closing(text, after.end() - 1)].strip() or "0"

        if bracket is not None:
            for statement in self._statements.around(function, start):
                if statement.header[0] == bracket + 1:
                    return Local(start, type_text, initialiser, statement.end, statement)
        return Local(start, type_text, initialiser, block_end)

    def _may_open_lambda_parameters(self, statement_start: int, paren: int, word: str) -> bool:
        """Tells whether this `(`, which comes right after `word`, may open the parameters of a lambda."""
        if word in ("", "__device__", "__host__"):
            return True
        if not UNEXPANDED_MACRO.fullmatch(word):
            return False
        return self._text[statement_start:paren].rstrip().removesuffix(word).rstrip().endswith("]")

    def _declared_type(self, head: str, *, follows_brace: bool) -> str | None:
        """Returns the type that this text gives the name after it: "" if unknown, None if it starts no declaration."""
        flat = syntax.flattened(head)
        if _HEAD.fullmatch(flat):
            is_type = not flat.rstrip().endswith((":", ".")) and _NOT_TYPES.isdisjoint(flat.split())
            return head.strip() if is_type else None
        if "," not in flat:
            return None
        if later := _LATER_DECLARATOR.fullmatch(flat):
            return head[: later.end(1)] + later[2] if _NOT_TYPES.isdisjoint(later[1].split()) else None
        # In `int a{0}, b;` the text before `b` starts after the brace, so the type is out of reach.
        if follows_brace and flat.startswith(",") and flat.rstrip("*& ").endswith(","):
            return ""
        return None

    def _parse_parameter(self, paren: int, start: int, bounds: str) -> Local | None:
        """Returns the parameter of a lambda or a `catch` that the name at `start` declares, if it declares one."""
        text = self._text
        head = next(reversed(syntax.split_arguments(text[paren + 1 : start])), "")
        if not _HEAD.fullmatch(syntax.flattened(head)) or head.endswith(":"):
            return None
        closer = syntax.closing(text, paren)
        brace = text.find("{", closer, self._statements.end_of(closer))
        if brace < 0:
            return None
        lambda_start = self._statements.lambda_start(brace)
        is_lambda = lambda_start is not None and 0 < lambda_start < paren
        if not is_lambda and "catch" not in text[paren - 8 : paren]:
            return None
        return Local(start, head + bounds, None, self._outline.braces.closer(brace))

    def changes(self, function: Definition, name: str, local: Local | None) -> list[Change]:
        """Lists the occurrences that may change this local or, if `local` is None, the parameter of this name."""
        start = local.position if local else function.body
        if (function, name, start) not in self._changes:
            end = local.scope_end if local else function.end
            uses = self.uses(function, name)
            changes = []
            for use in uses[bisect.bisect_right(uses, start) : bisect.bisect_left(uses, end)]:
                change = self._parse_change(use, use + len(name))
                # An inner declaration may shadow the name.
                if change and self.local(function, name, use + 1) is local:
                    changes.append(change)
            self._changes[function, name, start] = changes
        return self._changes[function, name, start]

    def _parse_change(self, start: int, name_end: int) -> Change | None:
        """Returns how the occurrence of a variable from `start` to `name_end` may change it, or None if it cannot."""
        text = self._text
        end = name_end  # of the operand, with its members and subscripts
        while access := _MEMBER_OR_SUBSCRIPT.match(text, end):
            end = syntax.closing(text, access.end() - 1) + 1 if access[2] else access.end()
        previous_end = syntax.skip_space_back(text, start)
        before = text[max(previous_end - 2, 0) : previous_end]
        next_start = syntax.skip_space(text, end)
        after = text[next_start : next_start + 1]
        is_dereferenced = before.endswith("*") and not self._is_binary_operator(previous_end - 1)
        is_whole_variable = end == name_end and not is_dereferenced

        if assignment := _ASSIGNMENT.match(text, end):
            symbol, increment = assignment.groups()
            if not increment:
                expression = text[assignment.end() : self._statements.end_of(end) - 1]
            elif is_dereferenced and end == name_end:
                return Change(start, Effect.ESCAPES)  # `*p++`
            else:
                symbol = increment[0]
                expression = "1"
            part = "".join(text[name_end:end].split())
            return Change(start, Effect.ASSIGNS if is_whole_variable else Effect.STORES, symbol, expression, part)

        indirect_effect = Effect.ESCAPES if is_whole_variable else Effect.STORES
        if before in ("++", "--"):
            return Change(start, Effect.ASSIGNS, before[0], "1") if is_whole_variable else Change(start, Effect.STORES)
        if before == ">>":
            is_stream_input = "cin" in text[max(previous_end - 80, 0) : previous_end]
            return Change(start, indirect_effect) if is_stream_input else None
        if before.endswith("&") and before != "&&" and not self._is_binary_operator(previous_end - 1):
            return Change(start, indirect_effect)  # its address is taken
        if after == "(":
            return None if is_whole_variable else Change(start, Effect.STORES)  # a member function may change it
        if before.endswith("(") and after == ")" and _ASM_OPERAND.search(text, max(previous_end - 8, 0), previous_end):
            closing_quote = text.rfind('"', 0, previous_end)
            constraint = self._unmasked[text.rfind('"', 0, closing_quote) : previous_end]
            if "=" not in constraint and "+" not in constraint:
                return None
            return Change(start, Effect.ASM_OUTPUT if is_whole_variable else Effect.STORES)
        stands_alone = before[-1:] in ("(", ",", "{", "=", "?", ":") and after in (")", ",", "}", ";", ":")
        if stands_alone and self._may_bind_to_reference(start):
            return Change(start, indirect_effect)
        return None

    def _is_binary_operator(self, position: int) -> bool:
        """Tells whether an operand ends just before the operator at this position."""
        word, start = syntax.name_before(self._text, position)
        if word:
            return word not in _NOT_TYPES
        if self._text.endswith(")", 0, start):
            opener = syntax.opening(self._text, start - 1)
            is_cast = self._text[opener : start - 1].rstrip().endswith("*")
            return not is_cast and syntax.name_before(self._text, opener)[0] not in ("if", "for", "while", "constexpr")
        return self._text.endswith("]", 0, start)

    def _may_bind_to_reference(self, position: int) -> bool:
        """Tells whether the operand at this position may be bound to a reference through which it can change."""
        text = self._text
        paren = self.open_parenthesis(position)
        if paren is None:
            start = self._statements.start_of(position)
            before = text[start:position]
            if text[start - 1] == "{" and not _NOT_IN_AN_INITIALISER_LIST.search(before):
                return True  # it may initialise a member that is a reference
            return _REFERENCE_DECLARATION.search(before) is not None and "const" not in before
        previous = text[syntax.skip_space_back(text, paren) - 1]
        follows_name = previous == ">" or syntax.is_name_character(previous)
        is_call = follows_name and not text.endswith(" > ", 0, paren)
        callee = text[syntax.postfix_before(text, paren) : paren] if is_call else ""
        name = syntax.last_name(callee)
        if not name:
            # Parentheses that only group may be assigned to, as in `(c ? a : b) = 1`.
            return "&" in callee or _ASSIGNMENT.match(text, syntax.closing(text, paren) + 1) is not None
        if name in _READS_ITS_OPERAND or name.endswith("_cast"):
            return "&" in callee
        functions = [definition for definition in self._outline.named(name) if definition.kind in CALLABLE]
        if not functions:
            # The toolkit's functions and the built-in types take numbers by value.
            return not _TAKES_VALUES.fullmatch(name)
        # The "x" stands for the operand itself, so that it counts as an argument.
        index = len(syntax.split_arguments(text[paren + 1 : position] + "x")) - 1
        for function in functions:
            if function.parameters:
                parameter = function.parameters[min(index, len(function.parameters) - 1)]
                if "&" in parameter.type and "const" not in parameter.type:
                    return True
        return False


def is_loop_counter(local: Local) -> bool:
    return local.statement is not None and local.statement.form is Construct.FOR
