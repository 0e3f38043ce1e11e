"""The sites that inline `asm` makes."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator

from kbuild.analysis import asm, ptx_needs, syntax
from kbuild.analysis.asm import InlineAsm
from kbuild.analysis.findings import Requirement
from kbuild.analysis.preprocess import Pass
from kbuild.analysis.ptx_needs import Need
from kbuild.analysis.semantics import Scope
from kbuild.analysis.sites import Claim, Site, Unit, When
from kbuild.cuda import targets
from kbuild.cuda.releases import ReleaseSet

# The kind of a requirement that only the guard lints care about.
CHIP_SPECIFIC = "chip-specific"
_HOLE_IN_NAME = re.compile(r"(?<=[\w.:])%(\d{1,4})")


@functools.lru_cache(maxsize=1 << 14)
def risk(literals: str, target: str) -> tuple[ReleaseSet, bool]:
    """Whatever its operands are: where this template could fail, and whether only `a` and `f` targets have it."""
    needs = ptx_needs.of_asm(asm.template(literals), {}, target)
    return functools.reduce(int.__or__, (need.fails_on for need in needs), 0), any(n.chip_specific for n in needs)


def may_fail(text: str, block: InlineAsm, run: Pass) -> bool:
    """As `risk`, given the widths of the block's operands."""
    needs = ptx_needs.of_asm(asm.template(block.literals), asm.widths(asm.operands(text, block)), run.target)
    return any(need.fails_on & run.releases for need in needs)


def requirement(need: Need) -> Requirement:
    return Requirement("ptx", need.subject, need.reason, need.fails_on, need.doubt, isa=need.isa)


def _is_unused(unit: Unit, block: InlineAsm, scope: Scope) -> bool:
    """The compiler drops an `asm` that is not volatile when nothing reads its outputs."""
    text = unit.expansion.text
    if "volatile" in text[block.start : block.literals_at] or not unit.run.settings.folds_constants:
        return False
    end = syntax.closing(unit.structure.text, text.find("(", block.start))
    operands = text[block.literals_at + len(block.literals) : end]
    outputs = re.findall(r'"[=+]&?\w+"\s*\(([^()]*)', operands)
    if not outputs or '"memory"' in operands:
        return False
    for name in map(str.strip, outputs):
        local = scope.local(name) if syntax.NAME.fullmatch(name) else None
        if local is None or re.search(r"[&*]|static|__shared__", local.type):
            return False
        uses = syntax.occurrences(unit.structure.text, name, local.position + 1, scope.definition.end)
        if any(not block.start < use < end for use in uses):
            return False
    return True


def _claims(unit: Unit, block: InlineAsm, thorough: bool, scope: Scope) -> Iterator[Claim]:
    target, text = unit.run.target, unit.expansion.text
    doubt = unit.expansion.doubtful_macro(block.literals_at, block.literals_at + len(block.literals))
    if doubt or not block.complete:
        doubt = doubt or "its text is not a string literal, or comes from a macro that was not found"
        yield Claim(
            block.start, 3, Requirement("ptx", "this asm", "may not assemble", targets.available(target), doubt)
        )
        return
    if _is_unused(unit, block, scope):
        return
    operands = asm.operands(text, block)

    def filled(hole: re.Match[str]) -> str:
        value = scope.value(operands[int(hole[1])].expression) if int(hole[1]) < len(operands) else None
        return str(value) if isinstance(value, int) else hole[0]

    template = _HOLE_IN_NAME.sub(filled, asm.template(block.literals))
    widths = asm.widths(operands)
    needs = ptx_needs.of_asm(template, widths, target)
    if any(need.doubt for need in needs):
        # An immediate's value may be what decides.
        immediate = re.compile(r"%(\d{1,4})")
        template = immediate.sub(lambda hole: filled(hole) if widths.get(hole[0]) == "imm" else hole[0], template)
        needs = ptx_needs.of_asm(template, widths, target)
    context = unit.expansion.origin(block.start, 1)[1]
    for need in needs:
        counts = need.fails_on or (thorough and need.isa)
        is_loosely_guarded = need.chip_specific and context.open_guard and not context.fenced
        offset = block.literals_at + asm.written_at(block.literals, need.offset) if counts or is_loosely_guarded else 0
        if counts:
            yield Claim(offset, need.length, requirement(need))
        if is_loosely_guarded:
            yield Claim(offset, need.length, requirement(need)._replace(kind=CHIP_SPECIFIC, fails_on=0))


def find(unit: Unit, thorough: bool) -> Iterator[Site]:
    text, masked = unit.expansion.text, unit.structure.text
    for block in asm.find(text):
        if masked[block.start] == " ":
            continue
        fails_on, chip_specific = risk(block.literals, unit.run.target) if block.complete else (-1, False)
        context = unit.expansion.origin(block.start, 1)[1] if chip_specific else None
        lint = bool(context and context.open_guard and not context.fenced)
        doubtful = unit.run.tainted and unit.expansion.doubtful_macro(
            block.start, block.literals_at + len(block.literals)
        )
        is_risky = fails_on & unit.run.releases and (
            not block.complete
            or not depends_on_operands(block.literals, unit.run.target)
            or may_fail(text, block, unit.run)
        )
        if thorough or lint or doubtful or is_risky:
            varies = doubtful or not block.complete or depends_on_operands(block.literals, unit.run.target)
            claims = functools.partial(_claims, unit, block, thorough)
            yield Site(block.start, When.EMITTED, claims, None if varies else (block.literals, lint))


@functools.lru_cache(maxsize=1 << 14)
def depends_on_operands(literals: str, target: str) -> bool:
    """Does the verdict on this template depend on its operands?"""
    template = asm.template(literals)
    return bool(_HOLE_IN_NAME.search(template)) or any(need.doubt for need in ptx_needs.of_asm(template, {}, target))
