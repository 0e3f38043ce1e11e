"""What the preprocessor hands to the readers of C++."""

from __future__ import annotations

import functools
from collections.abc import Container, Sequence
from typing import Any

from kbuild.analysis import syntax
from kbuild.analysis.braces import LocalBraces


class Segment:
    """A stretch of expanded text, with what every unit that holds it needs to know of it."""

    def __init__(self, text: str, words: Sequence[Container[str]] = ()) -> None:
        """Between them, `words` hold every word of the text, and perhaps more."""
        self.text = text
        self._words = words
        self.summaries: dict[object, Any] = {}  # what later stages learn about it

    @functools.cached_property
    def masked(self) -> str:
        return syntax.masked(self.text)

    def may_hold(self, word: str) -> bool:
        for known in self._words:
            if word in known:
                return True
        return not self._words

    @functools.cached_property
    def braces(self) -> LocalBraces:
        return LocalBraces(self.masked)
