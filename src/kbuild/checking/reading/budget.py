"""Limits how many processes read sources, and for how long."""

from __future__ import annotations

import time
from typing import NamedTuple


class Budget(NamedTuple):
    """Holds the limits that `--jobs` and `--budget` set."""

    jobs: int | None = None  # None means one for each core
    deadline: float | None = None  # by `time.monotonic`

    @property
    def seconds_left(self) -> float | None:
        return None if self.deadline is None else max(self.deadline - time.monotonic(), 0)


UNLIMITED = Budget()
