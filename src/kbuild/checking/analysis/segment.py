"""What the preprocessor hands to the readers of C++."""

from __future__ import annotations

import functools

from kbuild.checking.analysis import syntax
from kbuild.checking.analysis.braces import LocalBraces
from kbuild.project.sources.memo import Memo
from kbuild.project.sources.text import words


class Segment:
    """A stretch of expanded text, with what every unit that holds it needs to know of it."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.memo = Memo()

    @functools.cached_property
    def masked(self) -> str:
        return syntax.masked(self.text)

    @functools.cached_property
    def words(self) -> set[str]:
        """Every word of the text, and perhaps some more."""
        return words(self.masked)

    @functools.cached_property
    def braces(self) -> LocalBraces:
        return LocalBraces(self.masked)

    @functools.cached_property
    def ends_a_statement(self) -> bool:
        end = syntax.skip_space_back(self.masked, len(self.masked))
        return not end or self.masked[end - 1] in ";}"
