"""A pass's live text as one string with its macros expanded, and the way back to the files."""

from __future__ import annotations

import bisect
import functools
import itertools
import re
from collections import defaultdict
from collections.abc import Iterator

from kbuild.analysis import predefined
from kbuild.analysis.expression import TOKEN
from kbuild.analysis.macros import Expander, Macro, Token, spelled
from kbuild.analysis.preprocess import Chunk, Context, Pass, Place
from kbuild.analysis.source import CHARACTER, STRING
from kbuild.analysis.syntax import occurrences

_FEW_MACROS = 64
_NAME = re.compile(r"[\w$]+")
_NAME_OR_LITERAL = re.compile(rf"([A-Za-z_$][\w$]*)|[0-9][\w.']*|{STRING}|{CHARACTER}")


def _uses(text: str, wanted: set[str]) -> Iterator[re.Match[str]]:
    """The wanted names outside literals. A literal never spans lines, so only the lines with one are read closely."""
    if len(wanted) < _FEW_MACROS:
        hits = sorted(hit for name in wanted for hit in occurrences(text, name))
    else:
        hits = [match.start() for match in _NAME.finditer(text) if match[0] in wanted]
    for hit in hits:
        line = text.rfind("\n", 0, hit) + 1
        has_quotes = text.find('"', line, hit) >= 0 or text.find("'", line, hit) >= 0
        use = next(token for token in _NAME_OR_LITERAL.finditer(text, line if has_quotes else hit) if token.end() > hit)
        if use.start() == hit and use[1]:
            yield use


class LiveText:
    """The chunks end to end."""

    def __init__(self, chunks: list[Chunk]) -> None:
        self.chunks = chunks
        self.text = "".join([chunk.file.code[chunk.start : chunk.end] for chunk in chunks])

    @functools.cached_property
    def starts(self) -> list[int]:
        return [0, *itertools.accumulate(chunk.end - chunk.start for chunk in self.chunks)]

    def origin(self, offset: int, length: int) -> tuple[Place, Context]:
        index = min(bisect.bisect_right(self.starts, offset), len(self.chunks)) - 1
        chunk = self.chunks[index]
        start = chunk.start + offset - self.starts[index]
        return Place(chunk.file, start, min(start + length, chunk.end)), chunk.context


class Expansion:
    def __init__(self, run: Pass, live: LiveText) -> None:
        self.run = run
        self.live = live
        versions: dict[str, set[Macro]] = defaultdict(set)
        for _, name, macro in run.definitions:
            if macro:
                versions[name].add(macro)
        # Generated kernels hold hundreds of plain numbers, and expanding them would be most of the work.
        self.numbers = {name: macro for name, (macro, *others) in versions.items() if macro.is_number and not others}
        self._builtins = predefined.target_builtins(run.target)
        self._current: dict[str, Macro | None] = {}
        self._doubt = ""
        # For each piece of the text: its offset here and in the live text, its macro's length, and any doubt.
        self._offsets: list[int] = []
        self._pieces: list[tuple[int, int, str]] = []
        wanted = (versions.keys() - self.numbers.keys()) | (self._builtins.keys() if run.toolkit_headers else set())
        self.made: list[str] = []  # what the macros expanded to
        self.text = "".join(self._expanded(wanted))

    def _lookup(self, name: str) -> Macro | None:
        self._doubt = self._doubt or self.run.tainted.get(name, "")
        return self.run.settle(self._current[name] if name in self._current else self.run.toolkit_macros.get(name))

    def _expanded(self, wanted: set[str]) -> Iterator[str]:
        text, starts = self.live.text, self.live.starts
        expander = Expander(self._lookup, self._builtins)
        definitions = list(reversed(self.run.definitions))
        done = length = 0

        def rest() -> Iterator[Token]:
            nonlocal done
            for match in TOKEN.finditer(text, done):
                spaced, done = match.start() > done, match.end()
                yield Token(match[0], spaced)

        def piece(content: str, origin: int, name_length: int, doubt: str) -> str:
            nonlocal length
            self._offsets.append(length)
            self._pieces.append((origin, name_length, doubt))
            length += len(content)
            return content

        for use in _uses(text, wanted):
            while definitions and starts[definitions[-1][0]] <= use.start():
                _, name, macro = definitions.pop()
                self._current[name] = macro
            if use.start() >= done:
                yield piece(text[done : use.start()], done, 0, "")
                done, self._doubt = use.end(), ""
                tokens = expander.expand([Token(use[1])], rest())
                self.made.append(f" {spelled(tokens)} ")
                yield piece(self.made[-1], use.start(), len(use[1]), self._doubt)
        yield piece(text[done:], done, 0, "")

    def origin(self, offset: int, length: int) -> tuple[Place, Context]:
        """Text that a macro made is placed at the macro's use."""
        index = bisect.bisect_right(self._offsets, offset) - 1
        start, name_length, _ = self._pieces[index]
        if name_length:
            return self.live.origin(start, name_length)
        return self.live.origin(start + offset - self._offsets[index], length)

    def doubtful_macro(self, start: int, end: int) -> str:
        """Why the text between these offsets may not be what the compiler sees; usually empty."""
        first, last = bisect.bisect_right(self._offsets, start) - 1, bisect.bisect_left(self._offsets, end)
        return next((doubt for _, _, doubt in self._pieces[first:last] if doubt), "")
