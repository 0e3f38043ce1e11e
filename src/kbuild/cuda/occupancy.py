"""Computes how many blocks of a kernel fit on a multiprocessor, given its registers. The limits are the toolkit's."""

from __future__ import annotations

_WARP_SIZE = 32
_REGISTERS = 65536  # of a multiprocessor, divided evenly among its partitions
_PARTITIONS = 4
_ALLOCATION_UNIT = 256  # a warp's registers are allocated in multiples of this
# The most threads and blocks of a multiprocessor, where they are not 2,048 and 32.
_LIMITS = {75: (1024, 16), 107: (1024, 16)} | dict.fromkeys((86, 87, 88), (1536, 16))
_LIMITS |= dict.fromkeys((89, 101, 110, 120, 121), (1536, 24))


def _divide_rounding_up(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def resident_blocks(gpu: int, registers: int, threads: int) -> int:
    """Returns how many blocks of `threads` threads, with `registers` registers each, fit on one multiprocessor."""
    max_threads, max_blocks = _LIMITS.get(gpu, (2048, 32))
    warps_per_block = _divide_rounding_up(threads, _WARP_SIZE)
    registers_per_warp = _divide_rounding_up(max(registers, 1) * _WARP_SIZE, _ALLOCATION_UNIT) * _ALLOCATION_UNIT
    warps_per_partition = _REGISTERS // _PARTITIONS // registers_per_warp
    max_warps = min(warps_per_partition * _PARTITIONS, max_threads // _WARP_SIZE)
    return min(max_blocks, max_warps // warps_per_block)
