"""Defines the settings that control how a build runs."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

from kbuild.cuda.releases import Release
from kbuild.project.config import Config
from kbuild.project.manifest.model import Entry
from kbuild.system.processes import Processes

DEFAULT_TIMEOUT = 1800.0


def _ignore(*_: object) -> str:
    return ""


class Options(NamedTuple):
    """Holds a build's limits, environment and callbacks, which are independent of what it builds."""

    config: Config = Config()
    jobs: int | None = None
    timeout: float = DEFAULT_TIMEOUT
    cluster: str | None = None
    environment: Mapping[str, str] | None = None  # None for this process's
    log: Callable[[str], object] = _ignore
    warn: Callable[[str], object] = _ignore
    cause_of: Callable[[Entry, Release], str] = _ignore  # explains an entry's failure on a release, if the caller can
    deadline: float | None = None  # by `time.monotonic`: no compile starts after it
    processes: Processes | None = None  # shared by concurrent builds; the caller must close it

    @property
    def is_out_of_time(self) -> bool:
        return self.deadline is not None and time.monotonic() >= self.deadline
