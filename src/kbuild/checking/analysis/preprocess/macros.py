"""Macro definitions and their expansion."""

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
    text: str
    spaced: bool = False  # is there white space before it?
    hidden: frozenset[str] = _NOTHING  # the macros that made it, which must not expand again


def tokenize(text: str, start: int = 0) -> Iterator[Token]:
    for match in TOKEN.finditer(text, start):
        yield Token(match[0], match.start() > start)
        start = match.end()


class Macro:
    """Definitions are interned, so `is` compares them."""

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
        """Such a macro can stay in C++ text as if it were a constant."""
        return self.parameters is None and _ARITHMETIC.fullmatch(self.body) is not None


@functools.lru_cache(maxsize=1 << 14)
def define(definition: str) -> Macro | None:
    """Parses what follows `#define`."""
    match = _DEFINITION.match(definition)
    return Macro(*match.groups()) if match else None


def _stringified(tokens: Sequence[Token], spaced: bool) -> Token:
    text = "".join(
        (" " if token.spaced and index else "")
        + (token.text.replace("\\", "\\\\").replace('"', '\\"') if token.text[0] in "\"'" else token.text)
        for index, token in enumerate(tokens)
    )
    return Token(f'"{text}"', spaced)


def spelled(tokens: Sequence[Token]) -> str:
    """Text that reads back as these tokens."""
    parts, last = [], ""
    for token in tokens:
        if token.spaced or (last and TOKEN.findall(last + token.text)[0] != last):
            parts.append(" ")
        parts.append(token.text)
        last = token.text
    return "".join(parts)


Builtin = Callable[[list[list[Token]]], list[Token]]


class Budget:
    """How much more may be expanded. One serves a whole unit, however many places expand something."""

    def __init__(self, *, of_directives: bool = False) -> None:
        self._limit = self._tokens = MAX_TOKENS_IN_DIRECTIVES if of_directives else MAX_EXPANDED_TOKENS

    def spend(self, tokens: int) -> None:
        self._tokens -= tokens
        if self._tokens < 0:
            raise SourceError(f"macros expand to more than the limit of {self._limit:,} tokens")


class Expander:
    """The standard's algorithm, with hide sets."""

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
        """A call that is still open at the end of `tokens` takes its arguments from `more`."""
        if self._depth >= MAX_EXPANSION_DEPTH:
            raise SourceError(f"macro calls nest deeper than the limit of {MAX_EXPANSION_DEPTH}")
        self._depth += 1
        pending, output = list(reversed(tokens)), []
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
            most = len(macro.parameters or ()) if macro and macro.variadic else -1
            arguments, closing = self._arguments(pending, more, most)
            hidden &= closing.hidden
        if macro is None:
            return self._builtins[token.text](arguments)
        result = self._substituted(macro.tokens, macro, dict(zip(macro.parameters or (), arguments, strict=False)))
        hidden |= {macro.name}
        self._spend((len(result) + 1) * (1 + len(hidden) // 32))
        return [
            Token(made.text, made.spaced if index else token.spaced, made.hidden | hidden if made.hidden else hidden)
            for index, made in enumerate(result)
        ]

    def _arguments(
        self, pending: list[Token], more: Iterator[Token] | None, most: int
    ) -> tuple[list[list[Token]], Token]:
        pending.pop()
        arguments: list[list[Token]] = [[]]
        depth = 0
        while token := pending.pop() if pending else next(more, None) if more else None:
            if token.text == ")" and depth == 0:
                break
            depth += (token.text == "(") - (token.text == ")")
            if token.text == "," and depth == 0 and len(arguments) != most:
                arguments.append([])
            else:
                arguments[-1].append(token)
        self._spend(sum(map(len, arguments)))
        return arguments, token or Token(")")

    def _substituted(self, body: Sequence[Token], macro: Macro, arguments: dict[str, list[Token]]) -> list[Token]:
        parameters = macro.parameters or []
        expanded: dict[str, list[Token]] = {}

        def expansion(name: str) -> list[Token]:
            if name not in expanded:
                expanded[name] = self.expand(arguments.get(name, ()))
            return expanded[name]

        output: list[Token] = []
        index, pasting, left_is_empty = 0, False, True
        while index < len(body):
            token = body[index]
            index += 1
            following = body[index].text if index < len(body) else ""
            if token.text == "##":
                pasting = True
                continue
            if token.text == "#" and following in parameters:
                piece, index = [_stringified(arguments.get(following, ()), token.spaced)], index + 1
            elif token.text == "__VA_OPT__" and macro.variadic and following == "(":
                rest = list(reversed(body[index:]))
                inside = self._arguments(rest, None, 1)[0][0]
                piece = self._substituted(inside, macro, arguments) if expansion(parameters[-1]) else []
                index = len(body) - len(rest)
            elif token.text in parameters:
                piece = arguments.get(token.text, []) if pasting or following == "##" else expansion(token.text)
                piece = [piece[0]._replace(spaced=token.spaced), *piece[1:]] if piece else []
            else:
                piece = [token]
            self._spend(len(piece))
            if pasting and macro.variadic and token.text == parameters[-1] and output and output[-1].text == ",":
                # GNU: `, ##__VA_ARGS__` drops the comma if there are no arguments.
                output[-1:] = [output[-1], *piece] if piece else []
            elif pasting and piece and not left_is_empty and output:
                output[-1:] = [Token(output[-1].text + piece[0].text, output[-1].spaced), *piece[1:]]
            else:
                output += piece
            if output and len(output[-1].text) > _MAX_TOKEN_LENGTH:
                raise SourceError(f"a macro makes a token longer than the limit of {_MAX_TOKEN_LENGTH:,} characters")
            left_is_empty, pasting = not piece and (left_is_empty or not pasting), False
        return output
