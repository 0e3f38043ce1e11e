"""Defines the rungs, which are the levels at which the cache can find that an edit left a compile unchanged.

A compile tries the rungs in order, and stops at the first that has a stored result. Each later rung catches more edits,
and has to run more of the compiler to find out.
"""

from __future__ import annotations

from collections.abc import Iterable

from kbuild.system.enums import StrEnum


class Rung(StrEnum):
    """Says what was the same as in an earlier compile. The members go from the cheapest to check to the costliest."""

    FILES = "files"
    TOKENS = "tokens"
    DEVICE_CODE = "device-code"
    PTX = "ptx"

    @property
    def description(self) -> str:
        """Returns the phrase that tells the user what was the same and which steps were skipped."""
        return {
            Rung.FILES: "the same files, so nothing ran",
            Rung.TOKENS: "the same tokens, so cicc and ptxas were spared",
            Rung.DEVICE_CODE: "the same device code, so the optimiser and ptxas were spared",
            Rung.PTX: "the same PTX, so ptxas was spared",
        }[self]


def costliest(rungs: Iterable[Rung | None]) -> Rung | None:
    """Returns the costliest rung. None stands for a part that was compiled, and is costlier than any rung."""
    distinct_rungs = set(rungs)
    if None in distinct_rungs:
        return None
    return next((rung for rung in reversed(Rung) if rung in distinct_rungs), None)
