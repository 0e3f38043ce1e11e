"""Expands the macros in a pass's live text, and maps offsets in the result back to the files.

The text is expanded in *blocks*. A block is the chunks of one file between two includes. It is reused wherever its
macros have the same definitions: in another unit, on another target or on another release.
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
from kbuild.checking.analysis.preprocess.macros import Budget, Builtin, Expander, Macro, Token, tokens_to_text
from kbuild.checking.analysis.preprocess.trace import Chunk, Context, Place
from kbuild.checking.analysis.segment import Segment
from kbuild.checking.analysis.syntax import occurrences
from kbuild.project.sources.text import CHARACTER, STRING

_FEW_MACROS = 100  # below this number, one search for each macro is quicker than one scan of all the names
_MOST_VARIANTS = 64
_NAME = re.compile(r"[\w$]+")
_NAME_OR_LITERAL = re.compile(rf"([A-Za-z_$][\w$]*)|[0-9][\w.']*|{STRING}|{CHARACTER}")
_PRAGMA_OR_TOKEN = re.compile(rf"(#pragma[^\n]*)|{TOKEN.pattern}")

# A macro's definition or None, and any doubt about it.
_Resolution = tuple[Macro | None, str]
# The index of the chunk that a `#define` or `#undef` precedes, the name, and the new definition.
_Redefinition = tuple[int, str, Macro | None]


def _macro_uses(text: str, macro_names: set[str]) -> Iterator[re.Match[str]]:
    """Yields the occurrences of the names outside literals, in order.

    A literal never spans lines, so only a line with a quote before the name is tokenized from its start.
    """
    if len(macro_names) < _FEW_MACROS:
        hits = sorted(hit for name in macro_names for hit in occurrences(text, name))
    else:
        hits = [match.start() for match in _NAME.finditer(text) if match[0] in macro_names]
    scanned_to = 0
    for hit in hits:
        if hit < scanned_to:
            continue
        line_start = max(text.rfind("\n", scanned_to, hit) + 1, scanned_to)
        has_quotes = text.find('"', line_start, hit) >= 0 or text.find("'", line_start, hit) >= 0
        tokens = _NAME_OR_LITERAL.finditer(text, line_start if has_quotes else hit)
        use = next((token for token in tokens if token.end() > hit), None)
        if use is None or use.start() > hit:
            continue
        scanned_to = use.end()
        if use.start() == hit and use[1]:
            yield use


class Block(Segment):
    """Holds the expanded text of consecutive chunks of one file.

    The text is a series of *pieces*. Each is either copied from the chunks or is the expansion of one macro.
    """

    def __init__(
        self,
        chunks: Sequence[Chunk],
        redefinitions: Sequence[_Redefinition],
        macro_names: set[str],
        resolve: Callable[[str], _Resolution],
        builtins: Mapping[str, Builtin],
        budget: Budget,
    ) -> None:
        """`resolve` gives the macros in force at the start of the block, and `redefinitions` the changes within it."""
        self._budget = budget
        self.consulted: dict[str, _Resolution] = {}
        self._expansions: set[str] = set()
        self.chunk_starts = list(itertools.accumulate((chunk.end - chunk.start for chunk in chunks), initial=0))
        self.piece_starts: list[int] = []  # in the expanded text
        # For each piece: its offset in the joined chunks, the length of its macro's name or 0, and any doubt.
        self.pieces: list[tuple[int, int, str]] = []
        text = "".join([chunk.file.code[chunk.start : chunk.end] for chunk in chunks])
        text = "".join(self._expand(text, list(reversed(redefinitions)), macro_names, resolve, builtins))
        self.macro_output = Segment(" ".join(self._expansions))
        super().__init__(text)
        # The file's words are known already, and a block that is most of the file has nearly the same words.
        file = chunks[0].file
        if 2 * self.chunk_starts[-1] > len(file.code):
            self.words = (file.words | self.macro_output.words) if self._expansions else file.words

    def _expand(
        self,
        text: str,
        pending_redefinitions: list[_Redefinition],
        macro_names: set[str],
        resolve: Callable[[str], _Resolution],
        builtins: Mapping[str, Builtin],
    ) -> Iterator[str]:
        """Yields the text of each piece, and records its origin. The next redefinition is the last in the list."""
        redefined: dict[str, Macro | None] = {}
        consumed = output_length = 0
        doubt = ""

        def lookup(name: str) -> Macro | None:
            nonlocal doubt
            if name not in self.consulted:
                self.consulted[name] = resolve(name)
            macro, macro_doubt = self.consulted[name]
            doubt = doubt or macro_doubt
            return redefined.get(name, macro)

        def following_tokens() -> Iterator[Token]:
            nonlocal consumed
            for match in _PRAGMA_OR_TOKEN.finditer(text, consumed):
                spaced = match.start() > consumed
                consumed = match.end()
                if not match[1]:
                    yield Token(match[0], spaced)

        def record_piece(content: str, origin: int, name_length: int, piece_doubt: str) -> str:
            nonlocal output_length
            self.piece_starts.append(output_length)
            self.pieces.append((origin, name_length, piece_doubt))
            output_length += len(content)
            return content

        expander = Expander(lookup, dict(builtins), self._budget)
        reusable: dict[str, tuple[str, str]] = {}  # the expansions that read no arguments from the text, with doubts
        for use in _macro_uses(text, macro_names):
            while pending_redefinitions and self.chunk_starts[pending_redefinitions[-1][0]] <= use.start():
                _, redefined_name, macro = pending_redefinitions.pop()
                redefined[redefined_name] = macro
                reusable.clear()
            if use.start() < consumed:
                continue
            yield record_piece(text[consumed : use.start()], consumed, 0, "")
            name = use[1]
            consumed = use.end()
            if name in reusable:
                expansion, doubt = reusable[name]
            else:
                doubt = ""  # `lookup` sets it during the expansion
                expansion = f" {tokens_to_text(expander.expand([Token(name)], following_tokens()))} "
                if consumed == use.end():
                    reusable[name] = (expansion, doubt)
            self._expansions.add(expansion)
            yield record_piece(expansion, use.start(), len(name), doubt)
        yield record_piece(text[consumed:], consumed, 0, "")


def _block_ranges(chunks: Sequence[Chunk]) -> Iterator[tuple[int, int]]:
    """Yields the index of each block's first chunk, and the index after its last."""
    first = 0
    for index, (previous, chunk) in enumerate(itertools.pairwise(chunks), 1):
        if chunk.file is not previous.file or chunk.start < previous.end:
            yield first, index
            first = index
    if chunks:
        yield first, len(chunks)


class _BlockCache(dict[Hashable, list[Block]]):
    """Holds a file's expanded blocks, keyed by their spans and all else that is known before they are expanded."""


class Expansion:
    """Holds the expanded text of a pass. `releases` holds the releases that see exactly this text."""

    def __init__(self, run: Pass) -> None:
        self.run = run
        definitions_by_name: dict[str, set[Macro]] = defaultdict(set)
        for _, name, macro in run.definitions:
            if macro and not isinstance(macro, predefined.OpaqueMacro):
                definitions_by_name[name].add(macro)
        # Generated kernels define hundreds of plain numbers. Expanding them would be most of the work, so they stay.
        self.number_macros = {
            name: macro for name, (macro, *rivals) in definitions_by_name.items() if macro.is_number and not rivals
        }
        all_macros = itertools.chain.from_iterable(definitions_by_name.values())
        self._may_paste = any("#" in macro.body for macro in all_macros)
        self._builtins = predefined.target_builtins(run.target)
        self._names_to_expand = (definitions_by_name.keys() - self.number_macros.keys()) | self._builtins.keys()
        self._budget = Budget()
        self._current_macros: dict[str, Macro | None] = {}
        self._consulted: set[Macro | None] = set()
        self.blocks: list[Block] = []
        self._first_chunks: list[int] = []
        self._expand_blocks()
        self._block_starts = list(itertools.accumulate((len(block.text) for block in self.blocks), initial=0))
        self.releases = run.releases & run.agreeing_releases(self._consulted)

    def _expand_blocks(self) -> None:
        pending = list(reversed(self.run.definitions))
        for first, end in _block_ranges(self.run.chunks):
            while pending and pending[-1][0] <= first:
                _, name, macro = pending.pop()
                self._current_macros[name] = macro
            redefinitions = []
            for index, name, macro in reversed(pending):
                if index >= end:
                    break
                redefinitions.append((index - first, name, macro))
            self.blocks.append(self._get_block(self.run.chunks[first:end], tuple(redefinitions)))
            self._first_chunks.append(first)

    @functools.cached_property
    def text(self) -> str:
        return "".join([block.text for block in self.blocks])

    def blocks_with_offsets(self) -> Iterator[tuple[Block, int]]:
        return zip(self.blocks, self._block_starts, strict=False)

    def _resolve(self, name: str) -> _Resolution:
        """Returns the definition to expand for a name, and any doubt about it.

        The macros of the toolkit's headers stay in the text, to be judged as names. nvcc's own macros are expanded if
        the unit could paste them into other names.
        """
        if name in self._current_macros:
            macro = self._current_macros[name]
        elif self._may_paste and name.startswith("__CUDA"):
            macro = self.run.environment.predefined.get(name)
        else:
            macro = None
        self._consulted.add(macro)
        return self.run.resolve(macro), self.run.environment.macro_doubts.get(name, "")

    def _get_block(self, chunks: Sequence[Chunk], redefinitions: tuple[_Redefinition, ...]) -> Block:
        """Returns a cached block whose macros have the same definitions here, or else expands the chunks."""
        file = chunks[0].file
        macro_names = file.words & self._names_to_expand
        target = None if macro_names.isdisjoint(self._builtins) else self.run.target
        spans = tuple([(start, end) for _, start, end, _ in chunks])
        key = (spans, redefinitions if macro_names else (), frozenset(macro_names), target)
        variants = file.memo.part(_BlockCache).setdefault(key, [])
        for block in variants:
            if all(self._resolve(name) == resolution for name, resolution in block.consulted.items()):
                return block
        block = Block(chunks, redefinitions, macro_names, self._resolve, self._builtins, self._budget)
        # A block that reached a built-in through a macro depends on the target, and its key may not say so.
        if target or self._builtins.keys().isdisjoint(block.consulted):
            variants[:] = [block, *variants[:_MOST_VARIANTS]]
        return block

    def _piece_at(self, offset: int) -> tuple[int, int]:
        """Returns the index of the block at an offset, and the index of the piece within that block."""
        index = min(bisect.bisect_right(self._block_starts, offset), len(self.blocks)) - 1
        return index, bisect.bisect_right(self.blocks[index].piece_starts, offset - self._block_starts[index]) - 1

    def origin(self, offset: int, length: int) -> tuple[Place, Context]:
        """Returns the source and the context of some expanded text. A macro's output is placed at the macro's use."""
        block_index, piece_index = self._piece_at(offset)
        block = self.blocks[block_index]
        start, name_length, _ = block.pieces[piece_index]
        if not name_length:
            start += offset - self._block_starts[block_index] - block.piece_starts[piece_index]
        chunk_index = min(bisect.bisect_right(block.chunk_starts, start), len(block.chunk_starts) - 1) - 1
        chunk = self.run.chunks[self._first_chunks[block_index] + chunk_index]
        start += chunk.start - block.chunk_starts[chunk_index]
        end = min(start + (name_length or length), chunk.end)
        return Place(chunk.file, start, end), chunk.context

    def context_at(self, offset: int) -> Context:
        return self.origin(offset, 1)[1]

    def macro_doubt(self, start: int, end: int) -> str:
        """Returns why a macro between these offsets may expand differently for the compiler, or ""."""
        if not self.run.environment.macro_doubts:
            return ""
        first_block, first_piece = self._piece_at(start)
        last_block, last_piece = self._piece_at(max(end - 1, start))
        stop = last_piece + 1 if last_block == first_block else None
        pieces = self.blocks[first_block].pieces[first_piece:stop]
        return next((doubt for _, _, doubt in pieces if doubt), "")

    def doubt_at(self, offset: int) -> str:
        """Returns why the compiler may not see the text at this offset at all, or ""."""
        return self.origin(offset, 1)[1].doubt or self.macro_doubt(offset, offset + 1)
