"""How many processes read, for how long, and what they read first."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from kbuild.manifest.model import Entry
from kbuild.sources.reader import Reader


class Pace(NamedTuple):
    jobs: int | None = None  # None means one for each core
    deadline: float | None = None  # by `time.monotonic`
    # Of the entries that are not remembered, it returns those to read, in order.
    choose: Callable[[Sequence[Entry], Reader], Sequence[Entry]] = lambda entries, _: entries

    @property
    def seconds_left(self) -> float | None:
        return None if self.deadline is None else max(self.deadline - time.monotonic(), 0)


UNHURRIED = Pace()
