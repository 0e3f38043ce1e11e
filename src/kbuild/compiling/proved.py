"""Defines what the cache keeps of an object that `verify` compiled as a proof."""

from __future__ import annotations

import json
from typing import NamedTuple

from kbuild.cuda.symbols import Symbols


class ProofOutput(NamedTuple):
    """Holds the facts that `verify` needs from a compiled object."""

    asm: list[str]  # the inline PTX that it emitted
    symbols: Symbols
    relocatable: bytes  # the object itself, if its device code has yet to be linked

    def packed(self) -> bytes:
        return json.dumps([self.asm, self.symbols]).encode() + b"\n" + self.relocatable

    @classmethod
    def unpacked(cls, output: bytes) -> ProofOutput:
        header, _, relocatable = output.partition(b"\n")
        asm, symbols = json.loads(header)
        return cls(asm, Symbols(*symbols), relocatable)
