"""What was the same as in an earlier compile."""

from __future__ import annotations

from collections.abc import Iterable

from kbuild.system.enums import Word


class Rung(Word):
    """From the cheapest to find out."""

    FILES = "files"
    TOKENS = "tokens"
    DEVICE_CODE = "device-code"
    PTX = "ptx"

    @property
    def sparing(self) -> str:
        return {
            Rung.FILES: "the same files, so nothing ran",
            Rung.TOKENS: "the same tokens, so cicc and ptxas were spared",
            Rung.DEVICE_CODE: "the same device code, so the optimiser and ptxas were spared",
            Rung.PTX: "the same PTX, so ptxas was spared",
        }[self]


def costliest(rungs: Iterable[Rung | None]) -> Rung | None:
    """Picks the costliest rung. None stands for a part that was compiled."""
    found = set(rungs)
    return None if None in found else next((rung for rung in reversed(Rung) if rung in found), None)
