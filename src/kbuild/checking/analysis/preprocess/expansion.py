"""A pass's live text with its macros expanded, and the way back to the files.

The text is expanded in blocks: the chunks of one file between two includes. A block that meets the same macros again,
in another unit, on another target or on another release, is not expanded again.
"""

from __future__ import annotations

import bisect
import functools
import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence

from kbuild.checking.analysis.integers import TOKEN
from kbuild.checking.analysis.preprocess import predefined
from kbuild.checking.analysis.preprocess.directives import Pass
from kbuild.checking.analysis.preprocess.macros import Budget, Builtin, Expander, Macro, Token, spelled
from kbuild.checking.analysis.preprocess.trace import Chunk, Context, Place
from kbuild.checking.analysis.segment import Segment
from kbuild.checking.analysis.syntax import occurrences
from kbuild.project.sources.text import CHARACTER, STRING

_FEW_MACROS = 100
_MOST_VARIANTS = 64
_NAME = re.compile(r"[\w$]+")
_NAME_OR_LITERAL = re.compile(rf"([A-Za-z_$][\w$]*)|[0-9][\w.']*|{STRING}|{CHARACTER}")
_PRAGMA_OR_TOKEN = re.compile(rf"(#pragma[^\n]*)|{TOKEN.pattern}")

# A macro, or None, and why that is in doubt.
Meaning = tuple[Macro | None, str]
Redefinition = tuple[int, str, Macro | None]


def _uses(text: str, wanted: set[str]) -> Iterator[re.Match[str]]:
    """The wanted names outside literals. A literal never spans lines, so only the lines with one are read closely."""
    if len(wanted) < _FEW_MACROS:
        hits = sorted(hit for name in wanted for hit in occurrences(text, name))
    else:
        hits = [match.start() for match in _NAME.finditer(text) if match[0] in wanted]
    done = 0
    for hit in hits:
        if hit < done:
            continue
        line = max(text.rfind("\n", done, hit) + 1, done)
        has_quotes = text.find('"', line, hit) >= 0 or text.find("'", line, hit) >= 0
        tokens = _NAME_OR_LITERAL.finditer(text, line if has_quotes else hit)
        if use := next((token for token in tokens if token.end() > hit), None):
            done = use.end() if use.start() <= hit else done
            if use.start() == hit and use[1]:
                yield use


class Block(Segment):
    def __init__(
        self,
        chunks: Sequence[Chunk],
        changes: Sequence[Redefinition],
        wanted: set[str],
        outside: Callable[[str], Meaning],
        builtins: Mapping[str, Builtin],
        budget: Budget,
    ) -> None:
        """`changes` are the definitions made within the block, each with the number of the chunk that it precedes."""
        self._budget = budget
        self.consulted: dict[str, Meaning] = {}
        self._made: set[str] = set()
        self.starts = list(itertools.accumulate((chunk.end - chunk.start for chunk in chunks), initial=0))
        # For each piece of the text: its offset here and among the chunks, its macro's length, and any doubt.
        self.offsets: list[int] = []
        self.pieces: list[tuple[int, int, str]] = []
        text = "".join([chunk.file.code[chunk.start : chunk.end] for chunk in chunks])
        text = "".join(self._expanded(text, list(reversed(changes)), wanted, outside, builtins))
        self.made = Segment(" ".join(self._made))  # what the macros expanded to
        super().__init__(text)
        # The file's words are known already, and for most of a large file they are nearly the same.
        if 2 * self.starts[-1] > len(chunks[0].file.code):
            self.words = chunks[0].file.words | self.made.words if self._made else chunks[0].file.words

    def _expanded(
        self,
        text: str,
        changes: list[Redefinition],
        wanted: set[str],
        outside: Callable[[str], Meaning],
        builtins: Mapping[str, Builtin],
    ) -> Iterator[str]:
        current: dict[str, Macro | None] = {}
        done = length = 0
        doubt = ""

        def lookup(name: str) -> Macro | None:
            nonlocal doubt
            macro, why = self.consulted.get(name) or self.consulted.setdefault(name, outside(name))
            doubt = doubt or why
            return current.get(name, macro)

        def rest() -> Iterator[Token]:
            nonlocal done
            for match in _PRAGMA_OR_TOKEN.finditer(text, done):
                spaced, done = match.start() > done, match.end()
                if not match[1]:
                    yield Token(match[0], spaced)

        def piece(content: str, origin: int, name_length: int, why: str) -> str:
            nonlocal length
            self.offsets.append(length)
            self.pieces.append((origin, name_length, why))
            length += len(content)
            return content

        expander = Expander(lookup, dict(builtins), self._budget)
        plain: dict[str, tuple[str, str]] = {}  # the expansions that took nothing from the text
        for use in _uses(text, wanted):
            while changes and self.starts[changes[-1][0]] <= use.start():
                _, name, current[name] = changes.pop()
                plain.clear()
            if use.start() >= done:
                yield piece(text[done : use.start()], done, 0, "")
                done, doubt = use.end(), ""
                made, doubt = plain.get(use[1]) or (f" {spelled(expander.expand([Token(use[1])], rest()))} ", doubt)
                if done == use.end():
                    plain[use[1]] = (made, doubt)
                self._made.add(made)
                yield piece(made, use.start(), len(use[1]), doubt)
        yield piece(text[done:], done, 0, "")


def _runs(chunks: Sequence[Chunk]) -> Iterator[tuple[int, int]]:
    first = 0
    for index, (before, chunk) in enumerate(itertools.pairwise(chunks), 1):
        if chunk.file is not before.file or chunk.start < before.end:
            yield first, index
            first = index
    if chunks:
        yield first, len(chunks)


class _Blocks(dict[Hashable, list[Block]]):
    """A file's expansions, by their spans and all else that is known of them beforehand."""


class Expansion:
    def __init__(self, run: Pass) -> None:
        self.run = run
        versions: dict[str, set[Macro]] = defaultdict(set)
        for _, name, macro in run.definitions:
            if macro and not isinstance(macro, predefined.Opaque):
                versions[name].add(macro)
        # Generated kernels hold hundreds of plain numbers, and expanding them would be most of the work.
        self.numbers = {name: macro for name, (macro, *others) in versions.items() if macro.is_number and not others}
        self._pastes = any("#" in macro.body for listed in versions.values() for macro in listed)
        self._builtins = predefined.target_builtins(run.target)
        self._wanted = (versions.keys() - self.numbers.keys()) | self._builtins.keys()
        self._budget = Budget()
        self._current: dict[str, Macro | None] = {}
        self._consulted: set[Macro | None] = set()
        self.blocks: list[Block] = []
        self._first_chunks: list[int] = []
        definitions = list(reversed(run.definitions))
        for first, last in _runs(run.chunks):
            while definitions and definitions[-1][0] <= first:
                _, name, self._current[name] = definitions.pop()
            changes = itertools.takewhile(lambda change, last=last: change[0] < last, reversed(definitions))  # type: ignore[misc]
            inside = tuple((index - first, name, macro) for index, name, macro in changes)
            self.blocks.append(self._block(run.chunks[first:last], inside))
            self._first_chunks.append(first)
        self._starts = list(itertools.accumulate((len(block.text) for block in self.blocks), initial=0))
        self.releases = run.releases & run.agreeing_on(self._consulted)  # those that see this very text

    @functools.cached_property
    def text(self) -> str:
        return "".join([block.text for block in self.blocks])

    def placed_blocks(self) -> Iterator[tuple[Block, int]]:
        return zip(self.blocks, self._starts, strict=False)

    def _meaning(self, name: str) -> Meaning:
        """The headers' own macros stay in the text, as names to judge. nvcc's may be pasted into other names."""
        if name in self._current:
            macro = self._current[name]
        else:
            macro = self.run.environment.predefined.get(name) if self._pastes and name.startswith("__CUDA") else None
        self._consulted.add(macro)
        return self.run.meaning(macro), self.run.environment.tainted.get(name, "")

    def _block(self, chunks: Sequence[Chunk], changes: tuple[Redefinition, ...]) -> Block:
        file = chunks[0].file
        wanted = file.words & self._wanted
        target = None if wanted.isdisjoint(self._builtins) else self.run.target
        key = (tuple([chunk[1:3] for chunk in chunks]), changes if wanted else (), frozenset(wanted), target)
        variants = file.memo.part(_Blocks).setdefault(key, [])
        for block in variants:
            if all(self._meaning(name) == meaning for name, meaning in block.consulted.items()):
                return block
        block = Block(chunks, changes, wanted, self._meaning, self._builtins, self._budget)
        if target or self._builtins.keys().isdisjoint(block.consulted):
            variants[:] = [block, *variants[:_MOST_VARIANTS]]
        return block

    def _piece(self, offset: int) -> tuple[int, int]:
        index = min(bisect.bisect_right(self._starts, offset), len(self.blocks)) - 1
        return index, bisect.bisect_right(self.blocks[index].offsets, offset - self._starts[index]) - 1

    def origin(self, offset: int, length: int) -> tuple[Place, Context]:
        """Text that a macro made is placed at the macro's use."""
        index, piece = self._piece(offset)
        block = self.blocks[index]
        start, name_length, _ = block.pieces[piece]
        start += 0 if name_length else offset - self._starts[index] - block.offsets[piece]
        number = min(bisect.bisect_right(block.starts, start), len(block.starts) - 1) - 1
        chunk = self.run.chunks[self._first_chunks[index] + number]
        start += chunk.start - block.starts[number]
        return Place(chunk.file, start, min(start + (name_length or length), chunk.end)), chunk.context

    def doubtful_macro(self, start: int, end: int) -> str:
        """Why the text between these offsets may not be what the compiler sees; usually empty."""
        if not self.run.environment.tainted:
            return ""
        (index, first), (other, last) = self._piece(start), self._piece(max(end - 1, start))
        pieces = self.blocks[index].pieces[first : last + 1 if other == index else None]
        return next((doubt for _, _, doubt in pieces if doubt), "")

    def doubt_at(self, offset: int) -> str:
        """Why the compiler may not see the text at this offset at all."""
        return self.origin(offset, 1)[1].doubt or self.doubtful_macro(offset, offset + 1)
