"""Defines the records that a pass of the preprocessor produces."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from kbuild.checking.analysis.preprocess.conditions import ConditionResult
from kbuild.checking.analysis.preprocess.macros import Macro
from kbuild.cuda.releases import ReleaseSet
from kbuild.project.sources.location import Location
from kbuild.project.sources.text import SourceFile


class Place(NamedTuple):
    """Identifies a span of a source file by its offsets."""

    file: SourceFile
    start: int
    end: int

    @property
    def location(self) -> Location:
        return Location(self.file.path, *self.file.line_and_column(self.start), self.end - self.start)


class Context(NamedTuple):
    """Sums up the `#if` conditions around some text."""

    doubt: str = ""  # why the compiler may take another branch
    open_guard: Place | None = None  # a test of __CUDA_ARCH__ that every future target passes
    fenced: bool = False  # whether some other test may keep those targets out
    versioned: bool = False  # whether the conditions depend on the release or the target

    @property
    def is_loosely_guarded(self) -> bool:
        """Tells whether the text is kept from old targets, and nothing keeps it from future ones."""
        return self.open_guard is not None and not self.fenced


class Chunk(NamedTuple):
    """Identifies a span of text between directives, with the conditions around it."""

    file: SourceFile
    start: int
    end: int
    context: Context


class Event(NamedTuple):
    """Records a directive that may rule out releases, such as an `#include` or an `#error`."""

    text: str
    place: Place
    doubt: str


class Trace:
    """Holds the records of a pass. The lists only grow, so one header's records can be copied to another pass."""

    def __init__(self) -> None:
        self.chunks: list[Chunk] = []
        self.skipped_branches: list[Chunk] = []  # the branches that a doubtful condition skipped
        self.definitions: list[tuple[int, str, Macro | None]] = []  # with the index of the next chunk
        self.toolkit_headers: list[Event] = []
        self.missing_headers: list[Event] = []
        self.skipped_headers: list[Event] = []  # the project's headers with device code that a skipped branch includes
        self.errors: list[Event] = []
        # The toolkit macros that an `#if` calls, with the releases on which they are not defined.
        self.undefined_calls: list[tuple[Event, ReleaseSet]] = []
        self.conditions: list[tuple[Place, ConditionResult, str]] = []  # each evaluated condition, with any doubt
        self.looked_for: list[tuple[str, SourceFile | None]] = []
        self._lists: list[list[Any]] = list(vars(self).values())

    def lengths(self) -> list[int]:
        """Returns the current length of each list, to pass to `since` later."""
        return list(map(len, self._lists))

    def since(self, lengths: Sequence[int]) -> Trace:
        """Returns the records that were added since the lists had these lengths."""
        tail = Trace()
        for destination, records, length in zip(tail._lists, self._lists, lengths, strict=True):
            destination.extend(records[length:])
        return tail

    def extend(self, tail: Trace) -> None:
        for destination, records in zip(self._lists, tail._lists, strict=True):
            destination.extend(records)
