"""Parses macro definitions and expands macros."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from kbuild.checking.analysis.integers import TOKEN, is_name
from kbuild.errors import SourceError

MAX_EXPANDED_TOKENS = 2_000_000
MAX_TOKENS_IN_DIRECTIVES = 250_000
MAX_EXPANSION_DEPTH = 100
_MAX_TOKEN_LENGTH = 1 << 16

_DEFINITION = re.compile(r"([A-Za-z_$][\w$]*)(?:\(([^)]*)\))?(.*)", re.S)
_ARITHMETIC = re.compile(r"(?:[\s()+\-*/%<>|&~!]|\b[0-9]\w*\b)+")
_NOTHING: frozenset[str] = frozenset()


class Token(NamedTuple):
    """Holds one preprocessing token."""

    text: str
    spaced: bool = False  # whether white space precedes it
    hidden: frozenset[str] = _NOTHING  # its hide set: the macros that produced it, which must not expand again


def tokenize(text: str, start: int = 0) -> Iterator[Token]:
    for match in TOKEN.finditer(text, start):
        yield Token(match[0], match.start() > start)
        start = match.end()


class Macro:
    """Holds one macro definition. `define` interns them, so `is` compares them."""

    def __init__(self, name: str, parameters: str | None, body: str) -> None:
        self.name = name
        self.body = body.strip()
        names = [part.strip() for part in (parameters or "").split(",") if part.strip()]
        self.variadic = bool(names) and names[-1].endswith("...")
        if self.variadic:
            names[-1] = names[-1].removesuffix("...").strip() or "__VA_ARGS__"
        self.parameters = None if parameters is None else names

    @functools.cached_property
    def tokens(self) -> list[Token]:
        return list(tokenize(self.body))

    @functools.cached_property
    def is_number(self) -> bool:
        """Tells whether the body is arithmetic on literals. Such a macro can stay in C++ text, like a constant."""
        return self.parameters is None and _ARITHMETIC.fullmatch(self.body) is not None


@functools.lru_cache(maxsize=1 << 14)
def define(definition: str) -> Macro | None:
    """Parses what follows `#define`."""
    match = _DEFINITION.match(definition)
    return Macro(*match.groups()) if match else None


def _stringify(tokens: Sequence[Token], spaced: bool) -> Token:
    """Applies the `#` operator to an argument."""
    parts = []
    for index, token in enumerate(tokens):
        if token.spaced and index:
            parts.append(" ")
        if token.text[0] in "\"'":
            parts.append(token.text.replace("\\", "\\\\").replace('"', '\\"'))
        else:
            parts.append(token.text)
    text = "".join(parts)
    return Token(f'"{text}"', spaced)


def tokens_to_text(tokens: Sequence[Token]) -> str:
    """Returns text that tokenizes back into these tokens."""
    parts = []
    previous = ""
    for token in tokens:
        if token.spaced:
            parts.append(" ")
        elif previous and TOKEN.findall(previous + token.text)[0] != previous:
            parts.append(" ")  # without it, the two tokens would run together
        parts.append(token.text)
        previous = token.text
    return "".join(parts)


# A macro that is implemented in Python. It takes the unexpanded arguments and returns the replacement.
Builtin = Callable[[list[list[Token]]], list[Token]]


class Budget:
    """Limits the number of tokens that expansion may produce. All the expansions of a unit share the limit."""

    def __init__(self, *, for_directives: bool = False) -> None:
        self._limit = MAX_TOKENS_IN_DIRECTIVES if for_directives else MAX_EXPANDED_TOKENS
        self._tokens_left = self._limit

    def spend(self, tokens: int) -> None:
        self._tokens_left -= tokens
        if self._tokens_left < 0:
            raise SourceError(f"macros expand to more than the limit of {self._limit:,} tokens")


class Expander:
    """Expands macros by the standard's algorithm, with hide sets."""

    def __init__(
        self,
        lookup: Callable[[str], Macro | None],
        builtins: dict[str, Builtin] | None = None,
        budget: Budget | None = None,
    ) -> None:
        self._lookup = lookup
        self._builtins = builtins or {}
        self._spend = (budget or Budget()).spend
        self._depth = 0

    def expand(self, tokens: Sequence[Token], more: Iterator[Token] | None = None) -> list[Token]:
        """Expands the tokens. A call that is still open at the end of `tokens` takes its arguments from `more`."""
        if self._depth >= MAX_EXPANSION_DEPTH:
            raise SourceError(f"macro calls nest deeper than the limit of {MAX_EXPANSION_DEPTH}")
        self._depth += 1
        pending = list(reversed(tokens))
        output = []
        while pending:
            token = pending.pop()
            replacement = self._replacement(token, pending, more) if is_name(token.text) else None
            if replacement is None:
                output.append(token)
            else:
                pending += reversed(replacement)
        self._depth -= 1
        return output

    def _replacement(self, token: Token, pending: list[Token], more: Iterator[Token] | None) -> list[Token] | None:
        """Returns the tokens that replace a name, or None if it stays. Any arguments are removed from `pending`."""
        if token.text in token.hidden:
            return None
        macro = self._lookup(token.text)
        if macro is None and token.text not in self._builtins:
            return None
        arguments: list[list[Token]] = []
        hidden = token.hidden
        if macro is None or macro.parameters is not None:
            if not pending and more and (following := next(more, None)):
                pending.append(following)
            if not pending or pending[-1].text != "(":
                return None
            max_arguments = len(macro.parameters or ()) if macro and macro.variadic else None
            arguments, closing = self._take_arguments(pending, more, max_arguments)
            hidden &= closing.hidden
        if macro is None:
            return self._builtins[token.text](arguments)
        result = self._substitute(macro.tokens, macro, dict(zip(macro.parameters or (), arguments, strict=False)))
        hidden |= {macro.name}
        # A large hide set makes each token dearer to copy.
        self._spend((len(result) + 1) * (1 + len(hidden) // 32))
        replacement: list[Token] = []
        for text, spaced, already_hidden in result:
            if not replacement:
                spaced = token.spaced
            replacement.append(Token(text, spaced, (already_hidden | hidden) if already_hidden else hidden))
        return replacement

    def _take_arguments(
        self, pending: list[Token], more: Iterator[Token] | None, max_arguments: int | None
    ) -> tuple[list[list[Token]], Token]:
        """Consumes a list of arguments in parentheses, and returns the arguments and the closing parenthesis.

        Once there are `max_arguments`, further commas belong to the last argument.
        """
        pending.pop()
        arguments: list[list[Token]] = [[]]
        depth = 0
        more = more or iter(())
        while token := (pending.pop() if pending else next(more, None)):
            if token.text == "(":
                depth += 1
            elif token.text == ")":
                if depth == 0:
                    break
                depth -= 1
            if token.text == "," and depth == 0 and len(arguments) != max_arguments:
                arguments.append([])
            else:
                arguments[-1].append(token)
        self._spend(sum(map(len, arguments)))
        return arguments, token or Token(")")

    def _substitute(self, body: Sequence[Token], macro: Macro, arguments: dict[str, list[Token]]) -> list[Token]:
        """Puts the arguments into a macro's body, and applies `#`, `##` and `__VA_OPT__`."""
        parameters = macro.parameters or []
        expanded: dict[str, list[Token]] = {}

        def expansion(name: str) -> list[Token]:
            if name not in expanded:
                expanded[name] = self.expand(arguments.get(name, ()))
            return expanded[name]

        output: list[Token] = []
        index = 0
        pasting = False  # whether the previous token was `##`
        left_is_empty = True  # whether the left operand of a `##` here would have no tokens
        while index < len(body):
            token = body[index]
            index += 1
            following = body[index].text if index < len(body) else ""
            if token.text == "##":
                pasting = True
                continue
            if token.text == "#" and following in parameters:
                piece = [_stringify(arguments.get(following, ()), token.spaced)]
                index += 1
            elif token.text == "__VA_OPT__" and macro.variadic and following == "(":
                rest = list(reversed(body[index:]))
                (optional_tokens,), _ = self._take_arguments(rest, None, 1)
                piece = self._substitute(optional_tokens, macro, arguments) if expansion(parameters[-1]) else []
                index = len(body) - len(rest)
            elif token.text in parameters:
                is_pasted = pasting or following == "##"
                piece = arguments.get(token.text, []) if is_pasted else expansion(token.text)
                if piece:
                    piece = [piece[0]._replace(spaced=token.spaced), *piece[1:]]
            else:
                piece = [token]
            self._spend(len(piece))
            pastes_variadic = pasting and macro.variadic and token.text == parameters[-1]
            if pastes_variadic and output and output[-1].text == ",":
                # GNU: `, ##__VA_ARGS__` drops the comma if there are no arguments.
                if piece:
                    output += piece
                else:
                    output.pop()
            elif pasting and piece and not left_is_empty and output:
                output[-1:] = [Token(output[-1].text + piece[0].text, output[-1].spaced), *piece[1:]]
            else:
                output += piece
            if output and len(output[-1].text) > _MAX_TOKEN_LENGTH:
                raise SourceError(f"a macro makes a token longer than the limit of {_MAX_TOKEN_LENGTH:,} characters")
            if piece:
                left_is_empty = False
            elif not pasting:
                left_is_empty = True
            pasting = False
        return output
