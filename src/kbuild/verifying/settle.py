"""Checks what the static analysis says of inline `asm` against the PTX that a compiler emitted."""

from __future__ import annotations

import functools
import re

from kbuild.checking.analysis.detect import ptx_needs
from kbuild.checking.analysis.detect.ptx_needs import Need
from kbuild.checking.analysis.findings import Cause, Requirement
from kbuild.cuda.releases import Release

_INLINE_ASM = re.compile(r"// begin inline asm(.*?)// end inline asm", re.S)
# The width of each kind of virtual register, by nvcc's prefix for it.
_WIDTHS = {"%p": "pred", "%rs": "16", "%r": "32", "%f": "32", "%rd": "64", "%fd": "64", "%rq": "128"}
_REGISTER = re.compile(r"(%(?:p|rs|r|f|rd|fd|rq))\d+")


@functools.lru_cache(maxsize=64)
def _needs_of(ptx: str, target: str) -> list[Need]:
    """Lists the needs of the emitted PTX that rule out some release."""
    # With their register numbers set to 0, blocks that repeat one instruction are judged once.
    blocks = set(_INLINE_ASM.findall(_REGISTER.sub(r"\g<1>0", ptx)))
    needs = []
    for block in sorted(blocks):
        needs += [need for need in ptx_needs.asm_needs(block, _WIDTHS, target) if need.fails_on]
    return needs


def can_settle(requirement: Requirement, release: Release) -> bool:
    """Tells whether the PTX that this release emitted can confirm or refute the requirement.

    The release must see the same source text as all the releases that the requirement rules out.
    """
    sees_same_text = release in requirement.live_on and not (requirement.fails_on - requirement.live_on)
    return requirement.kind is Cause.PTX and sees_same_text and bool(requirement.doubt or requirement.mnemonic)


def _mnemonic_pattern(mnemonic: str) -> re.Pattern[str]:
    """Returns a pattern for the mnemonic, in which a placeholder such as `%1` matches any number."""
    literal_parts = re.split(r"%\d+", mnemonic)
    return re.compile(r"\d+".join(map(re.escape, literal_parts)))


def settle_with_ptx(requirement: Requirement, ptx: str, target: str) -> Requirement | None:
    """Returns the requirement as the emitted PTX confirms it.

    Returns None if its instruction was not emitted, however sure the analysis was.
    """
    matches = [need for need in _needs_of(ptx, target) if need.fails_on & requirement.fails_on]
    if requirement.mnemonic:
        pattern = _mnemonic_pattern(requirement.mnemonic)
        matches = [need for need in matches if pattern.fullmatch(need.mnemonic)]
    if not matches:
        return None
    if not requirement.doubt:
        return requirement
    need = matches[0]
    doubt = need.doubt
    if not doubt and not requirement.mnemonic:
        # The text of the `asm` is unknown, so the emitted instruction may come from it or from a toolkit header.
        doubt = "the emitted PTX has it, perhaps from a toolkit header"
    return requirement._replace(
        subject=need.subject, reason=need.reason, fails_on=need.fails_on & requirement.fails_on, doubt=doubt
    )
