"""Tells from a kernel's opcodes whether it can change memory outside its own block.

The opcodes were read off nvdisasm's output, and `benchmarks/bench_audit.py stubs` compares the result with it.
"""

from __future__ import annotations

from kbuild.audit.model import Body

# No stub is this long, and not looking at longer kernels saves most of the time.
LONGEST_STUB = 8192
_FIRST_MAXWELL = 50
_FIRST_VOLTA = 70

# From Volta on, an instruction has 16 bytes, and its low nine bits name the operation. Those below _FIRST_ACCESS
# are arithmetic and control flow.
_OPCODE_MASK = 0x1FF
_FIRST_ACCESS = 0x180
_CALL_ABSOLUTE = 0x143
# These change nothing outside the block.
_PRIVATE_ACCESSES = {
    *(0x180, 0x181, 0x182, 0x183, 0x184, 0x1AC),  # LD, LDG, LDC, LDL, LDS, LDCU
    *(0x187, 0x188, 0x18C, 0x18D),  # STL, STS, ATOMS
    *(0x189, 0x1AA, 0x1C2, 0x1C3, 0x1C4, 0x1C8),  # SHFL, QSPC, R2UR, S2UR, REDUX, USETMAXREG
    *(0x18F, 0x192, 0x1AB, 0x1C6, 0x1B9),  # CCTL, MEMBAR, ERRBAR, FENCE, UTMACCTL
    *(0x1A7, 0x1B1, 0x1B2, 0x1C7),  # SYNCS, UCGABAR
}
_STORES = {0x185, 0x186, 0x18A, 0x18B, 0x18E, 0x1A6, 0x1A8, 0x1A9, 0x1B5}  # ST, STG, ATOM, RED, ATOMG, UTMASTG
# Each value of an instruction's low 16 bits that makes it a store.
_STORING_WORDS = {word for opcode in _STORES for word in range(opcode, 1 << 16, _OPCODE_MASK + 1)}

# On Maxwell and Pascal, an instruction has 8 bytes, every fourth word is for the scheduler, and the top bits name
# the operation.
_OLD_STORES = (range(0xA000, 0xC000), range(0xEA00, 0xEC00), range(0xED00, 0xEED0), range(0xEED8, 0xEF00))
_OLD_CALL_ABSOLUTE = range(0xE200, 0xE230)  # JMX, JMP, JCAL


def _classify_since_volta(code: bytes) -> tuple[Body, bool]:
    words = memoryview(code).cast("H")[::8]
    if not _STORING_WORDS.isdisjoint(words):
        return Body.REAL, False
    opcodes = {word & _OPCODE_MASK for word in set(words)}
    if max(opcodes - _PRIVATE_ACCESSES, default=0) >= _FIRST_ACCESS:
        return Body.UNKNOWN, False
    return Body.STUB, _CALL_ABSOLUTE in opcodes


def _classify_before_volta(code: bytes) -> tuple[Body, bool]:
    top_words = {word for index, word in enumerate(memoryview(code).cast("H")[3::4]) if index % 4}
    if any(word in stores for word in top_words for stores in _OLD_STORES):
        return Body.REAL, False
    return Body.STUB, not top_words.isdisjoint(_OLD_CALL_ABSOLUTE)


def classify(code: bytes, target: int) -> tuple[Body, bool]:
    """Classifies a function by its own code. For a stub, also tells whether it calls functions outside that code."""
    if target < _FIRST_MAXWELL or not code or len(code) % 8:
        return Body.UNKNOWN, False
    return _classify_since_volta(code) if target >= _FIRST_VOLTA else _classify_before_volta(code)
