"""Settles a *possible* finding without the old toolkit, by looking for its `asm` in what a newer one emits."""

from __future__ import annotations

import re
from collections.abc import Sequence

from kbuild.analysis.detect import ptx_needs
from kbuild.analysis.findings import Cause, Requirement
from kbuild.cuda import releases
from kbuild.cuda.releases import Release

_INLINE = re.compile(r"// begin inline asm(.*?)// end inline asm", re.S)
# nvcc's names for its virtual registers.
_WIDTHS = {"%p": "pred", "%rs": "16", "%r": "32", "%f": "32", "%rd": "64", "%fd": "64", "%rq": "128"}


def can_settle(requirement: Requirement, release: Release) -> bool:
    """The toolkit must see the very text that the doubted releases see."""
    covered = requirement.fails_on | releases.only(release)
    return bool(requirement.doubt) and requirement.kind is Cause.PTX and not covered - requirement.live_on


def settled(requirement: Requirement, modules: Sequence[str], target: str) -> list[Requirement]:
    """What is left of the requirement: nothing if its instruction is not emitted."""
    blocks = {block for module in modules for block in _INLINE.findall(module)}
    needs = [
        need
        for block in sorted(blocks)
        for need in ptx_needs.of_asm(block, _WIDTHS, target)
        if need.fails_on & requirement.fails_on
    ]
    if requirement.mnemonic:
        spelling = re.compile(r"\d+".join(map(re.escape, re.split(r"%\d+", requirement.mnemonic))))
        needs = [need for need in needs if spelling.fullmatch(need.mnemonic)]
    else:
        # Its text was unknown, so whatever is emitted may be its own, or may be a toolkit header's.
        needs = [
            need._replace(doubt=need.doubt or "the emitted PTX has it, perhaps from a toolkit header") for need in needs
        ]
    return [
        requirement._replace(
            subject=need.subject, reason=need.reason, fails_on=need.fails_on & requirement.fails_on, doubt=need.doubt
        )
        for need in needs[:1]
    ]
