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
from kbuild.analysis.source import CHARACTER, STRING, words
from kbuild.analysis.syntax import occurrences

_FEW_MACROS = 16
_NAME_OR_LITERAL = re.compile(rf"([A-Za-z_$][\w$]*)|[0-9][\w.']*|{STRING}|{CHARACTER}")


def _uses(text: str, start: int, end: int, wanted: set[str]) -> Iterator[re.Match[str]]:
    """The wanted names outside literals. A literal never spans lines, so only the lines with one are read closely."""
    if len(wanted) < _FEW_MACROS:
        hits = (hit for name in wanted for hit in occurrences(text, name, start, end))
        lines = sorted({max(text.rfind("\n", start, hit), start) for hit in hits})
        spans = [(line, end if (stop := text.find("\n", line + 1, end)) < 0 else stop) for line in lines]
    else:
        spans = [] if wanted.isdisjoint(words(text[start:end])) else [(start, end)]
    return (use for span in spans for use in _NAME_OR_LITERAL.finditer(text, *span) if use[1] in wanted)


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
        self.numbers = {
            name: macro for name, (macro, *others) in versions.items() if macro.is_number and not others
        }
        self._builtins = predefined.target_builtins(run.target)
        self._current: dict[str, Macro | None] = {}
        self._doubt = ""
        # For each piece of the text: its offset here and in the live text, its macro's length, and any doubt.
        self._offsets: list[int] = []
        self._pieces: list[tuple[int, int, str]] = []
        wanted = (versions.keys() - self.numbers.keys()) | self._builtins.keys()
        if len(wanted) < _FEW_MACROS:
            wanted = {name for name in wanted if name in live.text}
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

        for index, (start, end) in enumerate(itertools.pairwise(starts)):
            while definitions and definitions[-1][0] <= index:
                _, name, macro = definitions.pop()
                self._current[name] = macro
            for use in _uses(text, start, end, wanted):
                if use.start() >= done:
                    yield piece(text[done : use.start()], done, 0, "")
                    done, self._doubt = use.end(), ""
                    tokens = expander.expand([Token(use[1])], rest())
                    yield piece(f" {spelled(tokens)} ", use.start(), len(use[1]), self._doubt)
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
