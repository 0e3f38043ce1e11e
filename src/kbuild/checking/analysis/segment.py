"""Defines the piece of text that the preprocessor hands to the code that reads C++."""

from __future__ import annotations

import functools

from kbuild.checking.analysis import syntax
from kbuild.checking.analysis.braces import LocalBraces
from kbuild.project.sources.memo import Memo
from kbuild.project.sources.text import words


class Segment:
    """Holds a stretch of expanded text, and caches facts about it for all the units that contain it."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.memo = Memo()

    @functools.cached_property
    def masked(self) -> str:
        """Returns the text with its literals, attributes and pragmas blanked."""
        return syntax.masked(self.text)

    @functools.cached_property
    def words(self) -> set[str]:
        """Returns every word of the text. A subclass may give a superset."""
        return words(self.masked)

    @functools.cached_property
    def braces(self) -> LocalBraces:
        return LocalBraces(self.masked)

    @functools.cached_property
    def ends_a_statement(self) -> bool:
        end = syntax.skip_space_back(self.masked, len(self.masked))
        return not end or self.masked[end - 1] in ";}"
