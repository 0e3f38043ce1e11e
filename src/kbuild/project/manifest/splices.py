"""Applies replacements to a text, and shows them as a unified diff."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from kbuild.project.manifest.spans import Span

_CONTEXT_LINES = 3


class Splice(NamedTuple):
    """Replaces a span of text with new text. An empty span makes it an insertion."""

    span: Span
    text: str


class _Block(NamedTuple):
    """Holds a run of whole lines that changes, and its splices."""

    first: int
    end: int  # exclusive
    splices: tuple[Splice, ...]


def apply_splices(text: str, splices: Iterable[Splice]) -> str:
    """Returns the text with the splices applied. They must not overlap."""
    parts = []
    copied_to = 0
    for span, replacement in sorted(splices):
        parts += [text[copied_to : span.start], replacement]
        copied_to = span.end
    return "".join([*parts, text[copied_to:]])


def _diff_lines(text: str) -> list[str]:
    """Splits text into lines for a unified diff, which marks a last line that has no newline."""
    *complete_lines, last_line = text.split("\n")
    lines = [f"{line}\n" for line in complete_lines]
    if last_line:
        lines.append(f"{last_line}\n\\ No newline at end of file\n")
    return lines


def _blocks(splices: Iterable[Splice], line_starts: Sequence[int], line_count: int) -> list[_Block]:
    """Groups the splices that share a line."""
    blocks: list[_Block] = []
    for splice in sorted(splices):
        first, last = (min(bisect.bisect_right(line_starts, offset), line_count) - 1 for offset in splice.span)
        removes_whole_lines = not splice.text and splice.span == (line_starts[first], line_starts[last])
        block = _Block(first, last if removes_whole_lines else last + 1, (splice,))
        if blocks and first < blocks[-1].end:
            earlier = blocks.pop()
            block = _Block(earlier.first, block.end, (*earlier.splices, splice))
        blocks.append(block)
    return blocks


def _hunks(blocks: Iterable[_Block]) -> list[list[_Block]]:
    """Groups the blocks whose context lines touch or overlap."""
    hunks: list[list[_Block]] = []
    for block in blocks:
        if not hunks or block.first - hunks[-1][-1].end > 2 * _CONTEXT_LINES:
            hunks.append([])
        hunks[-1].append(block)
    return hunks


def diff_hunks(text: str, splices: Iterable[Splice]) -> Iterator[str]:
    """Yields the lines of a unified diff, without its header.

    Comparing the two texts would take quadratic time, since the lines of a manifest are so alike.
    """
    old_lines = _diff_lines(text)
    line_starts = [0, *itertools.accumulate(len(line) + 1 for line in text.split("\n"))]
    shift = 0  # the number of lines that earlier hunks added
    for hunk in _hunks(_blocks(splices, line_starts, len(old_lines))):
        first = max(hunk[0].first - _CONTEXT_LINES, 0)
        end = min(hunk[-1].end + _CONTEXT_LINES, len(old_lines))
        body = []
        growth = 0
        copied_to = first
        for block in hunk:
            start = line_starts[block.first]
            in_block = [Splice(Span(span.start - start, span.end - start), new) for span, new in block.splices]
            new_lines = _diff_lines(apply_splices(text[start : line_starts[block.end]], in_block))
            body += [f" {line}" for line in old_lines[copied_to : block.first]]
            body += [f"-{line}" for line in old_lines[block.first : block.end]]
            body += [f"+{line}" for line in new_lines]
            growth += len(new_lines) - (block.end - block.first)
            copied_to = block.end
        body += [f" {line}" for line in old_lines[copied_to:end]]
        yield f"@@ -{first + 1},{end - first} +{first + 1 + shift},{end - first + growth} @@\n"
        yield from body
        shift += growth
