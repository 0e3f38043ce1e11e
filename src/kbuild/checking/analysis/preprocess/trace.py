"""What a pass of the preprocessor leaves behind."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from kbuild.checking.analysis.preprocess.conditions import Truth
from kbuild.checking.analysis.preprocess.macros import Macro
from kbuild.cuda.releases import ReleaseSet
from kbuild.project.sources.location import Location
from kbuild.project.sources.text import SourceFile


class Place(NamedTuple):
    file: SourceFile
    start: int
    end: int

    @property
    def location(self) -> Location:
        return Location(self.file.path, *self.file.line_and_column(self.start), self.end - self.start)


class Context(NamedTuple):
    """What the conditionals around some text say about it."""

    doubt: str = ""  # why it may be live, or not
    open_guard: Place | None = None  # a test of __CUDA_ARCH__ that every future target passes
    fenced: bool = False  # some other test may keep those targets out
    versioned: bool = False  # whether it is live depends on the release or the target


class Chunk(NamedTuple):
    file: SourceFile
    start: int
    end: int
    context: Context


class Event(NamedTuple):
    """A directive that bears on the verdict."""

    text: str
    place: Place
    doubt: str


class Trace:
    """Its lists only grow, so what one header added can be cut out, and added to another pass."""

    def __init__(self) -> None:
        self.chunks: list[Chunk] = []
        self.passed_over: list[Chunk] = []  # branches that a doubtful condition skipped
        self.definitions: list[tuple[int, str, Macro | None]] = []  # with the chunk that each precedes
        self.toolkit_headers: list[Event] = []
        self.missing_headers: list[Event] = []
        self.skipped_headers: list[Event] = []  # of the project, in branches that were passed over
        self.errors: list[Event] = []
        self.bad_calls: list[tuple[Event, ReleaseSet]] = []  # of toolkit macros in an `#if`, where they are none
        self.tests: list[tuple[Place, Truth, str]] = []
        self.looked_for: list[tuple[str, SourceFile | None]] = []
        self.entered: list[tuple[str, int]] = []  # each branch that is read: its file, and the index of its directive
        self._lists: list[list[Any]] = list(vars(self).values())

    def lengths(self) -> list[int]:
        return list(map(len, self._lists))

    def since(self, lengths: Sequence[int]) -> Trace:
        cut = Trace()
        for theirs, ours, length in zip(cut._lists, self._lists, lengths, strict=True):
            theirs += ours[length:]
        return cut

    def extend(self, other: Trace) -> None:
        for ours, theirs in zip(self._lists, other._lists, strict=True):
            ours += theirs
