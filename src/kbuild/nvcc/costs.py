"""Predicts a step's time and memory: from its last run if it has had one, and otherwise from the size of its input."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import NamedTuple

from kbuild.cache import versions
from kbuild.nvcc.dryrun import Step, StepKind
from kbuild.system import files
from kbuild.system.checksummed import Notes
from kbuild.system.processes import Finished

_TARGET = re.compile(r"(?:-arch[ =]|-D__CUDA_ARCH__=)(\w+)")
_INPUT_SUFFIXES = (".ii", ".ptx", ".cudafe1.cpp")
# These fit light sources. A step that takes more is noticed while it runs.
_LEAST_BYTES = 80 << 20
_BYTES_PER_INPUT_BYTE = 50
_MARGIN = 1.05


class Cost(NamedTuple):
    seconds: float | None  # None if the step has not run before
    peak_bytes: int


def target_of(step: Step) -> str:
    """Returns the target that the step is for, or "" if it is for the host."""
    match = _TARGET.search(" ".join(step.words))
    return match[1] if match and step.kind is not StepKind.HOST else ""


def input_size(step: Step) -> int:
    states = (files.state(word) for word in step.words if word.endswith(_INPUT_SUFFIXES) and word != step.output)
    return sum(state.size for state in states if state)


class Costs:
    """Remembers the costs of one source's steps. They hold in any checkout, so only the path's end counts."""

    def __init__(self, cache: Path, source: str) -> None:
        self._notes = Notes(cache, "history")
        self._subject = f"costs {source.split(os.sep)[-2:]}"
        self._known: dict[str, tuple[float, int]] = self._notes.recall(self._subject, versions.NOTES) or {}
        self._has_news = False

    @staticmethod
    def _name(step: Step) -> str:
        # A probe and the making of a precompiled header differ from the step that they are made from.
        return f"{step.kind.name} {target_of(step)} {len(step.words)} {step.value('-x')}"

    def expected(self, step: Step) -> Cost:
        if known := self._known.get(self._name(step)):
            return Cost(known[0], max(int(known[1] * _MARGIN), _LEAST_BYTES // 2))
        return Cost(None, _LEAST_BYTES + _BYTES_PER_INPUT_BYTE * input_size(step))

    def note(self, step: Step, finished: Finished) -> None:
        if finished.status == 0:
            self._known[self._name(step)] = (finished.seconds, finished.peak_bytes)
            self._has_news = True

    def save(self) -> None:
        if self._has_news:
            self._notes.remember(self._subject, self._known, versions.NOTES)
