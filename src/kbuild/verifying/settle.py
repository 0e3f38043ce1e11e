"""Holds what reading says of inline `asm` against the PTX that a compiler emitted."""

from __future__ import annotations

import functools
import re

from kbuild.checking.analysis.detect import ptx_needs
from kbuild.checking.analysis.detect.ptx_needs import Need
from kbuild.checking.analysis.findings import Cause, Requirement
from kbuild.cuda.releases import Release

_INLINE = re.compile(r"// begin inline asm(.*?)// end inline asm", re.S)
# nvcc's names for its virtual registers.
_WIDTHS = {"%p": "pred", "%rs": "16", "%r": "32", "%f": "32", "%rd": "64", "%fd": "64", "%rq": "128"}
_REGISTER = re.compile(r"(%(?:p|rs|r|f|rd|fd|rq))\d+")


@functools.lru_cache(maxsize=64)
def needs(emitted: str, target: str) -> list[Need]:
    """Lists the needs of the emitted PTX that rule out some release."""
    blocks = set(_INLINE.findall(_REGISTER.sub(r"\g<1>0", emitted)))
    return [need for block in sorted(blocks) for need in ptx_needs.of_asm(block, _WIDTHS, target) if need.fails_on]


def can_settle(requirement: Requirement, release: Release) -> bool:
    """The toolkit must see the very text that the doubted releases see."""
    sees_the_same = release in requirement.live_on and not requirement.fails_on - requirement.live_on
    return requirement.kind is Cause.PTX and sees_the_same and bool(requirement.doubt or requirement.mnemonic)


def settled(requirement: Requirement, emitted: str, target: str) -> Requirement | None:
    """What is left of the requirement: nothing if its instruction is not emitted, however sure reading was."""
    found = [need for need in needs(emitted, target) if need.fails_on & requirement.fails_on]
    if requirement.mnemonic:
        spelling = re.compile(r"\d+".join(map(re.escape, re.split(r"%\d+", requirement.mnemonic))))
        found = [need for need in found if spelling.fullmatch(need.mnemonic)]
    if not found or not requirement.doubt:
        return requirement if found else None
    need = found[0]
    # If its text was unknown, whatever is emitted may be its own, or may be a toolkit header's.
    doubt = need.doubt or ("" if requirement.mnemonic else "the emitted PTX has it, perhaps from a toolkit header")
    return requirement._replace(
        subject=need.subject, reason=need.reason, fails_on=need.fails_on & requirement.fails_on, doubt=doubt
    )
