"""How many blocks of a kernel one multiprocessor holds, as far as registers decide. The limits are the toolkit's."""

from __future__ import annotations

_WARP, _REGISTERS, _QUARTERS, _ALLOCATION = 32, 65536, 4, 256
# The most threads and blocks of a multiprocessor, where they are not 2,048 and 32.
_LIMITS = {75: (1024, 16), 107: (1024, 16)} | dict.fromkeys((86, 87, 88), (1536, 16))
_LIMITS |= dict.fromkeys((89, 101, 110, 120, 121), (1536, 24))


def resident_blocks(gpu: int, registers: int, threads: int) -> int:
    most_threads, most_blocks = _LIMITS.get(gpu, (2048, 32))
    warps, per_warp = -(-threads // _WARP), -(-max(registers, 1) * _WARP // _ALLOCATION) * _ALLOCATION
    room = _REGISTERS // _QUARTERS // per_warp * _QUARTERS
    return min(most_blocks, min(room, most_threads // _WARP) // warps)
